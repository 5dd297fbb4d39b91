"""One answer, bit for bit: on both devices, in any chunks and batches, and through an index."""

from decimal import Decimal, localcontext

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from dtopk.gpu import neighbors as gpu
from dtopk.gpu.neighbors import card
from dtopk.gpu.tuning import Device
from dtopk.local import neighbors as eager
from tests import oracle, strategies
from tests.neighbors import vectors
from tests.neighbors.vectors import DTYPES, KINDS, METRICS
from tests.strategies import fewer_cases

kinds, dtypes, metrics = map(st.sampled_from, (KINDS, DTYPES, METRICS))


def exact_score(query, row, metric):
    """The score to 2,000 digits, and the size of what float64 may round in it."""
    query, row = ([Decimal(float(x)) for x in vector] for vector in (query, row))
    pairs = list(zip(query, row, strict=True))
    if metric == "l2":
        return (distance := sum((a - b) ** 2 for a, b in pairs).sqrt()), distance
    product, size = sum(a * b for a, b in pairs), sum(abs(a * b) for a, b in pairs)
    if metric == "ip":
        return product, size
    lengths = (sum(a * a for a in query) * sum(b * b for b in row)).sqrt()
    return product / lengths if lengths else Decimal(0), Decimal(1)


@fewer_cases(percent=50)
@given(kinds.filter(lambda kind: kind != "specials"), metrics, st.integers(1, 70), strategies.seeds)
def test_the_score_is_exact_to_rounding(device, kind, metric, width, seed):
    queries, base = vectors.make(kind, 1, 6, width, np.float64, seed)
    if kind == "scales" and metric == "ip":  # whose products would not fit
        queries, base = (np.cbrt(x) for x in (queries, base))
    found = dtopk.knn(device.put(queries), device.put(base), 6, metric=metric)
    values, rows = (oracle.to_host(x)[0] for x in found)
    assert sorted(rows) == list(range(6))
    assert (np.diff(values if metric == "l2" else -values) >= 0).all()
    with localcontext(prec=2000):
        for value, row in zip(values, rows, strict=True):
            exact, size = exact_score(queries[0], base[row], metric)
            assert abs(Decimal(value) - exact) <= size * 16 / 2**53 + Decimal(2) ** -1074


@given(st.data(), kinds, dtypes, metrics, strategies.seeds)
def test_any_search_finds_what_scoring_every_pair_does(device, data, kind, dtype, metric, seed):
    count = data.draw(st.sampled_from([1, 5, 20, 40]))
    n, width = data.draw(st.sampled_from([(30, 7), (900, 3), (1500, 48), (400, 200)]))
    k = data.draw(st.sampled_from([1, 4, 15, n // 3]))
    queries, base = vectors.make(kind, count, n, width, dtype, seed)

    rng, barred, limits = np.random.default_rng(seed), np.zeros((count, n), bool), {}
    if data.draw(st.booleans(), label="where"):
        barred |= ~(where := rng.random(n) < data.draw(st.sampled_from([0.01, 0.7])))
        limits["where"] = device.put(where)
    if form := data.draw(st.sampled_from([None, "rows", "sparse"])):
        rows = vectors.nearest(queries, base, 12, metric)[1]
        rows[rng.random(rows.shape) < 0.3] = -1
        excluded = (rows[..., None] == np.arange(n)).any(1)
        barred |= excluded
        limits["exclude"] = device.put(rows) if form == "rows" else scipy.sparse.csr_array(excluded)

    def place(x, rows):
        return da.from_array(device.put(x), (rows, -1)) if rows else device.put(x)

    left = place(queries, data.draw(st.sampled_from([0, 0, 0, 17])))
    right = place(base, data.draw(st.sampled_from([0, 0, 0, n // 3 + 1])))
    if data.draw(st.booleans(), label="index"):
        found = dtopk.Index(right, metric).search(left, k, **limits)
    else:
        found = dtopk.knn(left, right, k, metric=metric, **limits)
    oracle.assert_same(found, vectors.nearest(queries, base, k, metric, barred))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("width", [64, 3000, 4200])
def test_the_bound_holds_where_every_rounding_errs_the_same_way(device, metric, width):
    queries, base = vectors.make("rounding", 12, 1200, width)
    expected = vectors.nearest(queries, base, 5, metric)
    queries, base = device.put(queries), device.put(base)
    oracle.assert_same(dtopk.knn(queries, base, 5, metric=metric), expected)
    few = dtopk.Index(base, metric).search(queries[:4], 5)
    oracle.assert_same(few, [x[:4] for x in expected])


@pytest.mark.parametrize("metric", ["l2", "ip"])
@pytest.mark.parametrize("exponent", [9, 10, 11, 44, 45, 46])
def test_a_row_just_too_long_to_be_multiplied_is_still_scored(device, metric, exponent):
    """The frame takes it near a limit, which float32 cannot tell its length from."""
    base = np.zeros((5000, 16), np.float32)
    base[:, 0] = np.resize([0, 1, -1], len(base))
    base[1, 0], base[2, :2] = 2.0 ** (exponent - 1), (2.0**exponent, 2.0 ** (exponent - 15))
    base = device.put(base)
    for queries in base[[2]], base[[2] * 12]:
        plain = dtopk.knn(queries, base, 1, metric=metric)
        for _, rows in plain, dtopk.Index(base, metric).search(queries, 1):
            assert (oracle.to_host(rows) == 2).all()


@pytest.mark.gpu
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", KINDS)
def test_large_searches_on_the_gpu_equal_the_cpus(kind, metric):
    import cupy

    for count, n, width, k, dtype in (
        (300, 40_001, 100, 10, np.float32),
        (70, 30_000, 384, 100, np.float16),
        (20, 100_000, 128, 3, np.float32),
        (3, 50_000, 20, 3000, np.float64),
        (130, 9000, 150, 6000, np.float16),
    ):
        queries, base = vectors.make(kind, count, n, width, dtype)
        expected = dtopk.knn(queries, base, k, metric=metric)
        queries, base = cupy.asarray(queries), cupy.asarray(base)
        oracle.assert_same(dtopk.knn(queries, base, k, metric=metric), expected)
        oracle.assert_same(dtopk.Index(base, metric).search(queries, k), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["normal", "rounding", "specials"])
def test_large_searches_with_and_without_warp_groups(monkeypatch, kind):
    import cupy

    device = card.describe()
    assert device.warp_groups or device.capability != 90 or cupy.cuda.nvrtc.getVersion() < (12, 9)
    queries, base = vectors.make(kind, 200, 20_000, 1000)
    expected = dtopk.knn(queries, base, 20)
    for described in device, device._replace(warp_groups=False):
        monkeypatch.setattr(card, "describe", lambda described=described: described)
        oracle.assert_same(dtopk.knn(cupy.asarray(queries), cupy.asarray(base), 20), expected)


@pytest.fixture
def launched(emulator, monkeypatch):
    """Sends searches of NumPy arrays to the GPU's back end, and lists the kernels that it runs."""
    names = []

    def launch(kernel, blocks, params, shared_bytes=0):
        names.append("warp groups" if kernel.target else kernel.function)
        emulator.launch(kernel, params.pack(), blocks, shared_bytes)

    def multiply(left, right, out):
        out[...] = left.astype(np.float32) @ right.astype(np.float32).T

    monkeypatch.setattr(eager, "backend_for", lambda x: gpu)
    monkeypatch.setattr(card, "describe", lambda: Device(2, 2048, 227 << 10, 90, True))
    monkeypatch.setattr(card, "free_bytes", lambda: 0)
    monkeypatch.setattr(card, "launch", launch)
    monkeypatch.setattr(card, "multiply", multiply)
    return names


@pytest.mark.parametrize(
    ("scan", "count", "n", "width", "kind", "metric"),
    [
        ("scan_raw", 3, 700, 40, "normal", "l2"),
        ("scan_raw", 3, 700, 40, "specials", "cosine"),
        ("scan_raw", 3, 700, 40, "rounding", "ip"),
        ("scan_tiles", 33, 900, 70, "far", "l2"),
        ("scan_tiles", 33, 900, 3, "specials", "cosine"),
        ("scan_tiles", 33, 900, 64, "rounding", "ip"),
        ("warp groups", 70, 1300, 70, "far", "l2"),
        ("warp groups", 70, 1300, 3, "specials", "cosine"),
        ("scan_products", 4, 150, 9, "scales", "l2"),
        ("scan_products", 2, 9000, 4, "ties", "ip"),
    ],
)
def test_the_gpus_kernels_in_the_emulator(launched, scan, count, n, width, kind, metric):
    queries, base = vectors.make(kind, count, n, width)
    if kind == "ties":  # with every row, so that the first list overflows
        queries[0] = 0
    exclude, where = vectors.nearest(queries, base, 2, metric)[1], np.arange(n) % 7 > 0
    barred = (exclude[..., None] == np.arange(n)).any(1) | ~where
    found = dtopk.knn(queries, base, 4, metric=metric, exclude=exclude, where=where)
    oracle.assert_same(found, vectors.nearest(queries, base, 4, metric, barred))
    assert scan in launched


def test_a_run_of_excluded_rows_takes_no_second_attempt(launched):
    queries, base = vectors.make("normal", 2, 12_000, 8)
    exclude = np.tile(np.arange(3000, 4500), (2, 1))
    barred = np.tile(np.isin(np.arange(12_000), exclude), (2, 1))
    found = dtopk.knn(queries, base, 4, exclude=exclude)
    oracle.assert_same(found, vectors.nearest(queries, base, 4, "l2", barred))
    assert launched.count("shortlist") == 1


@pytest.mark.parametrize(
    ("kind", "n", "k"), [("normal", 900, 700), ("ties", 900, 700), ("copies", 5400, 5300)]
)
def test_long_lists_are_ranked_in_the_emulator(launched, kind, n, k):
    queries, base = vectors.make(kind, 1, n, 5)
    oracle.assert_same(dtopk.knn(queries, base, k), vectors.nearest(queries, base, k, "l2"))


def test_each_vector_finds_itself_and_not_its_near_copy(device):
    originals, noise = vectors.make("normal", 200, 200, 384)
    base = device.put(np.concatenate([originals + np.float32(1e-4) * noise, originals]))
    _, rows = dtopk.knn(base[200:], base, 1, metric="cosine")
    assert oracle.to_host(rows).ravel().tolist() == list(range(200, 400))


@pytest.mark.parametrize("metric", METRICS)
def test_equal_rows_come_in_order_in_any_batch(device, metric):
    queries, base = vectors.make("normal", 50, 3000, 384)
    base[:3] = queries[0]
    queries, base = device.put(queries), device.put(base)
    together = [oracle.to_host(x) for x in dtopk.knn(queries, base, 5, metric=metric)]
    assert together[1][0, :3].tolist() == [0, 1, 2]
    for rows in slice(0, 1), slice(7, 12):
        alone = dtopk.knn(queries[rows], base, 5, metric=metric)
        oracle.assert_same(alone, [x[rows] for x in together])


def test_an_index_copies_only_what_it_must(device):
    _, base = vectors.make("normal", 0, 4096, 128)
    assert dtopk.Index(device.put(base.astype(np.float16)), copy=False).nbytes == 0
    for held in device.put(base), da.from_array(device.put(base), (1024, -1)):
        assert 0.5 <= dtopk.Index(held, copy=False).nbytes / base.nbytes < 0.55


@pytest.mark.gpu
def test_arrays_on_two_gpus_are_refused(monkeypatch):
    import cupy

    class Elsewhere(cupy.ndarray):
        device = cupy.cuda.Device(1)

    base = cupy.zeros((5, 3))
    with pytest.raises(ValueError, match="queries are on GPU 1 and base is on GPU 0"):
        dtopk.knn(base.view(type=Elsewhere), base, 1)
