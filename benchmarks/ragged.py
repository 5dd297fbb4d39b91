"""Rows that are not full: lengths, masks, sparse matrices and groups, each beside its yardstick.

    python -m benchmarks.ragged cpu [lengths] [where] [csr] [products] [groups]
    python -m benchmarks.ragged gpu [lengths] [where] [csr] [groups]

Prints Markdown tables, and checks every result that it times. On the CPU every contestant has one
core, and the groups need pandas and Polars.
"""

import os
import sys
import time
from functools import partial
from importlib import import_module
from itertools import pairwise

import dask
import numpy as np

import dtopk
from benchmarks.cpu import at_least, at_most, milliseconds, table

# (batch, n, k)
SHAPES = {
    "cpu": [(256, 131072, 50), (256, 131072, 2048), (8192, 4096, 16), (262144, 128, 8)],
    "gpu": [(2048, 131072, 50), (2048, 131072, 2048), (65536, 4096, 16), (2097152, 128, 8)],
}
CHECKED_AT_ONCE = 1 << 23


class Cpu:
    name, xp = "cpu", np

    def __init__(self):
        os.environ["POLARS_MAX_THREADS"] = "1"
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        dask.config.set({"dtopk.threads": 1})
        self.rng = np.random.default_rng(0)

    def times(self, *calls):
        return milliseconds(*calls, turns=3)

    def read(self, *arrays):
        return [(x.view(np.uint8) if x.dtype == bool else x).max() for x in arrays]


class Gpu:
    name = "gpu"

    def __init__(self):
        import cupy

        from benchmarks import gpu_timing

        self.xp, self.timing, self.rng = cupy, gpu_timing, cupy.random.default_rng(0)

    def times(self, *calls):
        return [self.timing.microseconds(call) / 1000 for call in calls]

    def read(self, *arrays):
        return [self.timing.read(x) for x in arrays]


def check(xp, result, pieces):
    """Fails unless `result` is the best of each list, in order, ties included, and then padding.

    `pieces` yields the list, the position and the value of every entry that competes.
    """
    values, indices = (array.reshape(-1, array.shape[-1]) for array in result)
    count, real = len(indices), indices >= 0
    falls, ties = values[:, :-1] > values[:, 1:], values[:, :-1] == values[:, 1:]
    assert (~real[:, 1:] | falls | ties & (indices[:, :-1] < indices[:, 1:])).all()
    assert (real[:, :-1] >= real[:, 1:]).all()
    bar, last = xp.where(real[:, -1], values[:, -1], -np.inf), indices[:, -1]
    found = xp.zeros(count, np.int64)
    for lists, positions, entries in pieces:
        wins = (entries > bar[lists]) | (entries == bar[lists]) & (positions <= last[lists])
        lists, positions, entries = lists[wins], positions[wins], entries[wins]
        if not lists.size:
            continue
        found += xp.bincount(lists, minlength=count)
        # Each winner stands in its list of the result, with its value.
        first, stop, span = int(lists.min()), int(lists.max()) + 1, int(indices.max()) + 2
        keys = (xp.arange(first, stop)[:, None] * span + indices[first:stop]).ravel()
        wanted, ranking = lists.astype(np.int64) * span + positions, xp.argsort(keys)
        places = ranking[xp.searchsorted(keys[ranking], wanted).clip(0, keys.size - 1)]
        assert (keys[places] == wanted).all()
        assert (values[first:stop].ravel()[places] == entries).all()
    assert (found == real.sum(1)).all()


def checked(xp, x, k, lengths=None, where=None):
    """The call to time, once it has given the right answer."""

    def pieces():
        batch, n = x.shape
        for top in range(0, batch, step := max(1, CHECKED_AT_ONCE // n)):
            some = slice(top, top + step)
            competes = xp.ones(x[some].shape, bool) if where is None else where[some]
            if lengths is not None:
                competes = competes & (xp.arange(n) < lengths[some, None])
            rows, positions = xp.nonzero(competes)
            yield rows + top, positions, x[some][rows, positions]

    call = partial(dtopk.topk, x, k, lengths=lengths, where=where)
    check(xp, call(), pieces())
    return call


def lengths(device):
    """Lengths are uniform from n / 8 to n. The full array has their mean for its length."""

    def lines():
        for batch, n, k in SHAPES[device.name]:
            x = device.rng.standard_normal((batch, n), np.float32)
            lengths = device.rng.integers(n // 8, n + 1, batch).astype(np.int32)
            full = x.ravel()[: batch * round(float(lengths.mean()))].reshape(batch, -1)
            ours, plain = device.times(
                checked(device.xp, x, k, lengths), checked(device.xp, full, k)
            )
            yield x.shape, k, f"{plain:.3f}", f"{ours:.3f}", at_most(ours / plain, 1.3)

    table("Lengths", ["shape", "k", "full, ms", "lengths, ms", "times the full array"], lines())


def where(device):
    def lines():
        for batch, n, k in SHAPES[device.name]:
            x = device.rng.standard_normal((batch, n), np.float32)
            mask = device.rng.random(x.shape, np.float32) < 0.5
            calls = checked(device.xp, x, k, where=mask), partial(dtopk.topk, x, k)
            ours, plain, read = device.times(*calls, partial(device.read, x, mask))
            times = (f"{figure:.3f}" for figure in (read, plain, ours))
            yield x.shape, k, *times, at_most(ours / read, 1.5)

    headings = ["shape", "k", "reading both, ms", "no mask, ms", "where, ms", "times the read"]
    table("A mask that is half true", headings, lines())


def power_law_matrix(device, rows=10**6, entries=10**8, columns=1 << 20):
    """Row lengths follow a Pareto law of index 1.5, and each row's columns are evenly spread."""
    xp, weights = device.xp, np.random.default_rng(0).pareto(1.5, rows) + 0.05
    counts = np.minimum(weights * (entries / weights.sum()), columns).round().astype(np.int32)
    bounds = xp.asarray(np.concatenate([[0], counts.cumsum()]), np.int32)
    steps, total = xp.asarray(columns // counts.clip(1)), int(bounds[-1])

    def spans():
        for start in range(0, total, CHECKED_AT_ONCE):
            places = xp.arange(start, min(start + CHECKED_AT_ONCE, total), dtype=np.int32)
            yield (
                slice(start, start + len(places)),
                places,
                xp.searchsorted(bounds, places, "right") - 1,
            )

    data, indices = device.rng.random(total, np.float32), xp.empty(total, np.int32)
    for some, places, row in spans():
        indices[some] = (places - bounds[row]) * steps[row]
    pieces = ((row, indices[some], data[some]) for some, _, row in spans())
    return (data, indices, bounds), (rows, columns), pieces


def numpy_loop(data, indices, bounds, k):
    values = np.full((len(bounds) - 1, k), np.nan, data.dtype)
    columns = np.full(values.shape, -1)
    for row, (start, stop) in enumerate(pairwise(bounds.tolist())):
        entries = data[start:stop]
        if len(entries) > k:
            best = entries.argpartition(-k)[-k:]
            best = best[entries[best].argsort()[::-1]]
        else:
            best = entries.argsort()[::-1]
        values[row, : len(best)], columns[row, : len(best)] = entries[best], indices[start + best]
    return values, columns


def csr(device, k=10):
    parts, shape, pieces = power_law_matrix(device)
    library = import_module("scipy.sparse" if device.name == "cpu" else "cupyx.scipy.sparse")
    matrix = library.csr_matrix(parts, shape)
    result = dtopk.topk(matrix, k)
    check(device.xp, result, pieces)
    (ours,) = device.times(partial(dtopk.topk, matrix, k))
    title = f"CSR, {shape[0]:,} rows of power-law lengths, {matrix.nnz:,} entries, k = {k}"
    if device.name == "gpu":
        (floor,) = device.times(lambda: (device.read(*parts[:2]), [a.fill(0) for a in result]))
        headings = ["reading the entries and writing the result, ms", "dtopk, ms", "times that"]
        return table(title, headings, [(floor, ours, at_most(ours / floor, 3))])
    # SciPy remembers that it has found a matrix free of duplicates. A new one has to be looked at.
    (first,) = device.times(lambda: dtopk.topk(library.csr_matrix(parts, shape), k))
    began = time.perf_counter()
    looped, _ = numpy_loop(*parts, k)
    loop = 1000 * (time.perf_counter() - began)
    np.testing.assert_array_equal(looped, result.values)
    headings = ["NumPy loop, ms", "dtopk, ms", "speed-up", "on a new matrix, ms", "speed-up"]
    line = loop, ours, at_least(loop / ours, 10), first, at_least(loop / first, 10)
    return table(title, headings, [line])


def products(device, n=20_000, k=10):
    """SciPy's products have unsorted indices. Counts also have many ties."""
    if device.name == "gpu":
        return None
    factor, lines = (
        import_module("scipy.sparse").random_array((n, n), density=1e-3, rng=0).tocsr(),
        [],
    )
    for name, entries in ("floats", factor), ("counts", factor.sign()):
        matrices = (product := entries @ entries), product.sorted_indices()
        np.testing.assert_array_equal(*(dtopk.topk(matrix, k).indices for matrix in matrices))
        unsorted, ordered = device.times(*(partial(dtopk.topk, matrix, k) for matrix in matrices))
        lines.append((name, ordered, unsorted, unsorted / ordered))
    headings = ["entries", "sorted, ms", "unsorted, ms", "times that"]
    return table(f"A product of two CSR matrices of {n:,} x {n:,}, k = {k}", headings, lines)


def groups(device, n=10**7, count=10**5, k=3):
    x, labels = device.rng.standard_normal(n), device.rng.integers(0, count, n)
    call = partial(
        dtopk.group_topk, x, k, labels, num_groups=count if device.name == "gpu" else None
    )
    result = call()
    check(device.xp, result, [(labels, device.xp.arange(n), x)])
    title = f"{n:,} float64 values in {count:,} shuffled groups, k = {k}"
    ours, read = device.times(call, partial(device.read, x, labels))
    if device.name == "gpu":
        return table(title, ["reading both, ms", "dtopk, ms"], [(f"{read:.3f}", f"{ours:.3f}")])

    import pandas as pd
    import polars as pl

    frame, columns = (library.DataFrame({"g": labels, "x": x}) for library in (pd, pl))
    peers = {
        "pandas' sort and head": (
            lambda: frame.sort_values("x", ascending=False).groupby("g").head(k)["x"],
            8,
        ),
        "Polars' top_k": (
            lambda: columns.group_by("g").agg(pl.col("x").top_k(k))["x"].explode(),
            3,
        ),
    }

    def lines():
        for name, (peer, target) in peers.items():
            np.testing.assert_array_equal(np.sort(peer().to_numpy()), np.sort(result.values, None))
            (theirs,) = milliseconds(peer, turns=1)
            yield name, theirs, ours, at_least(theirs / ours, target)

    return table(title, ["peer", "peer, ms", "dtopk, ms", "speed-up"], lines())


def main(name="cpu", *wanted):
    device = {"cpu": Cpu, "gpu": Gpu}[name]()
    for workload in lengths, where, csr, products, groups:
        if workload.__name__ in wanted or not wanted:
            workload(device)


if __name__ == "__main__":
    main(*sys.argv[1:])
