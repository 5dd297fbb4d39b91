"""The order statistics of PyTorch tensors and JAX arrays."""

import numpy as np
import pytest

import dtopk
from tests.frameworks.arrays import Jax, Torch
from tests.ranks import reference
from tests.strategies import make

X, WHERE = make("half-nan", (6, 301), "f4"), np.arange(301) % 3 > 0
Q = [0.3, 0.5]


def statistics(x, where):
    return (
        *dtopk.kth(x, 40, where=where, by_magnitude=True),
        dtopk.topk_mask(x, 2, 0),
        dtopk.quantile(x, Q, where=where),
        *dtopk.topk_mask({"a": x[0], "b": x[1:]}, 500, None).values(),
    )


def check(results, x=X):
    reference.assert_kth(results[:2], x, 40, where=WHERE, by_magnitude=True)
    reference.assert_mask(results[2], x, 2, 0)
    reference.assert_quantile(results[3], x, Q, where=WHERE)
    reference.assert_mask(np.vstack(results[4:]), x, 500, None)


def loss(x):
    parts = {"a": x[0], "b": x[1:]}
    ends = dtopk.kth(x, 2).values.sum() + dtopk.kth(parts, 1, None).values
    return ends + 10 * dtopk.quantile(x, 0.25).sum() + 100 * dtopk.quantile(parts, 0.5, None)


SMALL = np.array([[4, np.nan, 1, 2], [8, 7, 3, 5]], "f4")
GRADIENT = [[100, 0, 5, 1 + 5], [1, 1, 2.5, 7.5]]


@pytest.mark.parametrize("dtype", ["f4", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [Torch, Jax])
def test_results_are_of_the_same_kind(device, kind, dtype):
    framework, x = kind(device), X.astype(dtype)
    check(list(map(framework.get, statistics(framework.put(x), framework.put(WHERE)))), x)


def test_compiled_tensors(device):
    framework = Torch(device)
    compiled = framework.torch.compile(statistics, fullgraph=True, backend="aot_eager")
    check(list(map(framework.get, compiled(framework.put(X), framework.put(WHERE)))))


def test_gradients_of_tensors(device):
    framework = Torch(device)
    torch, x = framework.torch, framework.put(SMALL).requires_grad_()
    for function in loss, torch.compile(loss, fullgraph=True, backend="aot_eager"):
        np.testing.assert_array_equal(framework.get(*torch.autograd.grad(function(x), x)), GRADIENT)
    np.testing.assert_array_equal(framework.get(torch.func.grad(loss)(x.detach())), GRADIENT)
    mapped = torch.vmap(lambda row: dtopk.quantile(row, Q), 1, 1)(framework.put(X))
    reference.assert_quantile(framework.get(mapped.contiguous()), X, Q, 0)


@pytest.mark.gpu
def test_a_cuda_graph_captures_them():
    torch = pytest.importorskip("torch")
    x, where = torch.zeros(X.shape, device="cuda"), torch.tensor(WHERE, device="cuda")
    long = torch.zeros(1 << 23, device="cuda")

    def run():
        return dtopk.quantile(long, 0.5), dtopk.quantile(long, Q), *statistics(x, where)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    row = make("normal", long.shape, "f4")
    x.copy_(torch.tensor(X))
    long.copy_(torch.tensor(row))
    graph.replay()
    median, others, *rest = (result.cpu().numpy() for result in results)
    assert [median, *others] == np.quantile(row.astype("f8"), [0.5, *Q]).astype("f4").tolist()
    check(rest)


def test_jit_grad_and_vmap(device):
    framework = Jax(device)
    jax, x = framework.jax, framework.put(X)
    check(list(map(framework.get, jax.jit(statistics)(x, framework.put(WHERE)))))
    for gradient in jax.grad(loss), jax.jit(jax.grad(loss)):
        np.testing.assert_array_equal(gradient(framework.put(SMALL)), GRADIENT)
    mapped = jax.vmap(lambda row: dtopk.quantile(row, Q, where=WHERE), 0, 1)(x)
    reference.assert_quantile(framework.get(mapped), X, Q, where=WHERE)
    integers = jax.jit(lambda x: dtopk.quantile(x, 0.5))(framework.put(np.arange(4, dtype="i4")))
    assert integers == 1.5
    with pytest.raises(TypeError, match="static argument"):
        jax.jit(dtopk.quantile)(x, 0.5)


def test_a_sharded_jax_array():
    jax = pytest.importorskip("jax")
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    check([np.asarray(result) for result in statistics(x, WHERE)])


@pytest.mark.parametrize("kind", [Torch, Jax])
def test_an_empty_row_of_integers_holds_their_maximum(device, kind):
    framework = kind(device)
    x, where = map(framework.put, [np.int16([[1, 2], [3, 4]]), np.array([[False], [True]])])
    found = dtopk.quantile(x, 0.5, method="lower", where=where)
    assert framework.get(found).tolist() == [32767, 3]
