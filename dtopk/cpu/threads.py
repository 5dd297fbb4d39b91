"""How many threads a call may use, and running its tiles on them."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import TypeVar

from dtopk.core import checks, config
from dtopk.cpu.loading import load

Item = TypeVar("Item")

BYTES_PER_THREAD = 4 << 20  # less is read in the time that a thread takes to start and to join
LONG_ENTRIES = 1 << 24  # to rank more can take a second, if k is large
_TASK_RUNNERS = ("dask.local", "distributed.worker")


def count_for(nbytes: int) -> int:
    if nbytes < 2 * BYTES_PER_THREAD or _in_dask_task():
        return 1
    cores, wanted = load("dask.system").CPU_COUNT, config.get("threads")
    allowed = cores if wanted is None else checks.integer("dtopk.threads", wanted, minimum=1)
    return int(min(allowed, nbytes // BYTES_PER_THREAD))


def _in_dask_task() -> bool:
    """Dask's local schedulers leave no mark on a thread, so look for them among the callers."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _TASK_RUNNERS:
        frame = frame.f_back
    return frame is not None


def for_each(
    work: Callable[[Item], None], items: Sequence[Item], threads: int, *, long: bool = False
) -> None:
    """The threads last for one call, so callers share nothing, and a fork inherits nothing.

    Compiled code is deaf to Ctrl-C. So where an item may take `long`, the main thread only waits.
    If it is interrupted, the others finish the item in hand and take no more.
    """
    pending = iter(items)
    failures: list[BaseException] = []

    def work_through() -> None:
        for item in pending:
            if failures:
                return
            work(item)

    def assist() -> None:
        try:
            work_through()
        except BaseException as error:
            failures.append(error)

    listens = long and threading.current_thread() is threading.main_thread()
    assistants = []
    try:
        # Python may refuse new threads once the main one has ended, and a system may run out.
        with suppress(RuntimeError):
            for _ in range(min(threads, len(items)) - (not listens)):
                assistant = threading.Thread(target=assist, name="dtopk", daemon=True)
                assistant.start()
                assistants.append(assistant)
        if not (listens and assistants):
            assist()
        for assistant in assistants:
            assistant.join()
    except BaseException as error:
        failures.append(error)
        raise
    if failures:
        raise failures[0]
