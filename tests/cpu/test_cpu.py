"""Every path of the CPU back end, forced by shape or by its constants, against the oracle."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client

import dtopk
from dtopk import cpu
from dtopk.core.order import NAN_RULES, order_for
from dtopk.core.windows import Windows
from dtopk.cpu import columns, compiled, rows, short_rows, threads, tiles
from dtopk.gpu import nvrtc
from tests import oracle
from tests.strategies import CPU_DTYPES, PATTERNS, make

ORDERS = [{"largest": up, "nan": nan} for up, nan in product([True, False], NAN_RULES)]
widths = pytest.mark.parametrize("width", [1, 2, 4, 8])


@pytest.fixture(autouse=True)
def always_compiled(monkeypatch):
    monkeypatch.setattr(cpu, "SMALL", 0)


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 1)
    with dask.config.set({"dtopk.threads": 3}):
        yield


def samples(width, shape):
    """Each pattern twice, while the dtypes of that width and the orders take turns."""
    dtypes = [dtype for dtype in CPU_DTYPES if dtype.itemsize == width and dtype.isnative]
    kinds = list(product(dtypes, ORDERS))
    np.random.default_rng(shape).shuffle(kinds)
    for seed, (pattern, (dtype, order)) in enumerate(zip(2 * PATTERNS, cycle(kinds))):
        yield make(pattern, shape, dtype, seed), order


def check(x, k, axis=-1, **order):
    expected = oracle.topk(x, k, axis, **order)
    oracle.assert_same(dtopk.topk(x, k, axis, **order), expected)
    unsorted = dtopk.topk(x, k, axis, sorted=False, **order)
    oracle.assert_same(oracle.by_index(unsorted, axis), oracle.by_index(expected, axis))


def check_windows(x, count, start, **options):
    order = order_for(x.dtype, **options)
    for k in (None, 1, count // 2, count):
        bits, indices = cpu.select_windows(order.bits(x)[None], k, order, Windows(count, 7), start)
        expected = oracle.approx_topk(x, k, count, seed=7, start=start, **options)
        oracle.assert_same((order.values(bits[0]), indices[0]), expected)


def strategy(plan):
    return next((name for name in ("samples", "span", "groups") if getattr(plan, name)), "all")


@widths
@pytest.mark.parametrize(
    ("n", "k", "expected"),
    [
        (1, 1, "all"),
        (90, 90, "all"),
        (5000, 2500, "all"),
        (32, 1, "groups"),
        (128, 8, "groups"),
        (1003, 200, "groups"),
        (2048, 1, "span"),
        (9001, 50, "span"),
        (20011, 3, "span"),
        (9001, 140, "span"),
        (9001, 600, "samples"),
        (12007, 8192, "samples"),
    ],
)
def test_contiguous_rows(width, n, k, expected):
    assert strategy(rows.plan_for(n, k)) == expected
    for x, order in samples(width, (2, n)):
        check(x, k, **order)


@widths
@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(rows.RowPlan(200, samples=100, sample_rank=1), id="too few reach the cut"),
        pytest.param(rows.RowPlan(200, samples=100, sample_rank=100), id="too many reach the cut"),
        pytest.param(rows.RowPlan(100, groups=112, span=128), id="no room beyond k"),
    ],
)
def test_a_poor_cut_loses_no_winner(width, plan, monkeypatch):
    monkeypatch.setattr(rows, "plan_for", lambda n, k: plan)
    for x, order in samples(width, (2, 3001)):
        check(x, 100, **order)


@widths
@pytest.mark.parametrize(
    ("shape", "k"),
    [((16, 32), 1), ((2, 19, 77), 10), ((33, 128), 8), ((17, 130), 24), ((16, 2047), 3)],
)
def test_many_short_rows(width, shape, k):
    assert short_rows.fits(np.empty(shape).reshape(-1, *shape[-2:]), k)
    for x, order in samples(width, shape):
        check(x, k, **order)
        check(x[..., ::-1, :], k, **order)


@widths
@pytest.mark.parametrize(("shape", "k"), [((16, 32), 1), ((2, 19, 77), 10), ((33, 300), 24)])
def test_many_short_rows_that_are_not_full(width, shape, k):
    rng, n = np.random.default_rng(shape), shape[-1]
    for x, order in samples(width, shape):
        starts, lengths = rng.integers(-n // 4, [[n], [2 * n]], (2, x.size // n))
        ranges = {"starts": starts.reshape(shape[:-1]), "lengths": lengths.reshape(shape[:-1])}
        where = rng.random(shape) < rng.random((*shape[:-1], 1)) ** 3  # many keep fewer than k
        for limits in ranges, {"where": where}, {"where": where[..., :1, :], **ranges}:
            expected = oracle.topk_among(x, oracle.within(shape, -1, **limits), k, **order)
            oracle.assert_same(dtopk.topk(x, k, **limits, **order), expected)


def test_short_rows_in_which_nearly_all_beat_the_cut():
    x = make("normal", (16, 2000), np.float32)
    x[::2, np.arange(2000) % 16 < 9] += 100  # which fills one group fewer than k
    check(x, 10)


def test_winners_crowded_into_one_group():
    x = make("normal", (50_000,), np.float32)
    x[:: rows.plan_for(len(x), 20).groups] += 100
    check(x, 20)


@pytest.mark.parametrize("k", [1, 97, 511, 512, 543, 700, 8191, 8192, 20_000])
def test_the_space_for_a_row_serves_every_shorter_one(k):
    lengths = np.unique(np.geomspace(1, 2000 * k, 300).astype(int)).tolist()
    needed = np.maximum.accumulate([rows.plan_for(n, k).room for n in lengths])
    for n, room in zip(lengths, needed, strict=True):
        plan, (arrays, _) = rows.plan_for(n, k), rows.allocate_up_to(n, k, np.int8)
        assert len(arrays[0]) >= room
        assert plan.sample_rank <= plan.samples <= n


@pytest.mark.parametrize("n", [97, 1500, 5000])
@pytest.mark.parametrize("dtype", [np.uint32, np.int64])
def test_keys_that_differ_in_any_number_of_bits(n, dtype):
    """They take no digit, one digit, two digits from the lower on, or splits before those."""
    rng, limits = np.random.default_rng(n), np.iinfo(dtype)
    spreads = [(1 << bits) - 1 for bits in range(limits.bits + 1)]
    x = np.stack([rng.integers(limits.min, limits.min + s, n, dtype, True) for s in spreads])
    for k in n, n // 2:
        check(x, k)


def test_keys_that_take_many_splits():
    """Clusters within clusters, at every scale of 64 bits."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2**64, 30_000, np.uint64) >> rng.integers(0, 64, 30_000, np.uint64)
    check(x, len(x))
    check(x, 20_000, largest=False)


@widths
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((2, 5, 16), 5),
        ((1, 60, 1100), 3),  # several strips
        ((1, 2 * columns.SLAB + 1, 19), 1),
        ((1, 3 * columns.SLAB, 17), 10),
        ((1, 700, 16), columns.MOST_K),
        ((1, 700, 19), columns.MOST_K + 1),  # transposed, as are too few columns
        ((3, 1001, 3), 10),
    ],
)
def test_another_axis(width, shape, k):
    for x, order in samples(width, shape):
        check(x, k, 1, **order)


@widths
@pytest.mark.parametrize(("n", "k"), [(1, 1), (7, 7), (20, 4), (compiled.TINY_ROW, 30)])
def test_many_tiny_rows(width, n, k):
    for x, order in samples(width, (37, n)):
        check(x, k, **order)


@widths
@pytest.mark.parametrize(
    ("n", "count", "start"), [(3000, 128, 0), (3000, 203, 1000), (500, 5, 3), (100, 256, 200)]
)
def test_windows(width, n, count, start):
    for x, order in samples(width, (2, n)):
        check_windows(x, count, start, **order)


def unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def in_records(x):
    records = np.zeros(x.shape, [("flag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1],
    "spread": lambda x: np.asfortranarray(x)[::2, ::2],
    "one row repeated": lambda x: np.broadcast_to(x[:1], x.shape),
    "one column repeated": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "unaligned": unaligned,
    "unaligned and transposed": lambda x: unaligned(x.T).T,
    "in records": in_records,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 9001), (20, 2100), (301, 40)])
@pytest.mark.parametrize("pattern", ["ties", "half-nan"])
@pytest.mark.usefixtures("three_threads")
def test_tiles_and_parts_on_threads(layout, shape, pattern, monkeypatch):
    monkeypatch.setattr(tiles, "PACKED_BYTES", 4000)
    monkeypatch.setattr(compiled, "WINDOWS_PER_TILE", 100)
    x = layout(make(pattern, shape, np.float32))
    check(x, 6)
    check_windows(x, 20, 13, nan="largest")


def test_rows_too_long_for_32_bit_positions_are_cut(monkeypatch):
    monkeypatch.setattr(tiles, "LONGEST_PART", 100)
    x = make("ties", (1000, 16), np.float32)
    check(x, 10, 0)
    check_windows(x.T.copy(), 256, 5)  # no part fills every window


def test_a_read_only_row_past_2_to_the_31(tmp_path):
    n, places = 2**31 + 1000, [2**31 + 900, 5, 2**31 + 1]
    sparse = np.memmap(tmp_path / "row", np.uint8, "w+", shape=n)
    sparse[places] = [3, 2, 2]
    x = np.memmap(tmp_path / "row", np.uint8, "r")
    with dask.config.set({"dtopk.threads": 1}):
        assert dtopk.topk(x, 4).indices.tolist() == [*places, 0]
        assert dtopk.approx_topk(x, 3).indices.tolist() == places


def test_a_direct_call_uses_the_configured_threads(three_threads, monkeypatch):
    all_three, select = threading.Barrier(3, timeout=60), rows.select

    def select_together(*arguments):
        all_three.wait()
        select(*arguments)

    monkeypatch.setattr(rows, "select", select_together)
    check(make("normal", (30, 500), np.float32), 5)


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.for_each(lambda divisor: 1 / divisor, [1, 1, 0], 3)


@pytest.mark.parametrize(("setting", "error"), [(0, ValueError), ("many", TypeError)])
def test_a_bad_thread_count_is_named(three_threads, setting, error):
    with dask.config.set({"dtopk.threads": setting}), pytest.raises(error, match=r"dtopk\.threads"):
        dtopk.topk(np.zeros(1 << 20), 1)


def thread_count(block):
    return np.array([threads.count_for(1 << 30)])


@pytest.mark.parametrize("scheduler", ["sync", "threads", "distributed"])
def test_a_dask_task_uses_one_thread(three_threads, scheduler):
    counts = da.zeros(2, chunks=1).map_blocks(thread_count, dtype=int)
    assert thread_count(None) == 3
    if scheduler == "distributed":
        local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with Client(processes=False, n_workers=1, **local):
            assert counts.compute().tolist() == [1, 1]
    else:
        assert counts.compute(scheduler=scheduler).tolist() == [1, 1]


def check_seed(seed):
    check(make("normal", (20, 3000), np.float32, seed), 10, axis=seed % 2)


def test_calls_from_many_threads(three_threads):
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(check_seed, range(16)))) == 16


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_call_after_a_fork(three_threads):
    check_seed(0)
    child = multiprocessing.get_context("fork").Process(target=check_seed, args=[1], daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def run_python(code, folder, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    return subprocess.check_output(
        [sys.executable, "-c", code], cwd=folder, env=inherited | environment, text=True
    )


def test_a_tiny_call_does_not_load_numba():
    code = "import sys, dtopk; dtopk.topk(range(1000), 3); print('numba' in sys.modules)"
    assert run_python(code, Path(dtopk.__file__).parents[1]) == "False\n"


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache with XDG_CACHE_HOME")
def test_the_cache_of_a_read_only_install(tmp_path):
    package = tmp_path / "dtopk"
    shutil.copytree(Path(dtopk.__file__).parent, package, ignore=shutil.ignore_patterns("*cache__"))
    shutil.copytree(nvrtc.DIRECTORY, package / "gpu" / "kernels", dirs_exist_ok=True)  # as a wheel
    # A file in the way stops every user from writing there, even root.
    blocked = package / "cpu" / "__pycache__"
    blocked.touch()
    quickest_kernel = (
        "import numpy as np; from dtopk.cpu import tiles;"
        "x = np.arange(64).reshape(1, 8, 8).swapaxes(1, 2); assert (tiles.packed(x) == x).all()"
    )

    def log(cache):
        return run_python(quickest_kernel, tmp_path, XDG_CACHE_HOME=cache, NUMBA_DEBUG_CACHE="1")

    assert "data saved" in log(tmp_path / "cache")
    assert "data loaded" in log(tmp_path / "cache")
    with (package / "cpu" / "vectors.py").open("a") as inlined_source:
        inlined_source.write("# changed\n")
    assert "data loaded" not in log(tmp_path / "cache")
    assert "data saved" not in log(blocked)  # and with nowhere to write, it still runs
