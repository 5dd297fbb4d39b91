"""A file or folder, on this file system or at an fsspec URL, and reading ranges of its bytes."""

import errno
import io
import os
import stat
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

from dtopk.io.storage.errors import check_length
from dtopk.io.storage.redaction import redacted

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")

PAUSES = (0.1, 0.3, 1.0, 3.0)  # seconds before each further attempt
PATIENCE = 10  # seconds after which no attempt begins, since most clients also retry by themselves
REQUESTS_AT_ONCE = 8
_BLOCK_BYTES, _BLOCKS_KEPT = 256 << 10, 32  # for parsers, which ask for a few bytes at a time
_TEMPORARY_CODES = {errno.EAGAIN, errno.EBUSY, errno.EIO, errno.ETIMEDOUT}
_TEMPORARY_STATUSES = {408, 429, 500, 502, 503, 504}
# The bases of the errors of a broken connection in Python, aiohttp and botocore.
_TEMPORARY_CLASSES = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "TimeoutError",
}


def is_url(path: str) -> bool:
    return "://" in path


def retrying(
    request: Callable[Arguments, Result], *args: Arguments.args, **options: Arguments.kwargs
) -> Result:
    """Makes `request`, and again after a temporary error."""
    deadline = time.monotonic() + PATIENCE
    for pause in PAUSES:
        try:
            return request(*args, **options)
        except Exception as error:
            if not _is_temporary(error) or time.monotonic() > deadline:
                raise
        time.sleep(pause)
    return request(*args, **options)


def _is_temporary(error: BaseException | None) -> bool:
    if error is None:
        return False
    response = getattr(error, "response", None)
    reply = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
    if status := getattr(error, "status", None) or reply.get("HTTPStatusCode"):
        return status in _TEMPORARY_STATUSES
    return (
        getattr(error, "errno", None) in _TEMPORARY_CODES
        or any(base.__name__ in _TEMPORARY_CLASSES for base in type(error).__mro__)
        or _is_temporary(error.__cause__)  # fsspec reports any failure of HTTP as a missing file
    )


def _summary(error: BaseException | None) -> str:
    """Without its text, which repeats the URL."""
    return f"HTTP {status}" if (status := getattr(error, "status", 0)) else type(error).__name__


def each(work: Callable[[Item], Result], items: Iterable[Item], remote: bool) -> list[Result]:
    """`work` for all `items`: one after another, or several at once if they wait for a network."""
    items = list(items)
    if not remote or len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "dtopk-request") as pool:
        return list(pool.map(work, items))


@dataclass(frozen=True)
class Place:
    root: str  # absolute, or a URL
    options: Mapping[str, Any] = field(default_factory=dict)  # which may be secret
    name: str = ""  # within the root; a chained URL cannot simply be extended

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> "Place":
        if is_url(path := os.fspath(path)):
            return cls(path, dict(options or {}))
        # Workers have their own working directories.
        return cls(os.path.realpath(Path(path).expanduser()))

    def __str__(self) -> str:
        return f"{self.root.rstrip('/')}/{self.name}" if self.name else self.root

    def __repr__(self) -> str:
        return f"Place({redacted(str(self))!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"root": self.root, "options": self.options, "name": self.name}

    def __truediv__(self, name: str) -> "Place":
        child = replace(self, name=f"{self.name}/{name}".strip("/"))
        if self.is_remote:
            vars(child)["_mount"] = self._mount
        return child

    @property
    def is_remote(self) -> bool:
        return is_url(self.root)

    @cached_property
    def _mount(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        mount: tuple[Any, str] = retrying(url_to_fs, self.root, **self.options)
        return mount

    def located(self) -> tuple[Any, str]:
        """The fsspec file system, and the path in it."""
        filesystem, root = self._mount
        inner = f"{root.rstrip('/')}/{self.name}" if root and self.name else root or self.name
        return filesystem, inner

    def ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of the fsspec file system, past its cache of listings."""
        filesystem, path = self.located()
        filesystem.invalidate_cache(path)
        try:
            return retrying(getattr(filesystem, method), path, *arguments, **options)
        except FileNotFoundError as error:
            # fsspec reports any failure of HTTP as a missing file, but only a 404 says that.
            cause = error.__cause__
            if _is_temporary(cause):
                raise ConnectionError(f"the request failed ({_summary(cause)})") from cause
            if type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", 0) != 404:
                raise PermissionError(f"the request was refused ({_summary(cause)})") from cause
            raise

    def on_disk(self) -> Path | None:
        """Where it lies on this file system, if it does. For a member, that is its archive."""
        if not self.is_remote:
            return Path(self.root)
        if not (last := self.root.rpartition("::")[2]).startswith(("file:", "local:")) and (
            is_url(last)
        ):
            return None
        return Path(Place(last).located()[1]).resolve()

    def size(self) -> int | None:
        """The bytes of a file, or None for a folder."""
        if self.is_remote:
            info = self.ask("info")
            if info["type"] != "directory" and info["size"] is None:
                raise ValueError("its server does not tell its size")
            return None if info["type"] == "directory" else int(info["size"])
        status = os.stat(str(self))  # noqa: PTH116, as a Path costs more than the call
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is a pipe or a device, not a file")
        return status.st_size

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes in a range, which are fewer where the file ends."""
        if not self.is_remote:
            with io.FileIO(str(self)) as file:
                file.seek(start)
                return file.readall() if stop is None else file.read(stop - start)
        if stop is not None and stop <= start:
            return b""
        filesystem, path = self.located()
        ranged = {} if (start, stop) == (0, None) else {"start": start, "end": stop}
        data: bytes = retrying(filesystem.cat_file, path, **ranged)
        # A plain web server ignores the range.
        return data[start:stop] if stop is not None and len(data) > stop - start else data

    def read_into(self, start: int, out: Any) -> None:
        """Fills a buffer of bytes."""
        view = memoryview(out)
        if self.is_remote:
            data = self.read(start, start + len(view))
            view[: (count := len(data))] = data
        else:
            with open(str(self), "rb") as file:  # noqa: PTH123
                file.seek(start)
                count = file.readinto(view)
        check_length(start + count, start + len(view))

    def open(self) -> IO[bytes]:
        if self.is_remote:
            return io.BufferedReader(_RemoteFile(self))
        return open(str(self), "rb")  # noqa: PTH123


class _RemoteFile(io.RawIOBase):
    """Unlike fsspec's own files it retries, and keeps more than the last block."""

    def __init__(self, place: Place) -> None:
        from fsspec.caching import BlockCache

        self._place, self._size, self._position = place, place.size() or 0, 0
        self._cache = BlockCache(_BLOCK_BYTES, self._fetch, self._size, _BLOCKS_KEPT)

    def _fetch(self, start: int, stop: int) -> bytes:
        return self._place.read(start, min(stop, self._size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, out: Any) -> int:
        start, stop = self._position, min(self._position + len(out), self._size)
        data = (self._fetch if stop - start > _BLOCK_BYTES else self._cache._fetch)(start, stop)
        out[: len(data)] = data
        self._position += len(data)
        return len(data)
