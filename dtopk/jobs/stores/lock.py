"""Keeps two runs from writing one output, and clears away what a killed run left beside it."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dtopk.jobs.stores.replacement import remove_drafts


@contextmanager
def claimed(path: Path, name: str) -> Iterator[None]:
    """Holds a lock beside `path`. The system lifts it when the process ends, however it does."""
    lock = path.with_name(f".{path.name}.lock")
    while True:
        with lock.open("a+", encoding="utf-8") as file:
            is_locked = _lock(file, name)
            if not _is_at(file, lock):  # its holder finished, and removed it, while we opened it
                continue
            try:
                file.truncate(0)
                print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
                if is_locked:
                    remove_drafts(path)
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


def _lock(file: IO[str], name: str) -> bool:
    """False where there are no locks, as on Windows and some cluster file systems."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.seek(0)
        holder = file.read().strip() or "which has just started"
        raise FileExistsError(f"another run ({holder}) is writing {name}") from None
    except (ImportError, OSError):
        return False
    return True


def _is_at(file: IO[str], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
