"""`topk` and `approx_topk` on JAX arrays, as programs of XLA's."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dtopk.arrays import Array, TopK
from dtopk.core import checks, operands
from dtopk.core.boxes import as_rows_shape
from dtopk.core.containers import as_array
from dtopk.core.missing import filled
from dtopk.core.query import Query, Within
from dtopk.core.requests import Request
from dtopk.frameworks.jax.dtypes import index_dtype_for, stand_in
from dtopk.frameworks.kinds import is_jax


def takes(x: Array, *limits: Any) -> bool:
    """An array on one CPU is quicker to borrow, since nothing is compiled for its shape."""
    if any(hasattr(a, "dask") for a in limits):
        return False
    if any(isinstance(a, jax.core.Tracer) for a in (x, *limits)):
        return True
    device, *others = x.devices()
    return bool(others) or device.platform == "gpu"


def select(x: Array, axis: checks.Axis, request: Request, within: Within | None) -> TopK:
    from dtopk.frameworks.jax import shards  # which needs a newer JAX than the bridge does

    axes, result_axis = checks.axes(axis, x.ndim), checks.result_axis(axis, x.ndim)
    *batch, n = as_rows_shape(x.shape, axes)
    index_dtype = index_dtype_for(n)
    query = request.query((*batch, n), x.dtype, within is not None)
    within = Within() if within is None else _checked(within, x, axes, index_dtype)
    result: TopK = _select(x, within, axes, result_axis, query, shards.sharding_of(x))
    return result


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _select(
    x: Array, within: Within, axes: tuple[int, ...], result_axis: int, query: Query, sharding: Any
) -> TopK:
    from dtopk.frameworks.jax import rows, shards

    if sharding is None:
        result = rows.select_along(x, axes, within, query)
    else:
        result = shards.select_along(x, axes, within, query, sharding)
    if query.index_dtype == np.int32:
        result = TopK(result.values, result.indices.astype(np.int32))
    return TopK(*[jnp.moveaxis(a, -1, result_axis) for a in result])


def _checked(within: Within, x: Array, axes: tuple[int, ...], index_dtype: Any) -> Within:
    """The limits in the dtypes that the kernels read."""
    named = within._asdict().items()
    within = Within(*[a if a is None or is_jax(a) else filled(n, as_array(a)) for n, a in named])
    operands.check_within(stand_in(x), axes, *map(stand_in, within))
    starts, lengths = (a if a is None else _saturated(a, index_dtype) for a in within[:2])
    return Within(starts, lengths, None if within.where is None else within.where.astype(bool))


def _saturated(bounds: Array, dtype: Any) -> Array:
    if bounds.size and not np.can_cast(bounds.dtype, dtype):
        theirs, ours = np.iinfo(bounds.dtype), np.iinfo(dtype)
        bounds = bounds.clip(max(theirs.min, ours.min), min(theirs.max, ours.max))
    return bounds.astype(dtype)
