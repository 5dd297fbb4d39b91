"""`topk_logprobs`, `by_magnitude` and `index_dtype` in PyTorch and JAX, compiled and derived."""

from functools import partial

import numpy as np
import pytest

import dtopk
from tests import oracle, strategies
from tests.frameworks.arrays import Jax, Torch

X = 3 * strategies.make("normal", (4, 60), np.float32)
X[0, 3:] = -np.inf  # so that some of its winners are impossible
WEIGHTS = np.float32([1, -2, 3, 0.5, 4])
logprobs = partial(dtopk.topk_logprobs, k=5, temperature=0.7)


def both(x):
    return (
        dtopk.topk_logprobs(x, 3, 0, temperature=0.7, index_dtype="int32"),
        dtopk.topk(x, 5, by_magnitude=True, index_dtype="int32"),
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", strategies.FLOATS[1:3], ids=str)
@pytest.mark.parametrize("framework", [Torch, Jax])
def test_results(device, framework, dtype, compiled):
    arrays, x, call = framework(device), X.astype(dtype), both
    if compiled and framework is Torch:
        call = arrays.torch.compile(both, backend="aot_eager", fullgraph=True)
    elif compiled:
        call = arrays.jax.jit(both)
    normalised, (values, indices) = ([*map(arrays.get, pair)] for pair in call(arrays.put(x)))
    assert normalised[1].dtype == indices.dtype == np.int32
    oracle.assert_logprobs(normalised, oracle.topk_logprobs(x, 3, 0, 0.7), dtype)
    oracle.assert_same((values, indices.astype(np.int64)), oracle.topk(x, 5, by_magnitude=True))


def expected_gradient():
    """Of the sum of the log-probabilities times `WEIGHTS`."""
    weights, chosen = np.exp(X.astype(np.float64) / 0.7), np.zeros(X.shape)
    np.put_along_axis(chosen, oracle.topk(X, 5)[1], WEIGHTS, -1)
    return (chosen - WEIGHTS.sum() * weights / weights.sum(-1, keepdims=True)) / 0.7


@pytest.mark.parametrize("way", ["plain", "compile", "vmap"])
def test_gradients_in_pytorch(device, way):
    arrays = Torch(device)
    torch, x = arrays.torch, arrays.put(X).requires_grad_()
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    transform = {"plain": lambda call: call, "compile": compiled, "vmap": torch.vmap}[way]
    found = transform(lambda x: logprobs(x))(x)
    oracle.assert_logprobs(map(arrays.get, found), oracle.topk_logprobs(X, 5, -1, 0.7), X.dtype)
    (gradient,) = torch.autograd.grad(found.values, x, arrays.put(WEIGHTS).expand(4, 5))
    np.testing.assert_allclose(arrays.get(gradient), expected_gradient(), atol=1e-5)


def test_second_derivatives_and_magnitudes_in_pytorch(device):
    arrays = Torch(device)
    x, autograd = arrays.put(X[1:3, :8].astype(np.float64)).requires_grad_(), arrays.torch.autograd
    assert autograd.gradgradcheck(lambda x: logprobs(x).values, x)
    assert autograd.gradcheck(lambda x: dtopk.topk(x, 3, by_magnitude=True, index_dtype="i4")[0], x)


def gradient_in_jax(jax, call, x):
    _, backward = jax.vjp(lambda x: call(x).values * WEIGHTS, x)
    return backward(jax.numpy.ones_like(call(x).values))[0]


def test_gradients_in_jax(device):
    arrays = Jax(device)
    jax = arrays.jax
    found = jax.jit(partial(gradient_in_jax, jax, jax.vmap(logprobs)))(arrays.put(X))
    np.testing.assert_allclose(arrays.get(found), expected_gradient(), atol=1e-5)


@pytest.mark.parametrize("spec", [("a", None), (None, "a")], ids=["rows", "columns"])
def test_a_sharded_array_in_jax(spec):
    jax = pytest.importorskip("jax")
    mesh = jax.make_mesh(
        (2,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec)))
    found = map(np.asarray, logprobs(x))
    oracle.assert_logprobs(found, oracle.topk_logprobs(X, 5, -1, 0.7), X.dtype)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(
            gradient_in_jax(jax, logprobs, x), expected_gradient(), atol=1e-5
        )
    values, indices = map(np.asarray, dtopk.topk(x, 5, by_magnitude=True))
    oracle.assert_same((values, indices.astype(np.int64)), oracle.topk(X, 5, by_magnitude=True))
