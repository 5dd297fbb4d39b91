"""The calls inside JAX's transforms, and on arrays that lie on several devices."""

import numpy as np
import pytest

import dtopk
from dtopk import xla
from tests import oracle, strategies
from tests.frameworks.arrays import Jax

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec


@pytest.fixture
def put(device):
    return Jax(device).put


def assert_bits_equal(found, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def mesh_of(*sizes, kind="Auto"):
    kinds = (getattr(jax.sharding.AxisType, kind),) * len(sizes)
    return jax.make_mesh(sizes, tuple("ab"[: len(sizes)]), kinds, devices=jax.devices("cpu"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "uint8"])
def test_top_k_is_that_of_lax_under_jit_and_vmap(put, dtype):
    x = strategies.make("bits" if dtype != "bfloat16" else "normal", (3, 4, 500), dtype)
    x[0, 0, :100] = x[0, 0, 100:200]

    def under_each(top_k):
        mapped = jax.vmap(jax.vmap(lambda row: tuple(top_k(row, 7))), in_axes=1)
        return tuple(jax.jit(top_k, static_argnums=1)(put(x), 7)), mapped(put(x))

    assert_bits_equal(under_each(xla.top_k), under_each(jax.lax.top_k))


def test_derivatives_are_those_of_lax(put):
    x = put(strategies.make("normal", (3, 50), np.float32).round(1))

    def under_each(top_k):
        def loss(x):
            return (top_k(x, 4)[0] ** 2 * jnp.arange(4)).sum()

        gradients = jax.grad(loss)(x), jax.jit(jax.grad(loss))(x), jax.vmap(jax.grad(loss))(x)
        return gradients, jax.jvp(loss, [x], [x + 1]), jax.hessian(loss)(x[0])

    assert_bits_equal(under_each(xla.top_k), under_each(jax.lax.top_k))


def test_the_other_calls_under_jit_and_vmap(put):
    x, lengths = strategies.make("normal", (4, 3000), np.float32), np.int32([0, 2, 3000, 77])
    for call in (
        lambda x, _: dtopk.topk(x, 3, 0, largest=False),
        lambda x, lengths: dtopk.topk(x, 3, lengths=lengths, starts=1, where=x > 0),
        lambda x, _: dtopk.approx_topk(x, 20, recall_target=0.5, seed=3),
        lambda x, _: xla.approx_max_k(x, 20, aggregate_to_topk=False),
        lambda x, _: xla.approx_min_k(x, 20),
    ):
        values, indices = call(x, lengths)
        expected = values, indices.astype(np.int32)
        assert_bits_equal(jax.jit(call)(put(x), put(lengths)), expected)
        mapped = jax.vmap(call, (0, None))(put(x[None]), put(lengths))
        assert_bits_equal([a[0] for a in mapped], expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P(("a", "b")), P(None, ("a", "b")), P("a", "b"), P()], ids=str)
def test_a_sharded_array_gives_the_unsharded_answer(spec, kind):
    x = strategies.make("normal", (8, 2000), np.float32).round(1)
    sharded = jax.device_put(x, jax.NamedSharding(mesh_of(2, 2, kind=kind), spec))
    lengths = np.arange(8) * 280
    for call in (
        lambda x: dtopk.topk(x, 600),
        lambda x: dtopk.topk(x, 5, None),
        lambda x: dtopk.topk(x, 5, lengths=lengths),
        lambda x: dtopk.approx_topk(x, 20, recall_target=0.5),
        lambda x: dtopk.approx_topk(x, 20, aggregate_to_topk=False),
    ):
        values, indices = call(sharded)
        oracle.assert_same((np.asarray(values), np.asarray(indices, np.int64)), call(x))


def test_only_candidates_travel():
    x = jax.device_put(
        np.zeros((2, 4000), np.float32),
        jax.NamedSharding(mesh_of(4, kind="Explicit"), P(None, "a")),
    )
    program = jax.jit(lambda x: dtopk.topk(x, 3)).lower(x).compile().as_text()
    assert "all-gather" in program
    assert "[2,4000]" not in program


def test_vmap_over_a_sharded_batch():
    mesh = jax.make_mesh(
        (2,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    x = strategies.make("normal", (2, 100), np.float32)
    found = jax.vmap(lambda row: xla.top_k(row, 3))(
        jax.device_put(x, jax.NamedSharding(mesh, P("a")))
    )
    assert_bits_equal(found, jax.lax.top_k(x, 3))


@pytest.mark.parametrize("spec", [P("a", None, "b"), P("a", "b"), P(None, "a", "b")], ids=str)
def test_vmap_over_an_explicit_mesh_of_two_axes(spec):
    x = strategies.make("normal", (2, 4, 100), np.float32).round(1)
    sharded = jax.device_put(x, jax.NamedSharding(mesh_of(2, 2, kind="Explicit"), spec))
    mapped = jax.vmap(lambda rows: xla.top_k(rows, 3))
    for call in mapped, jax.jit(jax.vmap(mapped)):
        assert_bits_equal(call(sharded), jax.lax.top_k(x, 3))


def test_inside_shard_map():
    x = strategies.make("normal", (8, 100), np.float32)

    def in_shards(top_k):
        rows = jax.shard_map(
            lambda x: tuple(top_k(x, 3)), mesh=mesh_of(4), in_specs=P("a"), out_specs=P("a")
        )
        return jax.jit(rows)(x), jax.grad(lambda x: rows(x)[0].sum())(x)

    assert_bits_equal(in_shards(xla.top_k), in_shards(jax.lax.top_k))


def test_a_call_that_needs_data_says_which_do_not():
    with pytest.raises(TypeError, match="needs concrete arrays"):
        jax.jit(lambda x: dtopk.knn(x, x, 1))(np.ones((2, 3), np.float32))
