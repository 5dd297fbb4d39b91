"""`topk_logprobs`, `by_magnitude` and `index_dtype`, on both devices and in any chunks."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from tests import oracle, strategies
from tests.strategies import fewer_cases


def maybe_chunked(data, x):
    if not data.draw(st.booleans()):
        return x
    return da.from_array(x, data.draw(strategies.chunkings(x.shape, 3)), asarray=False, name=False)


def drawn_problem(data, shape):
    axis = data.draw(strategies.axes(len(shape)))
    n = oracle.as_rows(np.empty(shape), axis)[0].shape[-1]
    return data.draw(strategies.counts(n)), axis, data.draw(st.sampled_from(["int64", "int32"]))


@fewer_cases(percent=50)
@given(st.data(), strategies.small_shapes, strategies.orders)
def test_by_magnitude(device, data, shape, order):
    x = data.draw(strategies.arrays(shape, [d for d in device.dtypes if d.kind != "M"]))
    k, axis, index_dtype = drawn_problem(data, shape)
    order, limits = order | {"by_magnitude": True}, {}
    expected = oracle.topk(x, k, axis, **order)
    if data.draw(st.booleans()):
        limits["where"] = data.draw(strategies.masks(shape))
        expected = oracle.topk_among(x, oracle.within(shape, axis, **limits), k, axis, **order)
    array = maybe_chunked(data, device.put(x))
    values, indices = dtopk.topk(array, k, axis, index_dtype=index_dtype, **order, **limits)
    assert indices.dtype == oracle.to_host(indices).dtype == index_dtype
    oracle.assert_same((values, indices.astype(np.int64)), expected)


@pytest.mark.parametrize("largest", [True, False])
def test_masked_and_sparse_arrays_by_magnitude(largest):
    x, order = np.int8([[0, -128, 5, -5, 127, 0, 9]]), {"largest": largest, "by_magnitude": True}
    masked = np.ma.masked_array(x, [[1, 0, 0, 0, 1, 0, 0]])
    for array in masked, da.from_array(masked, 3):
        oracle.assert_same(dtopk.topk(array, 7, **order), oracle.topk(masked, 7, **order))
    found = dtopk.topk(scipy.sparse.csr_array(x), 7, **order)
    oracle.assert_same(found, oracle.topk_among(x, x != 0, 7, **order))


@fewer_cases(percent=50)
@given(st.data(), strategies.small_shapes, st.sampled_from(strategies.FLOATS), strategies.seeds)
def test_logprobs(device, data, shape, dtype, seed):
    cases = list(strategies.logits((max(np.prod(shape), 1),), dtype, seed))
    x, temperature = cases[data.draw(st.integers(0, len(cases) - 1))]
    x = x[: np.prod(shape)].reshape(shape)
    k, axis, index_dtype = drawn_problem(data, shape)
    array = maybe_chunked(data, device.put(x))
    found = dtopk.topk_logprobs(array, k, axis, temperature=temperature, index_dtype=index_dtype)
    assert found.values.dtype == np.promote_types(dtype, np.float32)
    assert found.indices.dtype == index_dtype
    oracle.assert_logprobs(found, oracle.topk_logprobs(x, k, axis, temperature), dtype)


@pytest.mark.parametrize("chunks", [None, (2, 20_000)])
@pytest.mark.parametrize("dtype", strategies.FLOATS[1:3], ids=str)
def test_logprobs_of_a_vocabulary(device, dtype, chunks):
    x = (3 * strategies.make("normal", (3, 50_257), np.float32)).astype(dtype)
    x[0, :20_000], x[1, 30_000] = -np.inf, np.nan
    array = da.from_array(device.put(x), chunks, asarray=False) if chunks else device.put(x)
    found = dtopk.topk_logprobs(array, 64, temperature=0.7)
    oracle.assert_logprobs(found, oracle.topk_logprobs(x, 64, -1, 0.7), dtype)


def test_logprobs_of_chunks_of_unknown_length():
    x = strategies.make("normal", (100,), np.float32)
    lazy, kept = da.from_array(x, 10), (np.arange(100) >= 15) & (x < 1)
    found = dtopk.topk_logprobs(lazy[da.from_array(kept, 10)], 12)
    oracle.assert_logprobs(found, oracle.topk_logprobs(x[kept], 12), x.dtype)


def test_masked_logits_have_no_probability():
    x = np.ma.masked_array([1e4, np.nan, np.log(3), 0], [1, 1, 0, 0])
    for array in x, da.from_array(x, 2):
        values, indices = map(oracle.to_host, dtopk.topk_logprobs(array, 3))
        assert indices.tolist() == [2, 3, 0]
        assert values.tolist() == [pytest.approx(np.log(0.75)), pytest.approx(np.log(0.25)), None]


def test_int32_is_refused_where_an_index_might_not_fit():
    fits, too_long = (da.zeros(n, dtype="f4", chunks=2**30) for n in (2**31, 2**31 + 1))
    for call in dtopk.topk, dtopk.topk_logprobs:
        assert call(fits, 1, index_dtype=np.int32).indices.dtype == np.int32
        with pytest.raises(
            ValueError, match="int32 cannot hold the indices of a row of length n=2147483649"
        ):
            call(too_long, 1, index_dtype="int32")


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([1, 2], {}, TypeError, "logits must be float16"),
        (scipy.sparse.eye_array(2), {}, TypeError, "must be dense"),
        ([1.0], {"temperature": 0}, ValueError, "temperature must be positive"),
        ([1.0], {"temperature": -1.0}, ValueError, "temperature must be positive"),
        ([1.0], {"temperature": np.nan}, ValueError, "temperature must be positive"),
        ([1.0], {"temperature": "1"}, TypeError, "temperature must be a number"),
        ([1.0], {"index_dtype": "uint8"}, ValueError, "index_dtype must be int32 or int64"),
        (np.empty(0), {}, ValueError, "k=1 is larger"),
    ],
)
def test_bad_logits_and_options_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        dtopk.topk_logprobs(x, 1, **options)
