"""Lazy arrays with a large k, on two threads, beside Dask's own `topk`, which finds no indices.

    python -m benchmarks.lazy

Prints a Markdown table of ratios beside their targets. The data is generated within the time.
"""

import math
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any

import dask
import dask.array as da
import numpy as np

import dtopk
from benchmarks.graphs import MIB, in_new_process, median_seconds
from benchmarks.rows import HEADER, Row

THREADS = 2


def cost(work: Callable[[], Any], warm_up: Callable[[], Any]) -> tuple[float, float, Any]:
    """The least CPU seconds of three runs, the growth of peak memory in MiB, and the result."""
    with dask.config.set(num_workers=THREADS):
        warm_up()
        before, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
        for _ in range(3):
            result, started = None, time.process_time()
            result = work()
            seconds.append(time.process_time() - started)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return min(seconds), growth / 1024, result


def ranking(shape: tuple[int, ...], chunks: tuple[int, ...], k: int, ours: bool) -> Any:
    x = da.random.default_rng(0).random(shape, np.float32, chunks=chunks)
    small = da.random.default_rng(0).random((20_000, 16), np.float32, chunks=(1000, 16))

    def top(x: da.Array, k: int) -> np.ndarray:
        return dask.compute(*dtopk.topk(x, k, 0))[0] if ours else x.topk(k, 0).compute()

    return cost(lambda: top(x, k), lambda: top(small, 12_000))


def large_k() -> Iterator[Row]:
    for shape, chunks, k in ((80_000_000,), (10**6,), 1_200_000), ((14600, 3000), (365, 3000), 700):
        in_new_process(ranking, shape, chunks, k, True)  # so that no measured process compiles
        seconds, peak, values = in_new_process(ranking, shape, chunks, k, True)
        their_seconds, _, expected = in_new_process(ranking, shape, chunks, k, False)
        assert (values == expected).all()
        name, figures = f"{shape}, k = {k:,}", f"{seconds:.2f} s, {their_seconds:.2f} s"
        yield Row(f"{name}: CPU time against Dask's", figures, seconds / their_seconds, at_most=1)
        allowed = (5 * values.size * 12 + 4 * THREADS * math.prod(chunks) * 4) / MIB + 64
        figures = f"{peak:.0f} MiB, {allowed:.0f} MiB"
        yield Row(f"{name}: memory against its allowance", figures, peak / allowed, at_most=1)


def shuffled_groups(n: int) -> Any:
    rng = np.random.default_rng(0)
    x, groups = rng.random(n, np.float32), rng.integers(0, n // 10, n)
    lazy = da.from_array(x, 20_000)

    def top(size: int) -> Any:
        return dask.compute(*dtopk.group_topk(lazy[:size], 3, groups[:size], num_groups=n // 10))

    seconds, peak, (_, indices) = cost(lambda: top(n), lambda: top(40_000))
    assert (indices == dtopk.group_topk(x, 3, groups, num_groups=n // 10).indices).all()
    return seconds, peak


def groups() -> Iterator[Row]:
    (less, _), (more, peak) = (in_new_process(shuffled_groups, n) for n in (200_000, 2_000_000))
    workload = "2e6 values in 2e5 shuffled groups and 100 chunks, against a tenth of each"
    yield Row(workload, f"{more:.2f} s and {peak:.0f} MiB, {less:.2f} s", more / less, at_most=16)


def building() -> Iterator[Row]:
    x = da.zeros(10**9, chunks=10**4, dtype=np.float32)
    ours, theirs = (
        median_seconds(f, 3)[0] for f in (lambda: dtopk.topk(x, 100), lambda: x.topk(100))
    )
    figures = f"{ours:.2f} s, {theirs:.2f} s"
    yield Row(
        "Building the graph over 10^5 chunks, against Dask's", figures, ours / theirs, at_most=3
    )


if __name__ == "__main__":
    print(HEADER)
    for part in large_k(), groups(), building():
        for row in part:
            print(row, flush=True)
