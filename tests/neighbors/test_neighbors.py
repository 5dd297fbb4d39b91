import tracemalloc

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from dtopk.cpu import neighbors as cpu
from dtopk.gpu import neighbors as gpu
from tests.oracle import to_host

METRICS = ["l2", "ip", "cosine"]


def all_scores(queries, base, metric):
    """Every score, by the definition, in float64."""
    queries, base = queries.astype(np.float64)[:, None], base.astype(np.float64)
    if metric == "l2":
        return np.linalg.norm(queries - base, axis=-1)
    products = (queries * base).sum(-1)
    lengths = np.linalg.norm(queries, axis=-1) * np.linalg.norm(base, axis=-1)
    return products if metric == "ip" else products / np.where(lengths == 0, 1, lengths)


def brute_force(queries, base, k, metric="l2", exclude_self=False):
    scores = all_scores(queries, base, metric)
    is_self = np.eye(*scores.shape, dtype=bool) & exclude_self
    indices = np.lexsort([scores if metric == "l2" else -scores, is_self])[:, :k]
    return np.take_along_axis(scores, indices, 1), indices


def assert_agrees(result, queries, base, k, metric="l2", exclude_self=False):
    """The indices are the brute force's, or have scores within rounding of those."""
    values, indices = map(to_host, result)
    expected, _ = brute_force(queries, base, k, metric, exclude_self)
    assert (indices.dtype, indices.shape) == (np.int64, expected.shape)
    assert all(len(set(row)) == k for row in indices.tolist())
    assert not (exclude_self and (indices == np.arange(len(indices))[:, None]).any())
    eps = np.finfo(values.dtype).eps
    # A distance is accurate relative to itself, and a product relative to the vectors.
    scale = {"l2": 0, "ip": queries.shape[1], "cosine": 1}[metric]
    true_scores = np.take_along_axis(all_scores(queries, base, metric), indices, 1)
    for scores in values, true_scores:
        np.testing.assert_allclose(scores, expected, rtol=4 * eps, atol=8 * eps * scale)
    steps = np.diff(values if metric == "l2" else -values)
    assert not (steps < 0).any()


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(cpu, "TILE_BYTES", 1 << 14)
    monkeypatch.setattr(gpu, "tile_bytes", lambda: 1 << 14)


@given(data=st.data())
def test_agrees_with_brute_force(device, data):
    dtypes = st.sampled_from([np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8])
    dtype = data.draw(dtypes)
    width, exclude_self = data.draw(st.sampled_from([1, 3, 8, 33])), data.draw(st.booleans())
    queries = normal(data.draw(st.integers(0, 12)), width, dtype=dtype)
    base_dtype = data.draw(st.just(dtype) | dtypes)
    base = normal(data.draw(st.integers(1, 90)), width, dtype=base_dtype, seed=1)
    k = data.draw(st.integers(0, len(base) - exclude_self))
    metric = data.draw(st.sampled_from(METRICS))

    def lay_out(x):
        chunks = data.draw(st.sampled_from([None, None, "F", (7, -1), (40, 2)]))
        x = device.put(np.asfortranarray(x) if chunks == "F" else x)
        return da.from_array(x, chunks) if isinstance(chunks, tuple) else x

    with dask.config.set({"dtopk.split-every": 3}):
        result = dtopk.knn(
            lay_out(queries), lay_out(base), k, metric=metric, exclude_self=exclude_self
        )
    wanted = np.float64 if np.float64 in (dtype, base_dtype) else np.float32
    assert (result.values.dtype, result.values.shape) == (wanted, (len(queries), k))
    assert_agrees(result, queries, base, k, metric, exclude_self)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("k", [5, 400])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("metric", METRICS)
def test_many_tiles(device, metric, dtype, k):
    queries, base = normal(40, 8, dtype=dtype), normal(1001, 8, dtype=dtype)
    result = dtopk.knn(device.put(queries), device.put(base), k, metric=metric)
    assert_agrees(result, queries, base, k, metric)


@pytest.mark.parametrize("chunks", [None, 700])
@pytest.mark.parametrize(
    ("dtype", "centres"),
    [
        (np.float32, [1000]),
        (np.float32, [1000, -1000]),
        (np.float64, [1e9]),
        (np.float64, [1e9, -1e9, 3e9]),
    ],
)
def test_distances_far_from_the_origin(device, dtype, centres, chunks):
    def points(count):
        spread = normal(count, 3, dtype=np.float64)
        return (spread + np.resize(centres, count)[:, None]).astype(dtype)

    queries, base = points(200), points(3000)
    arrays = [device.put(x) for x in (queries, base)]
    arrays = [da.from_array(x, (chunks, 3)) for x in arrays] if chunks else arrays
    values, indices = map(to_host, dtopk.knn(*arrays, 10))
    expected_values, expected_indices = brute_force(queries, base, 10)
    np.testing.assert_array_equal(indices, expected_indices)
    np.testing.assert_allclose(values, expected_values, rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_vectors_whose_squares_do_not_fit_float32(device, metric, scale):
    queries, base = normal(20, 4) * np.float32(scale), normal(300, 4) * np.float32(scale)
    result = dtopk.knn(device.put(queries), device.put(base), 5, metric=metric)
    assert_agrees(result, queries, base, 5, metric)


@pytest.mark.parametrize("chunks", [(2000, 6), (300, 6)])
@pytest.mark.parametrize("metric", ["l2", "ip"])
def test_exact_ties_go_to_the_lower_index(device, metric, chunks):
    base = normal(2000, 6) > 0
    lazy = da.from_array(device.put(base), chunks)
    result = dtopk.knn(lazy[:50], lazy, 40, metric=metric, exclude_self=True)
    expected = brute_force(base[:50], base, 40, metric, exclude_self=True)
    np.testing.assert_array_equal(to_host(result.indices), expected[1])


def test_a_zero_vector_has_cosine_zero(device):
    vectors = device.put(np.array([[0, 0], [-3, 0], [2, 0]], np.float32))
    values, indices = map(to_host, dtopk.knn(vectors, vectors, 3, metric="cosine"))
    assert values.tolist() == [[0, 0, 0], [1, 0, -1], [1, 0, -1]]
    assert indices.tolist() == [[0, 1, 2], [1, 0, 2], [2, 0, 1]]


@pytest.mark.parametrize("k", [3, 59])
@pytest.mark.parametrize("metric", METRICS)
def test_vectors_with_nan_rank_last_and_harm_no_other(device, metric, k):
    vectors = normal(60, 4)
    vectors[[0, 17], 1] = np.nan
    result = dtopk.knn(*[device.put(vectors)] * 2, k, metric=metric, exclude_self=True)
    assert_agrees(result, vectors, vectors, k, metric, exclude_self=True)


def test_a_masked_entry_counts_as_nan():
    base = np.ma.masked_equal([[0, 0], [5, 5], [9, 1]], 0)
    for source in base, da.from_array(base, 2, asarray=False):
        values, indices = map(to_host, dtopk.knn([[5, 1]], source, 3))
        np.testing.assert_array_equal(values, [[4, 4, np.nan]])
        assert indices.tolist() == [[1, 2, 0]]


def test_unknown_chunk_sizes():
    vectors = normal(50, 3)
    lazy = da.from_array(vectors, (8, 2))
    kept, lazy = vectors[vectors[:, 0] > 0], lazy[lazy[:, 0] > 0]
    assert_agrees(dtopk.knn(lazy, lazy, 6), kept, kept, 6)
    with pytest.raises(ValueError, match=f"k=40 .* n={len(kept)}"):
        dtopk.knn(vectors, lazy, 40).values.compute()
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dtopk.knn(lazy, lazy, 6, exclude_self=True)


def test_the_score_matrix_never_exists(monkeypatch):
    monkeypatch.setattr(cpu, "TILE_BYTES", 1 << 20)
    queries, base = normal(500, 8), normal(20000, 8)
    dtopk.knn(queries, base, 3)  # the first call loads the compiler
    tracemalloc.start()
    dtopk.knn(queries, base, 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 500 * 20000 * 4 / 4


def test_on_a_cluster_of_processes():
    from distributed import Client

    base = normal(300, 5, dtype=ml_dtypes.bfloat16)
    lazy = da.from_array(base, (70, 5))
    with Client(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"):
        values, indices = dtopk.knn(lazy, lazy, 4, exclude_self=True)
        first = dtopk.take_along_axis(lazy[None, :, 0], indices)
        values, indices, first = dask.compute(values, indices, first)
    assert_agrees((values, indices), base, base, 4, exclude_self=True)
    np.testing.assert_array_equal(first, base[indices, 0], strict=True)


@pytest.mark.gpu
def test_runs_on_the_current_stream():
    import cupy

    queries, base = normal(64, 16, dtype=np.float16), normal(20001, 16, dtype=np.float16)
    with cupy.cuda.Stream(non_blocking=True):
        result = dtopk.knn(cupy.asarray(queries), cupy.asarray(base), 10, metric="ip")
        assert_agrees(result, queries, base, 10, "ip")
    with pytest.raises(TypeError, match="on the GPU"):
        dtopk.knn(queries, cupy.asarray(base), 10)


@pytest.mark.parametrize("metric", METRICS)
def test_tensors_come_back_with_their_gradient(device, metric):
    torch = pytest.importorskip("torch")
    place = "cuda" if device.name == "gpu" else "cpu"
    arrays = normal(6, 4), normal(50, 4)
    queries, base = (torch.tensor(x, device=place, requires_grad=True) for x in arrays)
    values, indices = dtopk.knn(queries, base, 3, metric=metric)
    assert values.device == indices.device == base.device
    assert_agrees((values.detach().cpu().numpy(), indices.cpu().numpy()), *arrays, 3, metric)
    scores = {
        "l2": (queries[:, None] - base).square().sum(-1).sqrt(),
        "ip": queries @ base.T,
        "cosine": torch.cosine_similarity(queries[:, None], base, dim=-1),
    }[metric]
    expected = torch.autograd.grad(scores.gather(1, indices).sum(), (queries, base))
    torch.testing.assert_close(torch.autograd.grad(values.sum(), (queries, base)), expected)


def test_jax_arrays_come_back():
    jax = pytest.importorskip("jax")
    base = jax.device_put(np.array([[0.0], [3.0], [1.0]]), jax.devices("cpu")[0])
    values, indices = dtopk.knn(base, base, 1, exclude_self=True)
    assert all(isinstance(x, jax.Array) for x in (values, indices))
    assert (values.tolist(), indices.tolist()) == ([[1], [2], [1]], [[2], [2], [0]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"metric": "l1"}, ValueError, "metric='l1'"),
        ({"k": 6}, ValueError, "k=6 .* n=5"),
        ({"k": 5, "exclude_self": True}, ValueError, "k=5 .* less one for exclude_self"),
        ({"k": -1}, ValueError, "k=-1"),
        ({"k": 1.5}, TypeError, "k=1.5"),
        ({"exclude_self": "no"}, ValueError, "exclude_self='no'"),
        ({"queries": np.zeros(3)}, ValueError, r"queries .* shape \(3,\)"),
        ({"base": np.zeros((5, 0))}, ValueError, r"base .* shape \(5, 0\)"),
        ({"base": np.zeros((5, 4))}, ValueError, r"\(2, 3\) .* \(5, 4\) differ in width"),
        ({"base": np.zeros((5, 3), complex)}, TypeError, "base .* complex128"),
        ({"queries": np.zeros((2, 3), "M8[D]")}, TypeError, "queries .* datetime64"),
        ({"exclude": [1, 2]}, ValueError, "a row for each of the 2 queries"),
        ({"exclude": [[0.5], [1]]}, TypeError, "exclude must be integers"),
        ({"exclude": scipy.sparse.eye_array(2)}, ValueError, r"shape \(2, 5\)"),
        ({"queries": np.zeros((2, 3)), "exclude": [[5], [0]]}, ValueError, "exclude holds 5"),
        ({"where": [True]}, ValueError, "each of the 5 rows"),
        ({"where": [1] * 5}, TypeError, "where must be bools"),
        ({"queries": np.full((2, 3), 2**53 + 1)}, ValueError, "cannot hold the integer"),
    ],
)
def test_bad_arguments_are_named_at_the_call(change, error, message):
    arguments = {"queries": da.zeros((2, 3)), "base": np.zeros((5, 3)), "k": 2}
    with pytest.raises(error, match=message):
        dtopk.knn(**arguments | change)


@pytest.mark.parametrize("chunk", [None, 5])
def test_an_infinite_distance_ranks_before_nan(device, chunk):
    base = device.put(np.array([[np.nan]] * 20 + [[np.inf]], np.float32))
    base = da.from_array(base, chunk, asarray=False) if chunk else base
    found = dtopk.knn(device.put(np.zeros((1, 1), np.float32)), base, 1)
    assert [to_host(x).item() for x in found] == [np.inf, 20]


def test_too_few_rows_of_unknown_number_name_the_callers_k():
    base = da.ones((4, 3), chunks=2)[da.arange(4, chunks=2) < 2]
    with pytest.raises(ValueError, match=r"k=2 .* n=2 .* exclude_self"):
        dtopk.knn(np.ones((1, 3)), base, 2, exclude_self=True).values.compute()


def test_an_empty_base_in_several_chunks_gives_padding(device):
    base = da.from_array(device.put(np.ones((0, 3))), ((0, 0), (2, 1)))
    found = dtopk.knn(device.put(np.ones((2, 3))), base, 1, where=da.ones(0, dtype=bool))
    assert to_host(found.indices).tolist() == [[-1], [-1]]
