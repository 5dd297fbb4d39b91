"""Both back ends against a sort. The GPU's kernels run in the emulator too.

A small imaginary device and a changed tuning table bring small inputs to every path.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

from dtopk.core import quantiles
from dtopk.core.order import order_for
from dtopk.core.ranks import NONE, Intervals, Picked, Ranks, empty_tally
from dtopk.cpu import ranks as cpu
from dtopk.gpu import nvrtc
from dtopk.gpu import ranks as gpu
from dtopk.gpu.ranks import launching, tuning
from dtopk.gpu.tuning import Device
from tests.gpu.test_recipes import CARDS, compiled, static_shared_bytes
from tests.strategies import GPU_DTYPES, PATTERNS, make

SMALL_DEVICE = Device(4, threads_per_multiprocessor=1024, shared_bytes=65536, capability=75)
NARROW = {
    "short_bytes": 0,
    "small_elements": 0,
    "threads": 64,
    "across_threads": 128,
    "residents": 256,
}
TEAM = NARROW | {"share_bytes": 1024}
FILTER = NARROW | {
    "filtered_n": 4096,
    "indexed_filtered_n": 4096,
    "filtered_bytes": 0,
    "filter_threads": 64,
}
MEDIAN = Ranks((0.5,), (0.0,), 1.0, paired=True, skips_nan=True)
SEVERAL = MEDIAN._replace(shares=(0.9, 0.0, 0.3, 0.301), offsets=(0.0,) * 4)
slow = pytest.mark.slow


class Backend(NamedTuple):
    module: Any
    put: Any = np.asarray
    get: Any = np.asarray


@pytest.fixture(params=["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "cpu":
        return Backend(cpu)
    if request.param == "gpu":
        import cupy

        return Backend(gpu, cupy.asarray, cupy.asnumpy)
    emulator = request.getfixturevalue("emulator")

    def launch(kernel, blocks, shared_bytes, packed, together):
        emulator.launch(kernel, packed, blocks, shared_bytes, together)

    monkeypatch.setattr(launching, "describe", lambda: SMALL_DEVICE)
    monkeypatch.setattr(launching, "launch", launch)
    return Backend(gpu)


def laid_out(backend, x, across):
    if x is None:
        return None
    return (backend.put(x.T.copy()).T if across else backend.put(x))[None]


def mixed_rows(rows, n, dtype):
    """Rows of every pattern. One has a few outliers, and one is mostly zeros."""
    x = np.stack([make(PATTERNS[i % len(PATTERNS)], (n,), dtype, i) for i in range(rows + 2)])
    x[-2] = np.where(np.arange(n) % 50, np.arange(n) % 100 + 20, x[0].view(f"i{x.itemsize}") // 2)
    x[-1, np.arange(n) % 3 > 0] = 0
    return x


def mask_for(x):
    where = np.random.default_rng(0).random(x.shape) < 0.7
    where[1] = False
    return where


def sorted_out(bits, where, order, ranks):
    keys = order.keys(bits)
    counted = (keys >= ranks.least_key(order)) & (True if where is None else where)
    counts = counted.sum(-1)
    positions = np.take_along_axis(np.lexsort((~keys, ~counted)), ranks.of(counts), -1)
    found = np.take_along_axis(bits, positions, -1)
    found[counts == 0], positions[counts == 0] = order.padding, -1
    return Picked(found, positions, counts)


@pytest.mark.parametrize(
    ("n", "dtype", "ranks", "changes", "across", "masked"),
    [
        pytest.param(13, "f4", SEVERAL, {}, False, True, marks=slow),
        pytest.param(701, "f4", SEVERAL, {}, False, False, marks=slow),
        pytest.param(201, "f4", SEVERAL, {}, False, True, marks=slow),
        pytest.param(365, "i8", SEVERAL, {}, True, False, marks=slow),
        pytest.param(64, "f2", SEVERAL, {}, False, False, marks=slow),
        pytest.param(365, "i4", Ranks.kth(250), {}, True, True, marks=slow),
        pytest.param(701, "f4", SEVERAL, NARROW, False, False, marks=slow),
        pytest.param(2048, "u1", SEVERAL, {}, False, True, marks=slow),
        pytest.param(1999, "f2", Ranks.kth(1999), {}, False, False, marks=slow),
        pytest.param(33, "f8", SEVERAL._replace(indexed=True), {}, True, True, marks=slow),
        pytest.param(4001, "f4", MEDIAN, {}, True, False, marks=slow),
        pytest.param(1500, "f8", Ranks.kth(700), NARROW, True, True, marks=slow),
        pytest.param(9001, "f4", SEVERAL, TEAM, False, False, marks=slow),
        (9001, "f4", MEDIAN, FILTER | {"sigmas": 1.0}, False, False),
        pytest.param(32, "i8", Ranks.kth(30), {}, True, False, marks=slow),
        pytest.param(256, "f4", MEDIAN, {}, False, False, marks=slow),
        pytest.param(5003, "u1", SEVERAL, NARROW, False, True, marks=slow),
        pytest.param(5003, "f2", SEVERAL._replace(indexed=True), NARROW, False, False, marks=slow),
        pytest.param(9001, "i8", SEVERAL, TEAM | {"block_n": 0}, True, False, marks=slow),
        pytest.param(9001, "f4", SEVERAL._replace(indexed=True), TEAM, False, False, marks=slow),
        pytest.param(1500, "f4", MEDIAN, {}, False, True, marks=slow),
        pytest.param(9001, "f8", Ranks.kth(9001), TEAM, False, True, marks=slow),
        pytest.param(20011, "f4", Ranks.kth(7000), FILTER, False, True, marks=slow),
        pytest.param(20011, "i1", MEDIAN, FILTER | {"share_bytes": 256}, False, False, marks=slow),
        pytest.param(300_007, "f4", SEVERAL, {}, False, False, marks=slow),
    ],
)
def test_picking(backend, monkeypatch, n, dtype, ranks, changes, across, masked):
    monkeypatch.setattr(tuning, "TUNING", tuning.TUNING._replace(**changes))
    x = mixed_rows(8, n, dtype)
    order, where = order_for(x.dtype, largest=False), mask_for(x) if masked else None
    bits = order.bits(x)
    expected = sorted_out(bits, where, order, ranks)
    # A team needs few rows.
    for rows in np.arange(10).reshape(5 if "share_bytes" in changes else 1, -1):
        operands = (laid_out(backend, a if a is None else a[rows], across) for a in (bits, where))
        found = backend.module.pick(*operands, order, ranks)
        assert (found.positions is not None) == ranks.indexed
        for ours, theirs in zip(found, expected, strict=True):
            if ours is not None:
                np.testing.assert_array_equal(backend.get(ours)[0], theirs[rows])


@slow
@pytest.mark.parametrize("changes", [NARROW, FILTER], ids=["passes", "filtered"])
def test_ranks_at_the_edges_of_heavy_ties(backend, monkeypatch, changes):
    monkeypatch.setattr(tuning, "TUNING", tuning.TUNING._replace(**changes))
    n, order = 9001, order_for(np.dtype("f4"), largest=False)
    x = make("normal", (6, n), "f4")
    ranked = np.sort(x)
    # The ties end just before or after the median, or begin there, or meet others there.
    for row, (first, last) in enumerate([(0, 4499), (0, 4500), (4501, 9000), (2000, 4510)]):
        x[row, (x[row] >= ranked[row, first]) & (x[row] <= ranked[row, last])] = ranked[row, last]
    x[4], x[5] = np.sign(x[4] - ranked[4, 4500] - 1e-6), np.sort(x[5].clip(0))
    bits = order.bits(x)
    for ranks in MEDIAN._replace(offsets=(0.5,)), Ranks.kth(4501), MEDIAN._replace(indexed=True):
        found = backend.module.pick(backend.put(bits)[None], None, order, ranks)
        for ours, theirs in zip(found, sorted_out(bits, None, order, ranks), strict=True):
            assert ours is None or (backend.get(ours)[0] == theirs).all()


@slow
@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_positions_of_64_bits(backend, monkeypatch, dtype):
    """Those that very long rows need."""
    monkeypatch.setattr(launching, "TUNING", launching.TUNING._replace(wide_positions=True))
    monkeypatch.setattr(tuning, "TUNING", tuning.TUNING._replace(**FILTER, share_bytes=256))
    monkeypatch.setattr(launching, "_layout", launching._layout.__wrapped__)
    x, ranks = make("normal", (1, 20_003), dtype), Ranks.kth(9000)
    order = order_for(x.dtype)
    for wanted in ranks, MEDIAN:
        found = backend.module.pick(backend.put(order.bits(x))[None], None, order, wanted)
        for ours, theirs in zip(found, sorted_out(order.bits(x), None, order, wanted), strict=True):
            assert ours is None or (backend.get(ours)[0] == theirs).all()


@slow
def test_more_places_than_one_launch_takes(backend):
    x, q = make("normal", (3, 2000), "f4"), np.linspace(0, 1, launching.MOST_PLACES + 9)
    wanted = quantiles.Quantiles(tuple(q), "linear", True, order_for(x.dtype, largest=False))
    rows = backend.put(wanted.order.bits(x))[None]
    picked = backend.module.pick(rows, None, wanted.order, wanted.ranks())
    values, _ = backend.module.interpolate(picked, 2000, wanted, False)
    expected = np.quantile(x.astype("f8"), q, axis=1).astype("f4")
    np.testing.assert_array_equal(backend.get(values)[:, 0], expected)


@pytest.mark.parametrize(
    ("n", "dtype", "across", "masked"),
    [
        (1024, "f4", False, False),
        pytest.param(701, "f8", True, True, marks=slow),
        pytest.param(5003, "f2", False, True, marks=slow),
        pytest.param(701, "i4", True, False, marks=slow),
    ],
)
def test_marking(backend, n, dtype, across, masked):
    x = mixed_rows(10, n, dtype)
    order, where = order_for(x.dtype, by_magnitude=masked), mask_for(x) if masked else None
    bits, k = order.bits(x), n // 3
    cut = Picked(*(backend.put(a)[None] for a in sorted_out(bits, where, order, Ranks.kth(k))))
    operands = [laid_out(backend, a, across) for a in (bits, where, np.ones(x.shape, bool))]
    backend.module.mark(*operands[:2], order, cut, operands[2])
    within = np.ones(x.shape, bool) if where is None else where
    expected = (np.lexsort((~order.keys(bits), ~within)).argsort() < k) & within
    np.testing.assert_array_equal(backend.get(operands[2])[0], expected)


@pytest.mark.parametrize(
    ("n", "dtype", "nan", "changes", "across", "masked"),
    [
        (701, "f4", "last", {}, False, False),
        (3001, "f4", "last", NARROW, False, False),
        pytest.param(100, "f4", "largest", {}, False, True, marks=slow),
        pytest.param(256, "f2", "largest", {}, False, False, marks=slow),
        pytest.param(365, "f4", "last", {}, True, True, marks=slow),
        pytest.param(2048, "i4", "last", {}, False, True, marks=slow),
        pytest.param(3001, "f2", "largest", NARROW, False, True, marks=slow),
        pytest.param(3001, "f4", "last", NARROW, True, False, marks=slow),
        pytest.param(9001, "f4", "last", TEAM, False, True, marks=slow),
        pytest.param(9000, "f4", "last", FILTER | {"sigmas": 1.0}, False, False, marks=slow),
        pytest.param(9008, "i1", "last", FILTER | {"share_bytes": 256}, False, False, marks=slow),
        pytest.param(9001, "f8", "largest", FILTER, False, True, marks=slow),
    ],
)
def test_masks_of_whole_rows(backend, monkeypatch, n, dtype, nan, changes, across, masked):
    monkeypatch.setattr(tuning, "TUNING", tuning.TUNING._replace(**changes))
    x = mixed_rows(18 if across else 8, n, dtype)
    order, where = order_for(x.dtype, nan=nan), mask_for(x) if masked else np.ones(x.shape, bool)
    bits = order.bits(x)
    places = np.lexsort((~order.keys(bits), ~where)).argsort()
    for rows in np.arange(len(x)).reshape(5 if "share_bytes" in changes else 1, -1):
        for k in 1, n // 3, 2 * n // 3, n:
            expected = ((places < k) & where)[rows]
            arrays = bits[rows], where[rows] if masked else None, ~expected
            own, limit, out = (laid_out(backend, a, across) for a in arrays)
            backend.module.mask(own, limit, order, Ranks.kth(k), out)
            np.testing.assert_array_equal(backend.get(out)[0], expected)


@pytest.mark.parametrize(
    ("n", "dtype", "across", "bins"),
    [
        (3001, "f4", False, 65536),
        pytest.param(333, "f8", True, 16, marks=slow),
        pytest.param(3001, "u1", False, 16, marks=slow),
    ],
)
def test_counting(backend, n, dtype, across, bins):
    x = mixed_rows(8, n, dtype)
    order, where = order_for(x.dtype), mask_for(x)
    bits = order.bits(x)
    depths, positions = (~order.keys(bits)).astype(np.uint64), np.arange(n) * 3 + 100
    # Each row gets an interval of depths, one of the positions of a depth, and an empty one.
    ends = np.sort(depths, -1)[:, [n // 5, n // 2]].tolist()
    table = [
        [
            (low, high, max((high - low).bit_length() - bins.bit_length() + 1, 0), 0, 0),
            (200, 1000, 6, 1, high),
            (1, 0, 0, 0, 0),
        ]
        for low, high in ends
    ]
    intervals = Intervals(*map(backend.put, np.moveaxis(np.array(table, np.uint64), -1, 0).copy()))
    rows = laid_out(backend, bits, across)
    found = empty_tally(rows, len(x), 3, bins)
    operands = rows, laid_out(backend, where, across), order, intervals, backend.put(positions)
    backend.module.tally(*operands, found)
    counts, ends, totals = map(backend.get, found)

    np.testing.assert_array_equal(totals[:, 0], where.sum(-1))
    for row, i in np.ndindex(len(x), 3):
        first, last, shift, tied, depth = table[row][i]
        values = (
            positions[where[row] & (depths[row] == depth)] if tied else depths[row, where[row]]
        ).tolist()
        inside = [value for value in values if first <= value <= last]
        expected = np.bincount([(value - first) >> shift for value in inside], minlength=bins)
        np.testing.assert_array_equal(counts[row, i], expected)
        assert [ends[row, i, 0], ~ends[row, i, 1]] == [
            min(inside, default=NONE),
            max(inside, default=0),
        ]
        if i == 0 and (beyond := [value for value in values if value > last]):
            assert ends[row, i, 2] == min(beyond)


@pytest.mark.parametrize(
    "dtype", [d if d == "f4" else pytest.param(d, marks=slow) for d in GPU_DTYPES], ids=str
)
def test_interpolation_gives_the_same_bits(backend, dtype):
    if backend.module is cpu:
        pytest.skip("the CPU's is the reference")
    order = order_for(dtype, largest=False)
    x = np.concatenate([make(p, (50, 9), dtype) for p in ("bits", "edges", "half-nan")])
    for method in quantiles.METHODS:
        wanted = quantiles.Quantiles((0, 0.25, 0.3, 0.5, 0.99, 1), method, "e" in method, order)
        picked = sorted_out(order.bits(x), None, order, wanted.ranks())
        expected = quantiles.interpolate(picked, 9, wanted, True)
        found = gpu.interpolate(Picked(*map(backend.put, picked)), 9, wanted, True)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.dtype == theirs.dtype
            assert backend.get(ours.view(f"u{ours.itemsize}")).tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    ("card", "dtype"),
    [
        pytest.param(*case, marks=slow)
        for case in [
            ("sm_75", "f8"),
            ("sm_86", "i1"),
            ("sm_90", "f4"),
            ("sm_120", ml_dtypes.bfloat16),
        ]
    ],
)
def test_every_kernel_compiles_and_fits_shared_memory(monkeypatch, card, dtype):
    launches = {}
    monkeypatch.setattr(launching, "describe", lambda: CARDS[card])
    monkeypatch.setattr(
        launching, "launch", lambda k, _, shared, *rest: launches.update({k: shared})
    )
    order = order_for(np.dtype(dtype), largest=False)
    wanted = quantiles.Quantiles(tuple(np.linspace(0, 1, 99)), "linear", True, order)
    for shape, ranks in [
        ((9, 20), MEDIAN),
        ((9, 1000), Ranks.kth(5)),
        ((1000, 64), MEDIAN),
        ((9, 500), wanted.ranks()),
        ((365, 64), MEDIAN),
        ((1, 1 << 25), Ranks.kth(10**6)),
        ((1, 1 << 25), wanted.ranks(indexed=True)),
        ((2048, 1 << 14), wanted.ranks(indexed=True)),
        ((1 << 14, 2048), MEDIAN),
        ((64, 1 << 19), MEDIAN),
    ]:
        rows = np.empty(shape, order.unsigned)[None]
        rows = rows.swapaxes(1, 2) if ranks is MEDIAN and shape[0] > 9 else rows
        picked = gpu.pick(rows, None, order, ranks)
    gpu.mark(rows, None, order, picked._replace(positions=picked.counts), np.empty_like(rows, bool))
    long = np.empty((1, 1, 1 << 25), order.unsigned)
    gpu.mask(long, None, order, Ranks.kth(10**6), np.empty(long.shape, bool))
    gpu.interpolate(picked, 0, wanted._replace(q=(0.5,)), False)
    intervals = Intervals(*[np.empty((1, 1), np.uint64)] * 5)
    gpu.tally(rows[:, :1], None, order, intervals, 0, empty_tally(rows, 1, 1, 65536))

    assert {k.function for k in launches} == {p.stem for p in nvrtc.DIRECTORY.glob("ranks/*.cu")}
    for kernel, shared_bytes in launches.items():
        cubin = compiled(nvrtc.source_of(kernel), card)
        needed = static_shared_bytes(cubin, kernel.function) + shared_bytes
        if dict(kernel.macros).get("TEAMED"):  # whose blocks must all fit at once
            needed *= dict(kernel.macros)["BLOCKS"]
        assert needed <= CARDS[card].shared_bytes, kernel
