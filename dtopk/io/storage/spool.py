"""Ranges of data that can only be decoded from its start, in linear time and bounded memory."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

_MOST_SPOOLS = 64  # a process that reads only part of each drops the oldest


class _Spool:
    """What has been decoded so far, in a temporary file, since tasks come in any order."""

    def __init__(self, pieces: Iterator[Any], size: int) -> None:
        self._pieces, self._size, self._written = pieces, size, 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock, self._error = threading.Lock(), None
        self.unread = size
        weakref.finalize(self, self._file.close)

    def read_into(self, start: int, out: memoryview) -> None:
        stop = start + len(out)
        if stop > self._written or stop == self._size:
            self._advance(stop)
        done = 0
        while done < len(out):
            done += os.preadv(self._file.fileno(), [out[done:]], start + done)

    def _advance(self, stop: int) -> None:
        with self._lock:
            if self._error:
                raise self._error
            try:
                # The last reader runs the decoder to its end, where it tests its checksum.
                while self._written < stop or stop == self._size:
                    if (piece := next(self._pieces, None)) is None:
                        break
                    self._append(piece)
                if self._written < stop:
                    raise ValueError("it is truncated")
            except Exception as error:
                self._error = error  # type: ignore[assignment]
                raise

    def _append(self, piece: Any) -> None:
        try:
            count = self._file.write(piece)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise OSError(f"cannot unpack it in {folder} (TMPDIR): {error.strerror}") from error
        self._written += count


_spools: dict[Hashable, _Spool] = {}
_lock = threading.Lock()


def read_into(
    name: Hashable, decode: Callable[[], Iterator[Any]], size: int, start: int, out: Any
) -> None:
    """Fills the bytes `out` from `start` on, of the `size` that `decode` yields in pieces."""
    view = memoryview(out)
    if len(view) == size:
        done = 0
        for piece in (memoryview(decoded) for decoded in decode()):
            view[done : done + len(piece)] = piece
            done += len(piece)
        if done < size:
            raise ValueError("it is truncated")
        return
    with _lock:
        spool = _spools.pop(name) if name in _spools else _Spool(decode(), size)
        _spools[name] = spool  # last, as the most recent
        spool.unread -= len(view)
        if spool.unread <= 0:
            del _spools[name]
        if len(_spools) > _MOST_SPOOLS:
            del _spools[next(iter(_spools))]
    try:
        spool.read_into(start, view)
    except Exception:
        with _lock:
            _spools.pop(name, None)  # so that a later attempt starts afresh
        raise
