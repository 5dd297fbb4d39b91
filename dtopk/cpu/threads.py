"""How many threads a call may use, and running its tiles on them."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dask.system import CPU_COUNT

from dtopk import checks, config

Item = TypeVar("Item")

BYTES_PER_THREAD = 4 << 20  # less is read in the time that a thread takes to start and to join
_TASK_RUNNERS = ("dask.local", "distributed.worker")


def count_for(nbytes: int) -> int:
    if nbytes < 2 * BYTES_PER_THREAD or _in_dask_task():
        return 1
    wanted = config.get("threads")
    allowed = CPU_COUNT if wanted is None else checks.integer("dtopk.threads", wanted, minimum=1)
    return int(min(allowed, nbytes // BYTES_PER_THREAD))


def _in_dask_task() -> bool:
    """Dask's local schedulers leave no mark on a thread, so look for them among the callers."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") not in _TASK_RUNNERS:
        frame = frame.f_back
    return frame is not None


def for_each(work: Callable[[Item], None], items: Sequence[Item], threads: int) -> None:
    """The threads last for one call, so callers share nothing, and a fork inherits nothing."""
    threads = min(threads, len(items))

    def work_through(share: int) -> None:
        for item in items[share * len(items) // threads : (share + 1) * len(items) // threads]:
            work(item)

    if threads == 1:
        return work_through(0)
    with ThreadPoolExecutor(threads - 1, "dtopk") as pool:
        others = pool.map(work_through, range(1, threads))
        work_through(0)
        list(others)  # raises what they raised
    return None
