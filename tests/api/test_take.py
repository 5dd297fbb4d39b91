import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from tests import oracle


def chunkings(shape):
    def sizes(n):
        cuts = st.lists(st.integers(1, n - 1), max_size=2, unique=True) if n > 1 else st.just([])
        return cuts.map(lambda cuts: tuple(np.diff([0, *sorted(cuts), n]).tolist()))

    return st.tuples(*map(sizes, shape))


def maybe_lazy(data, x):
    if data.draw(st.booleans()):
        return x
    return da.from_array(x, chunks=data.draw(chunkings(x.shape)), asarray=False)


@given(data=st.data())
def test_equals_numpy_for_any_axes_broadcasting_and_chunking(device, data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    one_axis = st.integers(-len(shape), len(shape) - 1)
    several = st.lists(st.integers(0, len(shape) - 1), unique=True).map(tuple)
    axis = data.draw(one_axis | several | st.none())
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    if device.name == "cpu" and data.draw(st.booleans()):
        x = np.ma.masked_greater(x, 0.3)
    rows, result_axis = oracle.as_rows(x, axis)
    *batch, n = rows.shape
    batch = [data.draw(st.sampled_from([1, 3 if size == 1 else size])) for size in batch]
    indices = rng.integers(-n, n, (*batch, data.draw(st.integers(0, 6))))
    expected = np.moveaxis(np.take_along_axis(rows, indices, -1), -1, result_axis)

    indices = np.moveaxis(indices, -1, result_axis)
    indices = device.put(indices) if data.draw(st.booleans()) else indices
    result = dtopk.take_along_axis(maybe_lazy(data, device.put(x)), maybe_lazy(data, indices), axis)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    result = oracle.to_host(result)
    np.testing.assert_array_equal(np.ma.getmaskarray(result), np.ma.getmaskarray(expected))
    np.testing.assert_array_equal(np.ma.getdata(result), np.ma.getdata(expected), strict=True)


def test_other_data_at_the_winners(device):
    x = da.from_array(device.put(np.array([[1, 9, 5], [7, 2, 8]])), chunks=(1, 2))
    y = da.from_array(device.put(np.array([[10, 11, 12], [13, 14, 15]])), chunks=(1, 2))
    result = dtopk.take_along_axis(y, dtopk.topk(x, 2).indices)
    assert isinstance(result, da.Array)
    assert type(result._meta) is type(y._meta)
    assert oracle.to_host(result).tolist() == [[11, 12], [15, 13]]


@pytest.mark.parametrize("chunks", [None, 2, 5])
@pytest.mark.parametrize("dtype", ["U3", "S2", object, "c16", ">i4", "M8[D]", "i2,f4", "T"])
def test_any_dtype(dtype, chunks):
    x = np.arange(5).astype(dtype)
    result = dtopk.take_along_axis(da.from_array(x, chunks) if chunks else x, [4, 0, -2])
    np.testing.assert_array_equal(oracle.to_host(result), x[[4, 0, 3]], strict=not chunks)
    assert result.dtype == x.dtype


@pytest.mark.parametrize("chunks", [None, 2, 5])
def test_bfloat16(device, chunks):
    x = np.arange(5).astype(ml_dtypes.bfloat16)
    source = da.from_array(device.put(x), chunks) if chunks else device.put(x)
    result = oracle.to_host(dtopk.take_along_axis(source, [4, 0]))
    assert (result.dtype, result.tolist()) == (x.dtype, [4, 0])


def test_host_data_at_winners_on_the_device(device):
    dates = np.arange(4).astype("M8[D]")
    x = device.put(np.array([3, 9, 1, 5]))
    for source in x, da.from_array(x, 2):
        found = dtopk.take_along_axis(dates, dtopk.topk(source, 2).indices)
        np.testing.assert_array_equal(oracle.to_host(found), dates[[1, 3]])


def test_unknown_chunk_sizes(device):
    x = da.from_array(device.put(np.array([5, 1, 1, 0, 3, 9, 2, 4])), chunks=2)
    assert oracle.to_host(dtopk.take_along_axis(x[x > 2], [2, 0, -1])).tolist() == [9, 5, 4]


def test_unknown_number_of_rows():
    x = da.from_array(np.arange(24).reshape(6, 4), chunks=2)
    rows = x[x[:, 0] % 3 > 0]
    values, indices = dtopk.topk(rows, 2)
    np.testing.assert_array_equal(dtopk.take_along_axis(rows, indices).compute(), values.compute())
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dtopk.take_along_axis(rows, np.zeros((4, 1), int))


@pytest.mark.parametrize("chunks", [None, 2, 5])
@pytest.mark.parametrize("index", [np.int8(5), np.int8(-6), np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_named(device, index, chunks):
    x = device.put(np.arange(5))
    x = da.from_array(x, chunks) if chunks else x
    with pytest.raises(IndexError, match=f"index {index} is out of bounds .* n=5"):
        oracle.to_host(dtopk.take_along_axis(x, device.put(np.array([index]))))


@pytest.mark.parametrize(
    ("indices", "axis", "error", "message"),
    [
        ([[0.0]], -1, IndexError, "float64"),
        ([0], -1, ValueError, "must have 2 dimensions"),
        ([[0]], None, ValueError, "must have 1 dimension"),
        ([[0]] * 3, -1, IndexError, r"broadcast.*\(3, 1\)"),
        ([[0]], 2, np.exceptions.AxisError, "axis 2"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(indices, axis, error, message):
    with pytest.raises(error, match=message):
        dtopk.take_along_axis(da.zeros((2, 4)), indices, axis)


def test_one_task_a_chunk_and_only_the_wanted_entries_leave_it():
    x = da.from_array(np.arange(4000).reshape(4, 1000), chunks=(2, 100))
    indices = da.from_array(np.array([[999, 0, 512]] * 4), chunks=(2, 3))
    graph = dtopk.take_along_axis(x, indices).dask
    added = sorted(set(graph) - set(x.dask) - set(indices.dask))
    assert len(added) == x.npartitions + 2
    results = da.core.Array.__dask_scheduler__(dict(graph), added)
    assert max((r[0] if isinstance(r, tuple) else r).size for r in results) == 6


@pytest.mark.parametrize(
    ("indices", "axis", "expected", "gradient"),
    [
        ([[-1, 0]], 1, [[2, 0], [5, 3]], [[1, 0, 1], [1, 0, 1]]),
        ([[1, 0, 1]], 0, [[3, 1, 5]], [[0, 1, 0], [1, 0, 1]]),
        ([4, 4], None, [4, 4], [[0, 0, 0], [0, 2, 0]]),
    ],
)
def test_a_tensor_comes_back_with_its_gradient(device, indices, axis, expected, gradient):
    torch = pytest.importorskip("torch")
    place = "cuda" if device.name == "gpu" else "cpu"
    x = torch.arange(6, dtype=torch.bfloat16, device=place).reshape(2, 3)
    result = dtopk.take_along_axis(x, torch.tensor(indices, device=place), axis)
    assert (result.dtype, result.device, result.tolist()) == (x.dtype, x.device, expected)
    result = dtopk.take_along_axis(x.requires_grad_(), indices, axis)
    result.sum().backward()
    assert (result.tolist(), x.grad.tolist()) == (expected, gradient)


def test_the_result_is_of_the_kind_of_x():
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.array([3.0, 9.0, 5.0]), jax.devices("cpu")[0])
    indices = dtopk.topk(x, 2).indices
    result = dtopk.take_along_axis(x, indices)
    assert isinstance(result, jax.Array)
    assert result.tolist() == [9, 5]
    assert dtopk.take_along_axis(np.array(["a", "b", "c"]), indices).tolist() == ["b", "c"]


@pytest.mark.gpu
@pytest.mark.parametrize("chunks", [2, 5])
def test_a_client_that_declares_numpy_chunks_gets_them(chunks):
    import cupy

    x = da.arange(5, chunks=chunks).map_blocks(cupy.asarray, meta=np.empty(0, int))
    result = dtopk.take_along_axis(x, [4, 1]).compute()
    assert (type(result), result.tolist()) == (np.ndarray, [4, 1])


def test_an_axis_of_length_one_may_have_empty_chunks():
    x, indices = np.array([[3.0], [1], [2], [5]]), np.array([[1], [2]])
    lazy = da.from_array(indices, ((2,), (0, 1)))
    assert dtopk.take_along_axis(da.from_array(x), lazy, 0).compute().tolist() == [[1], [2]]
    lazy = da.from_array(x.T, ((0, 1), (2, 2)))
    assert dtopk.take_along_axis(lazy, indices).compute().tolist() == [[1], [2]]
