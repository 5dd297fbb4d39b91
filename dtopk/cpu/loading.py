"""Loads and compiles on first use, in such a way that a fork at that moment does no harm.

A child inherits the locks of an import or a compilation, but not the thread that would release
them. So a fork waits until they are free.
"""

# Dask needs the executors, which Python refuses to import once the main thread has ended. They and
# `logging` also take locks before a fork, which an import may need. Hooks that are registered later
# run earlier, so ours must come after theirs.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any

FIRST_USE = threading.RLock()
_held_for_fork: list[Any] = []


@cache
def load(module: str) -> Any:
    """Imports a module that is too heavy to load with the package."""
    with FIRST_USE:
        return import_module(module)


def _hold_locks() -> None:
    FIRST_USE.acquire()
    _held_for_fork.append(FIRST_USE)
    # The program's own functions compile under this lock too.
    if lock := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
        lock.acquire()
        _held_for_fork.append(lock)


def _release_locks() -> None:
    held, _held_for_fork[:] = _held_for_fork[::-1], []
    for lock in held:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
