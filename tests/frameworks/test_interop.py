"""PyTorch tensors and JAX arrays, in and out."""

from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest

import dtopk
from dtopk import xla
from dtopk.arrays import is_cupy
from dtopk.frameworks.bridges import bridge_for
from tests import oracle, strategies
from tests.frameworks.arrays import Jax, Torch


@pytest.fixture(params=[Torch, Jax])
def framework(request, device):
    return request.param(device)


@pytest.fixture
def pytorch(device):
    return Torch(device)


def assert_same(framework, result, expected):
    values, indices = map(framework.get, result)
    assert indices.dtype == framework.index_dtype
    oracle.assert_same((values, indices.astype(np.int64)), expected)


def gradient(values, x):
    """Of a sum in which each value has its own weight, counting from 1 in C order."""
    weights = values.new_tensor(np.arange(1, values.numel() + 1).reshape(values.shape))
    x.grad = None
    values.backward(weights)
    return x.grad.tolist()


def test_every_dtype(framework):
    for dtype in framework.dtypes:
        x = strategies.make("bits", (40, 3), dtype)
        assert_same(framework, dtopk.topk(framework.put(x), 5, 0), oracle.topk(x, 5, 0))


@pytest.mark.parametrize(("shape", "k"), [((3, 5), 0), ((0, 5), 2)])
def test_empty_results(framework, shape, k):
    x = np.ones(shape, np.float32)
    assert_same(framework, dtopk.topk(framework.put(x), k), oracle.topk(x, k))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_input_is_not_copied(framework, dtype):
    x = framework.put(strategies.make("normal", (4, 100), dtype))
    with bridge_for(x) as bridge:
        view = bridge.borrow(x)
    assert (view.data.ptr if is_cupy(view) else view.ctypes.data) == framework.address(x)


def test_approx_topk_and_merge(framework):
    x = strategies.make("normal", (3, 4096), np.float32)
    halves = [
        dtopk.approx_topk(framework.put(half.copy()), 5, aggregate_to_topk=False)
        for half in np.split(x, 2, 1)
    ]
    assert_same(framework, halves[0], oracle.approx_topk(x[:, :2048], None, 128))
    assert_same(framework, dtopk.merge(halves, 1, offsets=[0, 2048]), oracle.topk(x, 1))


@pytest.mark.parametrize("comparator", ["gt", lambda a, b, *_: a > b])
def test_xla(framework, comparator):
    x = strategies.make("normal", (3, 100), np.float32)
    values, indices = oracle.topk(x, 4)
    operands = [framework.put(x), framework.put(np.indices(x.shape, np.int32)[1])]
    inits = [framework.put(np.zeros(1, np.float32))[0], -1]
    for result in xla.top_k(operands[0], 4), xla.approx_top_k(operands, inits, 4, 1, comparator):
        np.testing.assert_array_equal(framework.get(result[0]), values, strict=True)
        np.testing.assert_array_equal(framework.get(result[1]), indices.astype("i4"), strict=True)


def test_a_dask_array_among_the_inputs_keeps_the_result_lazy(device, framework):
    x = np.float32([3, 1, 2])
    operands = [framework.put(x), da.from_array(device.put(x * 2), 2)]
    results = xla.approx_top_k(operands, [0, 0], 2, 0, "gt")
    assert [oracle.to_host(result.compute()).tolist() for result in results] == [[3, 2], [6, 4]]


def test_tensor_views(pytorch):
    x = strategies.make("normal", (6, 50), "bfloat16")
    tensor = pytorch.put(x)
    assert_same(pytorch, dtopk.topk(tensor.T[1::2], 3), oracle.topk(x.T[1::2], 3))
    spread = np.broadcast_to(x[:1], (4, 50))
    assert_same(pytorch, dtopk.topk(tensor[:1].expand(4, 50), 3), oracle.topk(spread, 3))
    lazily_negated = pytorch.torch.tensor([2j, -1j], device=pytorch.device).conj().imag
    assert dtopk.topk(lazily_negated, 1).values.tolist() == [1]


def test_gradients_reach_the_winners(pytorch):
    x = pytorch.put(np.float32([[1, 9, 5], [7, 2, 8]])).requires_grad_()
    assert gradient(dtopk.topk(x, 2).values, x) == [[0, 1, 2], [4, 0, 3]]
    assert gradient(dtopk.topk(x, 1, 0, largest=False).values, x) == [[1, 0, 3], [0, 2, 0]]
    assert gradient(dtopk.topk(x, 3, None).values, x) == [[0, 1, 0], [3, 0, 2]]
    assert gradient(xla.approx_max_k(x, 1).values, x) == [[0, 1, 0], [0, 0, 2]]
    _, carried = xla.approx_top_k([-x.detach(), x], [0, 0], 1, 1, lambda a, b, *_: a > b)
    assert gradient(carried, x) == [[1, 0, 0], [0, 2, 0]]
    with pytorch.torch.no_grad():
        assert not dtopk.topk(x, 2).values.requires_grad


def test_gradients_pass_through_merge_and_skip_padding(pytorch):
    x = pytorch.put(np.float32([1, 9, 5, 7])).requires_grad_()
    left, right = (dtopk.merge([dtopk.topk(half, 2)], 3) for half in x.split(2))
    values, indices = dtopk.merge([right, left], 6, offsets=[2, 0])
    assert indices.tolist() == [1, 3, 2, 0, -1, -1]
    np.testing.assert_array_equal(pytorch.get(values), [9, 7, 5, 1, np.nan, np.nan])
    assert gradient(values, x) == [4, 1, 3, 2]


def test_tensors_that_cannot_be_ranked():
    torch = pytest.importorskip("torch")
    for tensor, cause in [
        (torch.ones(3, device="meta"), "tensor on meta"),
        (torch.ones(3).to_sparse(), "sparse_coo"),
        (torch.ones(3, dtype=torch.complex64), "complex64"),
        (torch.ones(3).to(torch.float8_e5m2), "float8_e5m2"),
    ]:
        with pytest.raises(TypeError, match=cause):
            dtopk.topk(tensor, 1)


def test_jax_indices_are_int32_unless_x64_is_on(device):
    jax = Jax(device)
    part = dtopk.topk(jax.put(np.float32([1, 2])), 1)
    assert dtopk.merge([part], 1, offsets=[2**31 - 2]).indices.tolist() == [2**31 - 1]
    with pytest.raises(ValueError, match=r"2147483648, which does not fit.*jax_enable_x64"):
        dtopk.merge([part], 1, offsets=[2**31 - 1])
    with jax.jax.enable_x64(True):
        assert dtopk.merge([part], 1, offsets=[2**31 - 1]).indices.tolist() == [2**31]
        x = jax.put(np.float64([1, 2]))
        assert [array.dtype for array in dtopk.topk(x, 1)] == [np.float64, np.int64]
        assert xla.top_k(x, 1).indices.dtype == np.int32


def test_two_frameworks_at_once_are_refused():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    with pytest.raises(TypeError, match="both PyTorch tensors and JAX arrays"):
        dtopk.merge([(torch.ones(2), jax.numpy.arange(2))], 1)


@pytest.mark.gpu
def test_work_is_queued_on_pytorchs_current_stream(launches_block):
    import cupy

    torch = Torch(SimpleNamespace(name="gpu")).torch
    side = torch.cuda.Stream()

    def slow_spike(at):
        x = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(500_000_000)
        x[at : at + 1].fill_(1)
        return x

    with torch.cuda.stream(side):
        # The first call loads kernels and reserves memory, which may wait for the device.
        assert dtopk.topk(slow_spike(4096), 1).indices.tolist() == [4096]
        _, indices = dtopk.topk(slow_spike(8192), 1)
        assert launches_block or not side.query()
        assert indices.tolist() == [8192]
    assert cupy.cuda.get_current_stream().ptr == 0


@pytest.mark.gpu
def test_jax_inputs_are_awaited_and_results_stay_intact():
    jax = Jax(SimpleNamespace(name="gpu")).jax

    @jax.jit
    def slow_spike(at):
        ones = jax.numpy.ones((2048, 2048))
        one = jax.lax.fori_loop(0, 50, lambda _, a: a @ a / 2048, ones + 0 * at)[0, 0]
        return jax.numpy.zeros(1 << 24).at[at].set(one)

    results = [dtopk.topk(slow_spike(at), 1).indices + 0 for at in range(1, 9)]
    assert [result.item() for result in results] == list(range(1, 9))


@pytest.mark.parametrize(("number", "dtype"), [(2**40, "u8"), (2**40, "i8"), (-(2**40), "i8")])
def test_numpy_integers_beside_jax_are_never_cut_short(number, dtype):
    jnp = pytest.importorskip("jax.numpy")
    operands = [jnp.array([3.0, 1.0]), np.array([number, 1], dtype)]
    with pytest.raises(ValueError, match=f"{number}, which does not fit"):
        xla.approx_top_k(operands, [0, 0], 1, 0, "gt")


def test_numpy_arrays_beside_a_tensor_may_have_any_layout():
    torch = pytest.importorskip("torch")
    swapped = np.array([1.0, 4.0], ">f8")
    assert dtopk.merge([(swapped, torch.arange(2))], 1).values.tolist() == [4]
    scores = torch.tensor([2.0, 3.0], dtype=torch.float64, requires_grad=True)
    parts = [(scores, np.arange(2)), (swapped[::-1], np.arange(2, 4)[::-1])]
    dtopk.merge(parts, 2).values.sum().backward()
    assert scores.grad.tolist() == [0, 1]


def test_zero_and_nan_queries_add_nothing_to_a_gradient():
    torch = pytest.importorskip("torch")
    queries = torch.tensor([[0.0, 0], [np.nan, 0], [1, 0]], requires_grad=True)
    base = torch.tensor([[0.0, 2]], requires_grad=True)
    dtopk.knn(queries, base, 1, metric="cosine").values.nansum().backward()
    assert (queries.grad.tolist(), base.grad.tolist()) == ([[0, 0], [0, 0], [0, 1]], [[0.5, 0]])
