"""Selection in an array that lies on a mesh: each device selects, and only candidates travel."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from dtopk.arrays import Array, TopK
from dtopk.core.query import Query, Within
from dtopk.frameworks.jax import rows
from dtopk.frameworks.jax.dtypes import index_dtype_for
from dtopk.local.positions import ravel, unravel


def sharding_of(x: Array) -> Any:
    """How `x` lies on its mesh, if on one. A tracer knows that only of explicit mesh axes."""
    if isinstance(x, jax.core.Tracer):
        sharding = jax.typeof(x).sharding
        return sharding if any(sharding.spec) else None
    return x.sharding if isinstance(x.sharding, NamedSharding) else None


def select_along(
    x: Array, axes: tuple[int, ...], within: Within, query: Query, sharding: Any
) -> TopK:
    """As `rows.select_along`. The batch stays sharded, and the winners' axis is replicated."""
    mesh, spec = sharding.mesh, [*sharding.spec, *[None] * (x.ndim - len(sharding.spec))]
    if query.temperature and any(spec[axis] for axis in axes):
        return _normalised(x, axes, query, sharding)
    if query.windows or within.starts is not None or within.lengths is not None:
        for axis in axes[1:]:  # these need a shard to be one stretch of the row
            spec[axis] = None
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    whole = x.shape, PartitionSpec(*spec)
    batch = [x.shape[axis] for axis in kept], PartitionSpec(*[spec[axis] for axis in kept])

    def placed(a: Array, shape: Any, spec: Any) -> Array:
        if a is None:
            return None
        a = jnp.broadcast_to(a, shape)
        return jax.sharding.reshard(a, NamedSharding(mesh, spec)) if mesh.explicit_axes else a

    in_a_shard = partial(
        _select_in_shard, axes=axes, cuts=[spec[axis] for axis in axes], query=query
    )
    starts, lengths, where = within
    result: TopK = jax.shard_map(
        in_a_shard,
        mesh=mesh,
        in_specs=(whole[1], Within(batch[1], batch[1], whole[1])),
        out_specs=batch[1],
        # The default leaves out the axes that `vmap` maps over, which only JAX knows.
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes) if mesh.manual_axes else set(),
        check_vma=False,  # it cannot tell that all devices have gathered the same
    )(
        placed(x, *whole),
        Within(placed(starts, *batch), placed(lengths, *batch), placed(where, *whole)),
    )
    return result


def _normalised(x: Array, axes: tuple[int, ...], query: Query, sharding: Any) -> TopK:
    """Log-probabilities of rows that are cut. XLA knows how to sum across devices."""
    logits, indices = select_along(x, axes, Within(), query._replace(temperature=0), sharding)
    powers, peaks = rows.below_peak(x, axes, query.temperature, query.value_dtype)
    normalisers = jnp.log(jnp.exp(powers).sum(axes))[..., None]
    winners = (logits.astype(powers.dtype) - peaks.squeeze(axes)[..., None]) / query.temperature
    return TopK(winners - normalisers, indices)


def _select_in_shard(
    x: Array, within: Within, axes: tuple[int, ...], cuts: list[Any], query: Query
) -> TopK:
    """`cuts` has the names of the mesh axes that each of `axes` is cut over, or None."""
    names = tuple(jax.tree.leaves(cuts))
    if not names or not x.size:
        return rows.select_along(x, axes, within, query)
    box = [x.shape[axis] for axis in axes]
    n, counts = math.prod(box), [jax.lax.axis_size(cut) if cut else 1 for cut in cuts]
    numbers = [jax.lax.axis_index(cut).astype(index_dtype_for()) if cut else 0 for cut in cuts]

    if query.windows:
        # Where a stretch starts decides its windows, and is a constant of the prepared call.
        every_window = query._replace(k=None)
        stretches = [
            partial(rows.select_along, axes=axes, within=within, query=every_window, start=i * n)
            for i in range(counts[0])
        ]
        values, places = jax.lax.switch(numbers[0], stretches, x)
    else:
        local = query._replace(k=min(query.length, n), sorted=False)
        values, places = rows.select_along(x, axes, _from(numbers[0] * n, n, within), local)
    corner = [number * size for number, size in zip(numbers, box, strict=True)]
    coordinates = [a + b for a, b in zip(corner, unravel(places, box), strict=True)]
    shape = [count * size for count, size in zip(counts, box, strict=True)]
    indices = jnp.where(places < 0, -1, ravel(coordinates, shape))

    values, indices = jax.lax.all_gather((values, indices), names, axis=-1)
    if query.windows:
        values, indices = _best(values, indices, Query(query.order, 1))
        if query.k is None:
            return TopK(values[..., 0], indices[..., 0])
    values, indices = (jax.lax.collapse(a, a.ndim - 2) for a in (values, indices))
    return _best(values, indices, query._replace(windows=None))


def _from(origin: Array, n: int, within: Within) -> Within:
    """The limits of the `n` entries from `origin` on. No content makes this overflow."""
    starts, lengths, where = within
    if starts is None and lengths is None:
        return within
    starts = jnp.zeros((), origin.dtype) if starts is None else starts.astype(origin.dtype)
    begins = starts.clip(origin, origin + n)
    if lengths is None:
        return Within(begins - origin, None, where)
    inside = (starts.clip(None, 0) + lengths.clip(0)).clip(0)
    passed = (begins - starts.clip(0)).clip(0)
    return Within(begins - origin, inside - passed, where)


def _best(values: Array, indices: Array, query: Query) -> TopK:
    """Of candidates along the last axis, in any order."""
    by_index = jnp.argsort(indices)  # so that ties go to the lower one
    values, indices = (jnp.take_along_axis(a, by_index, -1) for a in (values, indices))
    values, places = rows.select(values, Within(where=indices >= 0), query._replace(padded=True))
    return TopK(values, rows.fetch(indices, places, -1))
