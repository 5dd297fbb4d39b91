"""Thresholds, masks and quantiles beside their yardsticks.

    python -m benchmarks.quantiles cpu       # one core; needs numbagg
    python -m benchmarks.quantiles lazy      # Dask arrays on two threads
    python -m benchmarks.quantiles gpu       # in reads of 1 GiB of float32
    python -m benchmarks.quantiles cluster   # four dask-cuda workers that share the first GPU

Prints a Markdown table of ratios beside their targets, and checks every result that it times.
"""

import argparse
import os
import resource
from collections.abc import Iterator
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

import dtopk
from benchmarks.graphs import in_new_process, median_seconds
from benchmarks.rows import HEADER, Row

GIB = 1 << 28  # in float32
NINE = [tenth / 10 for tenth in range(1, 10)]
YEARS, CELLS = 30, (136, 180)  # a cube of 1 GiB


def faster(workload: str, ours: Any, theirs: Any, target: float, repeats: int = 5) -> Row:
    (own, found), (other, expected) = (median_seconds(run, repeats) for run in (ours, theirs))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
    return Row(workload, f"{own * 1e3:.1f} ms, {other * 1e3:.1f} ms", other / own, at_least=target)


def on_one_core() -> Iterator[Row]:
    os.environ["NUMBA_NUM_THREADS"] = "1"
    dask.config.set({"dtopk.threads": 1})
    import numbagg

    rng = np.random.default_rng(0)
    x, middle = rng.standard_normal(1 << 24, np.float32), 1 << 23
    ours, theirs = partial(dtopk.quantile, x, 0.5), lambda: np.partition(x, middle)[middle]
    yield faster("The median of 2^24, against `np.partition`", ours, theirs, 2.5)
    y = rng.standard_normal((3650, 4050), np.float32)
    y[rng.random(y.shape) < 0.02] = np.nan
    ours, theirs = (partial(f, y, 0.95, axis=0) for f in (dtopk.quantile, numbagg.nanquantile))
    yield faster("q = 0.95 along axis 0 of 3650 x 4050, against numbagg", ours, theirs, 5)


def generated(shape: tuple[int, ...], chunks: tuple[int, ...]) -> da.Array:
    return da.random.default_rng(0).random(shape, np.float32, chunks=chunks)


def added_memory(shape: tuple[int, ...], chunks: tuple[int, ...]) -> float:
    """The growth of peak memory in MiB."""
    with dask.config.set(num_workers=2):
        dtopk.quantile(generated((9000, 32), (1000, 32)), 0.5, 0).compute()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        median = dtopk.quantile(x := generated(shape, chunks), 0.5, 0).compute()
        growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        assert ((x < median).sum(0).compute() <= shape[0] // 2).all()
        assert ((x > median).sum(0).compute() <= shape[0] // 2).all()
    return growth / 1024


def lazy() -> Iterator[Row]:
    import xarray as xr

    import dtopk.xarray  # noqa: F401 (adds the accessor)

    cube, year = (365 * YEARS, *CELLS), (365, *CELLS)
    with dask.config.set(num_workers=2):
        tas = xr.DataArray((generated(cube, year) * 40 + 270).persist(), dims=["time", "y", "x"])
        ours = tas.dtopk.quantile(0.99, "time").compute
        theirs = tas.chunk(time=-1, y=16).quantile(0.99, "time").compute
        yield faster("The 99th percentile of a cube in memory, against xarray", ours, theirs, 3, 1)
    del tas, ours, theirs
    for name, shape, chunks in ("one row", (GIB,), (1 << 23,)), ("a cube", cube, year):
        for times in 1, 10:
            added = in_new_process(added_memory, (shape[0] * times, *shape[1:]), chunks)
            workload = f"The median of a lazy {times} GiB as {name}: memory against 250 MiB"
            yield Row(workload, f"{added:.0f} MiB", added / 250, at_most=1)


def on_a_gpu() -> Iterator[Row]:
    import cupy

    from benchmarks.gpu_timing import microseconds, read

    normal = cupy.random.default_rng(0).standard_normal(GIB, dtype=cupy.float32)
    patterns = {
        "normal": normal,
        "sorted": cupy.sort(normal),
        "all equal": cupy.ones_like(normal),
        "half NaN": cupy.where(cupy.roll(normal, 7) > 0, cupy.float32("nan"), normal),
    }
    one_read = microseconds(partial(read, normal))

    def quantiles(x: Any, q: Any, axis: int) -> float:
        first = x.take([0], 1 - axis).ravel()
        ranked = cupy.sort(first)[: int(cupy.count_nonzero(first == first))]
        places = np.multiply(q, len(ranked) - 1)
        low, high = (ranked[side(places).astype(int)].get() for side in (np.floor, np.ceil))
        found = dtopk.quantile(x, q, axis)[..., 0].get()
        np.testing.assert_allclose(found, low + (high - low) * (places % 1), 1e-6, 1e-7)
        return microseconds(partial(dtopk.quantile, x, q, axis), 5, lead=4)

    def mask(x: Any, axis: int) -> float:
        call = partial(dtopk.topk_mask, x, k := x.shape[axis] // 2, axis)
        marks, first = call(), x.take([0], 1 - axis).ravel()
        assert (marks.sum(axis) == k).all()
        best = cupy.argsort(cupy.where(first == first, -first, np.inf))[:k]
        assert marks.take([0], 1 - axis).ravel()[best].all()
        return microseconds(call, 5, lead=4)

    def reads(workload: str, took: float, target: float) -> Row:
        figures = f"{took:.0f} µs, {one_read:.0f} µs"
        return Row(
            f"{workload}, against a read", figures, took / one_read, at_most=round(target, 2)
        )

    along_rows = [
        (1 << bits, 1, 1.3 if bits >= 20 else 2.5) for bits in (28, 24, 20, 17, 14, 12, 10, 8)
    ]
    for n, axis, target in [*along_rows, (16384, 0, 4), (3650, 0, 4), (365, 0, 4)]:
        shape = (GIB // n, n) if axis else (n, GIB // n)
        name = f"{shape[0]} x {shape[1]}, axis {axis}"
        arrays = {key: x[: GIB // n * n].reshape(shape) for key, x in patterns.items()}
        medians = {key: quantiles(x, 0.5, axis) for key, x in arrays.items()}
        masks = {key: mask(x, axis) for key, x in arrays.items()}
        for call, times, most in ("the median", medians, target), ("a mask of half", masks, 2.6):
            yield reads(f"{name}: {call}", times["normal"], most)
            slowest = max([key for key in times if key != "normal"], key=times.__getitem__)
            yield reads(f"{name}: {call} of hard data ({slowest})", times[slowest], 1.5 * most)
        one, nine = medians["normal"], quantiles(arrays["normal"], NINE, axis)
        figures = f"{nine:.0f} µs, {one:.0f} µs"
        yield Row(f"{name}: nine against one", figures, nine / one, at_most=2)


def on_a_cluster() -> Iterator[Row]:
    import cupy

    from benchmarks.clusters import empty_round, gpu_cluster, milliseconds, moved_by, normal_on_gpu

    with gpu_cluster(4) as client:
        x = normal_on_gpu((64, 1 << 26), (64, 1 << 21))
        took = milliseconds(lambda: dtopk.quantile(x, 0.5, None).compute(), 9)
        moved, (median,) = moved_by(client, lambda: [dtopk.quantile(x, 0.5, None)])
        cut = float(median.compute())
        assert max(dask.compute((x < cut).sum(), (x > cut).sum())) <= x.size // 2
        # The kernels are the two passes over 16 GiB. Two arrays of a mapping take the same ones.
        halves = dict(enumerate(cupy.random.standard_normal((2, 1 << 28), dtype="f4")))
        kernels = 8 * milliseconds(lambda: dtopk.quantile(halves, 0.5, None).get())
        allowed = 3 * empty_round(client, x) + 2 * kernels
    workload, figures = "The median of 64 x 2^26", f"{took:.0f} ms, {allowed:.0f} ms"
    against = f"three empty rounds and twice the kernels, which take {kernels:.0f} ms"
    yield Row(f"{workload}, against {against}", figures, took / allowed, at_most=1)
    yield Row(f"{workload}: bytes moved against 16 MiB", f"{moved:.1f} MiB", moved / 16, at_most=1)


def main() -> None:
    parts = {"cpu": on_one_core, "lazy": lazy, "gpu": on_a_gpu, "cluster": on_a_cluster}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=list(parts))
    rows = parts[parser.parse_args().part]()
    print(HEADER)
    for row in rows:
        print(row, flush=True)


if __name__ == "__main__":
    main()
