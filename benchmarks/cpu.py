"""The CPU back end beside NumPy, PyTorch, JAX and one read of the input.

    python -m benchmarks.cpu
    python -m benchmarks.cpu --earlier DIR    # only a large k, beside a release unpacked in DIR

Prints Markdown tables. Every contestant has one core, times are the least of several turns, and
every result is checked. Needs Linux, PyTorch and JAX.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
import zlib
from functools import partial
from pathlib import Path

import dask
import ml_dtypes
import numpy as np

import dtopk
from tests import oracle

# (batch, n, k), and the most reads that each may take.
MAIN = {
    (1, 1 << 24, 100): 1.6,
    (64, 131072, 50): 1.6,
    (4096, 4096, 16): 3,
    (65536, 128, 8): 3,
    (1, 1 << 24, 1 << 17): 3,
}
LONG_ROWS = list(MAIN)[:2]
# (batch, n, k, dtype), and the most that each may take of the time of release two.
LARGE_K = {
    (1, 1 << 24, 1 << 23, "float32"): 0.65,
    (1, 1 << 22, 1 << 21, "float64"): 1,
    (64, 65536, 32768, "float32"): 1,
    (1024, 4096, 2048, "float16"): 1,
}
# Runs in the folder whose package it times. Prints the least CPU time, and the result's checksum.
IN_A_RELEASE = """
import sys, time, timeit, zlib, dask, dtopk, numpy
dask.config.set({"dtopk.threads": 1})
x, k = numpy.load(sys.argv[1]), int(sys.argv[2])
checksum = zlib.crc32(b"".join(dtopk.topk(x, k)))
print(min(timeit.repeat(lambda: dtopk.topk(x, k), timer=time.process_time, number=1)), checksum)
"""
CORES = os.sched_getaffinity(0)
rng = np.random.default_rng(0)


def normal(shape, dtype=np.float32):
    scale = np.iinfo(dtype).max / 8 if np.dtype(dtype).kind == "i" else 1
    return (rng.standard_normal(shape) * scale).astype(dtype)


def with_nan(x, share):
    return np.where(rng.random(x.shape, np.float32) < share, np.nan, x)


def milliseconds(*calls, turns=7):
    """The calls take turns, and each runs twice in its turn, so all meet the same warm cache."""
    best = [np.inf] * len(calls)
    for _ in range(turns):
        for number, call in enumerate(calls):
            call()
            began = time.perf_counter()
            call()
            best[number] = min(best[number], 1000 * (time.perf_counter() - began))
    return best


def checked(x, k, axis=-1):
    """The call to time, once it has shown that it gives the best `k`, in order, ties included."""
    values, indices = (np.moveaxis(a, axis, -1) for a in dtopk.topk(x, k, axis))
    rows = np.moveaxis(x, axis, -1)
    assert values.tobytes() == np.take_along_axis(rows, indices, -1).tobytes()
    rows, values = ranks(rows), ranks(values)
    falls, ties = values[..., :-1] > values[..., 1:], values[..., :-1] == values[..., 1:]
    assert (falls | ties & (np.diff(indices) > 0)).all()
    last, early = values[..., -1:], np.arange(rows.shape[-1]) <= indices[..., -1:]
    assert (((rows > last) | (rows == last) & early).sum(-1) == k).all()
    return partial(dtopk.topk, x, k, axis)


def ranks(x):
    """Finite numbers that compare as dtopk ranks them: NaN last, and -0 below +0."""
    wide = x.astype(np.float64 if x.dtype == np.int32 else np.promote_types(x.dtype, np.float32))
    wide[(wide == 0) & np.signbit(wide)] = -np.finfo(wide.dtype).smallest_subnormal
    return np.fmax(wide, -np.inf)


def numpy_topk(x, k, axis=-1):
    best = np.argpartition(x, -k, axis).take(np.arange(-k, 0), axis)
    values = np.take_along_axis(x, best, axis)
    order = np.flip(np.argsort(values, axis), axis)
    return np.take_along_axis(values, order, axis), np.take_along_axis(best, order, axis)


def library_times(x, k):
    # Imported only now, so that their thread pools start on the one core.
    import jax
    import torch

    torch.set_num_threads(1)
    tensor, array, top_k = torch.from_numpy(x), jax.numpy.asarray(x), jax.lax.top_k
    calls = [
        partial(numpy_topk, x, k),
        partial(torch.topk, tensor, k),
        lambda: jax.block_until_ready(top_k(array, k)),
    ]
    for call in calls:
        np.testing.assert_array_equal(np.asarray(call()[0]), dtopk.topk(x, k).values)
    return milliseconds(*calls, turns=2)


def at_most(figure, limit):
    return f"{figure:.2f} (at most {limit}{'' if figure <= limit else ', **missed**'})"


def at_least(figure, limit):
    return f"{figure:.2f} (at least {limit}{'' if figure >= limit else ', **missed**'})"


def table(title, headings, lines):
    print(f"\n### {title}\n\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for cells in lines:
        texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
        print(f"| {' | '.join(texts)} |", flush=True)


def against_libraries():
    for (batch, n, k), limit in MAIN.items():
        x = normal((batch, n))
        ours, read, by_row = milliseconds(checked(x, k), x.max, partial(x.max, -1))
        others = library_times(x, k)
        reads = at_most(ours / read, limit), ours / by_row
        yield x.shape, k, read, ours, *others, at_least(min(others) / ours, 4), *reads


def other_long_rows():
    cases = [((batch, n), k, np.float32) for batch, _, k in LONG_ROWS for n in (50257, 1000003)]
    cases += [((batch, n), k, t) for batch, n, k in LONG_ROWS for t in (np.float64, np.int32)]
    for shape, k, dtype in cases:
        x = normal(shape, dtype)
        ours, read = milliseconds(checked(x, k), x.max)
        yield shape, k, x.dtype, f"{read:.3f}", f"{ours:.3f}", at_most(ours / read, 1.6)


def patterns_and_memory():
    for batch, n, k in MAIN:
        x = normal((batch, n))
        variants = x, np.sort(x), np.ones_like(x), with_nan(x, 0.5)
        plain, *others = milliseconds(*(checked(variant, k) for variant in variants))
        tracemalloc.start()
        output = sum(array.nbytes for array in dtopk.topk(x, k))
        extra = tracemalloc.get_traced_memory()[1] - output
        tracemalloc.stop()
        memory = at_most(extra / 1e6, round((0.15 * x.nbytes + 4 * output) / 1e6, 1))
        yield x.shape, k, *(at_most(other / plain, 2) for other in others), memory


def against_numpy():
    cases = [((3650, 16200), 10, 0, np.float32, 4)]
    cases += [((64, 131072), 50, -1, t, 1) for t in (np.float16, ml_dtypes.bfloat16, np.int8)]
    cases += [((1, 1 << 22), 1 << 21, -1, t, 1) for t in (np.float32, np.float64)]
    cases += [((1024, 4096), 2048, -1, t, 1) for t in (np.float32, np.float64, np.float16, np.int8)]
    for shape, k, axis, dtype, limit in cases:
        x = normal(shape, dtype)
        calls = checked(x, k, axis), partial(numpy_topk, x, k, axis)
        ours, theirs = milliseconds(*calls, turns=2)
        yield shape, axis, k, x.dtype, ours, theirs, at_least(theirs / ours, limit)


def chunks_of_a_grid():
    for shape in (365, 90, 180), (3650, 30, 30):
        x = with_nan(normal(shape), 0.02)
        ours, read = milliseconds(checked(x, 10, 0), partial(x.max, 0))
        yield shape, read, ours, ours / read


def approximate():
    x, k = normal((64, 131072)), 50
    call = partial(dtopk.approx_topk, x, k, recall_target=0.95)
    every_window = partial(call, aggregate_to_topk=False)
    count = every_window().indices.shape[-1]
    for result, wanted in (every_window(), None), (call(), k):
        expected = oracle.approx_topk(x[::16], wanted, count)
        oracle.assert_same([array[::16] for array in result], expected)
    unaggregated, aggregated, read = milliseconds(every_window, call, x.max)
    yield x.shape, k, at_most(unaggregated / read, 2.5), aggregated / read


def two_threads():
    def on(threads, call):
        with dask.config.set({"dtopk.threads": threads}):
            return call()

    x, k = normal((4096, 4096)), 16
    call = on(2, partial(checked, x, k))
    one, two = milliseconds(partial(on, 1, call), partial(on, 2, call), turns=20)
    yield x.shape, k, one, two, at_least(one / two, 1.5)


def start_up():
    def seconds(n, cache):
        code = (
            "import time; began = time.perf_counter(); import dtopk, numpy;"
            f"assert dtopk.topk(numpy.arange({n}, dtype='float32'), 10).indices[0] == {n - 1};"
            "print(time.perf_counter() - began)"
        )
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, "-c", code], env=environment))

    with tempfile.TemporaryDirectory() as cache:
        yield "1,000 numbers", at_most(seconds(1000, cache), 0.5)
        yield "2^24 numbers, empty cache", at_most(seconds(1 << 24, cache), 8)
        yield "2^24 numbers, afterwards", at_most(seconds(1 << 24, cache), 2)


def against_an_earlier_release(earlier):
    with tempfile.TemporaryDirectory() as scratch:
        path, environment = Path(scratch, "x.npy"), os.environ | {"NUMBA_CACHE_DIR": scratch}

        def turn(folder, k, expected):
            command = sys.executable, "-B", "-c", IN_A_RELEASE, path, str(k)
            seconds, found = subprocess.check_output(command, cwd=folder, env=environment).split()
            assert int(found) == expected, f"the package in {folder} gives another result"
            return 1000 * float(seconds)

        folders = Path(dtopk.__file__).parents[1], earlier
        for (batch, n, k, dtype), limit in LARGE_K.items():
            np.save(path, x := normal((batch, n), dtype))
            expected = zlib.crc32(b"".join(checked(x, k)()))
            turns = [[turn(folder, k, expected) for folder in folders] for _ in range(3)]
            ours, theirs = np.min(turns, 0)
            yield x.shape, k, dtype, ours, theirs, at_most(ours / theirs, limit)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--earlier", type=Path, help="a folder with another release's package")
    case = ["shape", "k"]
    if earlier := parser.parse_args().earlier:
        if not (earlier / "dtopk").is_dir():
            parser.error(f"{earlier} holds no package dtopk")
        os.sched_setaffinity(0, {min(CORES)})
        headings = [*case, "dtype", "now, ms", "earlier, ms", "ratio"]
        table("A large k, sorted, in CPU time", headings, against_an_earlier_release(earlier))
        return
    table("Two threads", [*case, "one, ms", "two, ms", "speed-up"], two_threads())
    os.sched_setaffinity(0, {min(CORES)})
    dask.config.set({"dtopk.threads": 1})
    table("Import and first call", ["input", "seconds"], start_up())
    times = ["x.max(), ms", "dtopk, ms"]
    libraries = ["NumPy, ms", "PyTorch, ms", "JAX, ms", "speed-up on the fastest"]
    headings = [*case, *times, *libraries, "times x.max()", "times x.max(-1)"]
    table("Normal float32, sorted output", headings, against_libraries())
    table("Other long rows", [*case, "dtype", *times, "times x.max()"], other_long_rows())
    headings = [*case, "ascending", "all equal", "half NaN", "extra memory, MB"]
    table("Time against normal data, and memory", headings, patterns_and_memory())
    headings = ["shape", "axis", "k", "dtype", "dtopk, ms", "NumPy, ms", "speed-up"]
    table("Another axis, narrow dtypes and large k", headings, against_numpy())
    headings = ["chunk", "x.max(0), ms", "dtopk, ms", "times x.max(0)"]
    table("Axis 0, k = 10, 2% NaN", headings, chunks_of_a_grid())
    headings = [*case, "unaggregated", "aggregated"]
    table("Approximate, target 0.95, times x.max()", headings, approximate())


if __name__ == "__main__":
    main()
