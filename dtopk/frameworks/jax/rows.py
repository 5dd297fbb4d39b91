"""Selection along the last axis of what one device holds, with rules for `vmap` and derivatives."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dtopk.arrays import Array, Pair, TopK
from dtopk.core.query import Query, Within
from dtopk.frameworks.jax import primitive
from dtopk.frameworks.jax.dtypes import index_dtype_for


def select(x: Array, within: Within, query: Query, start: int = 0) -> TopK:
    """The limits have their full shapes. `start` is where the rows begin in the whole row."""

    @jax.custom_batching.custom_vmap
    def call(x: Array, within: Within) -> TopK:
        if x.size and query.length:
            return primitive.select(x, within, query, index_dtype_for(), start)
        shape = (*x.shape[:-1], query.length)
        padding = query.order.values(np.array(query.order.padding, query.order.unsigned))
        values = jnp.full_like(x, padding, query.value_dtype, shape)
        return TopK(values, jnp.full(shape, -1, index_dtype_for()))

    @call.def_vmap
    def mapped(size: int, is_mapped: list[Any], *operands: Any) -> tuple[TopK, TopK]:
        def in_front(a: Array, is_mapped: bool) -> Array:
            return a if is_mapped else jnp.broadcast_to(a, (size, *a.shape))

        return call(*jax.tree.map(in_front, list(operands), is_mapped)), TopK(True, True)

    values, indices = call(jax.lax.stop_gradient(x), within)
    if query.temperature:
        values = _normalised_in(query.temperature, x, values, indices)
    elif jnp.issubdtype(x.dtype, jnp.floating):
        values = _found_in(x, values, indices)
    return TopK(values, indices)


@jax.custom_jvp
def _found_in(x: Array, values: Array, indices: Array) -> Array:
    """`values`, with the derivatives of the entries of `x` at `indices`."""
    return values


@_found_in.defjvp
def _with_tangents(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _found_in(*primals), fetch(tangents[0], primals[2], 0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalised_in(temperature: float, x: Array, values: Array, indices: Array) -> Array:
    """`values`, with the derivatives of the log-probabilities at `indices` of the logits `x`."""
    return values


@_normalised_in.defjvp
def _with_softmax_tangents(temperature: float, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, values, indices = primals
    weights = jnp.exp(below_peak(x, (x.ndim - 1,), temperature, values.dtype)[0])
    change = tangents[0].astype(values.dtype) / temperature
    mean = (weights / weights.sum(-1, keepdims=True) * change).sum(-1, keepdims=True)
    return _normalised_in(temperature, *primals), fetch(change, indices, 0) - mean


def below_peak(x: Array, axes: tuple[int, ...], temperature: float, dtype: Any) -> Pair:
    """The logits `x` less each row's greatest and over the temperature, and those greatest."""
    peaks = jax.lax.stop_gradient(x).max(axes, keepdims=True, initial=-np.inf).astype(dtype)
    return (x.astype(dtype) - peaks) / temperature, peaks


def fetch(rows: Array, places: Array, fill: int) -> Array:
    """The entries at `places` of the last axis, and `fill` for padding."""
    if not rows.shape[-1]:
        return jnp.full(places.shape, fill, rows.dtype)
    return jnp.where(places < 0, fill, jnp.take_along_axis(rows, places.clip(0), -1))


def joined(x: Array, axes: tuple[int, ...]) -> Array:
    """`x` with `axes` joined into a last axis."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return jax.lax.collapse(x.transpose(*kept, *axes), len(kept), x.ndim)


def select_along(
    x: Array, axes: tuple[int, ...], within: Within, query: Query, start: int = 0
) -> TopK:
    """`select` along `axes`, whose winners come last. The limits have only to broadcast."""
    rows, (starts, lengths, where) = joined(x, axes), within
    starts, lengths = (
        a if a is None else jnp.broadcast_to(a, rows.shape[:-1]) for a in (starts, lengths)
    )
    if where is not None:
        where = joined(jnp.broadcast_to(where, x.shape), axes)
    result: TopK = select(rows, Within(starts, lengths, where), query, start)
    return result
