"""`kth`, `topk_mask` and `quantile` as operations of XLA's, on that one's buffers and stream.

Each takes a list of arrays, which make one row if there are several, and a `where` for each.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from dtopk.arrays import Array
from dtopk.core import checks
from dtopk.core.containers import as_array
from dtopk.core.operands import bools
from dtopk.core.quantiles import Shares
from dtopk.core.ranks import Threshold
from dtopk.frameworks import buffers, is_jax
from dtopk.frameworks.borrowing import load_cupy
from dtopk.frameworks.jax import rows
from dtopk.frameworks.jax.dtypes import index_dtype_for, stand_in
from dtopk.frameworks.jax.primitive import with_typestr
from dtopk.reductions.statistics import Cut, Kth, Operand, Quantile, Statistic

Arrays = list[Array]


def kth(xs: Arrays, wheres: list[Any], axis: checks.Axis, request: Threshold) -> Arrays:
    wheres = _as_arrays(wheres)
    found: Arrays = _kth(Kth.of(_stand_ins(xs, wheres), axis, request), xs, wheres)
    return found


def topk_mask(xs: Arrays, wheres: list[Any], axis: checks.Axis, request: Threshold) -> Arrays:
    wheres = _as_arrays(wheres)
    masks: Arrays = _masks(Cut.of(_stand_ins(xs, wheres), axis, request), xs, wheres)
    return masks


def quantile(xs: Arrays, wheres: list[Any], axis: checks.Axis, request: Shares) -> Array:
    """The quantiles are along the first axis."""
    wheres = _as_arrays(wheres)
    reduction = Quantile.of(_stand_ins(xs, wheres), axis, request)
    return jnp.moveaxis(_quantile(reduction, xs, wheres), -1, 0)


@partial(jax.jit, static_argnums=0)
@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _kth(reduction: Kth, xs: Arrays, wheres: Arrays) -> Arrays:
    shape = _batch_of(reduction, xs)
    return _run(reduction, xs, wheres, [(shape, xs[0].dtype), (shape, _index_dtype(reduction, xs))])


@_kth.__wrapped__.defjvp
def _kth_with_tangents(reduction: Kth, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    values, indices = _kth(reduction, *primals)
    tangent = _fetched(reduction, tangents[0], indices[..., None])[..., 0]
    return [values, indices], [tangent, np.zeros(indices.shape, jax.dtypes.float0)]


@partial(jax.jit, static_argnums=0)
def _masks(reduction: Cut, xs: Arrays, wheres: Arrays) -> Arrays:
    return _run(reduction, jax.lax.stop_gradient(xs), wheres, [(x.shape, bool) for x in xs])


@partial(jax.jit, static_argnums=0)
@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _quantile(reduction: Quantile, xs: Arrays, wheres: Arrays) -> Array:
    shape = (*_batch_of(reduction, xs), *reduction.answer)
    return _run(reduction, xs, wheres, [(shape, reduction.quantiles.dtype)])[0]


@_quantile.__wrapped__.defjvp
def _quantile_with_tangents(
    reduction: Quantile, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    (xs, wheres), (count,) = jax.lax.stop_gradient(primals), reduction.answer
    batch, dtype = _batch_of(reduction, xs), reduction.quantiles.dtype
    lengths = [(count, dtype), (2 * count, _index_dtype(reduction, xs)), (count, np.float64)]
    outputs = [((*batch, length), kind) for length, kind in lengths]
    values, positions, weights = _run(replace(reduction, traced=True), xs, wheres, outputs)

    def blended(arrays: Arrays) -> Array:
        pairs = _fetched(reduction, arrays, positions).astype(values.dtype)
        share = weights.astype(values.dtype)
        blend = pairs[..., 0::2] * (1 - share) + pairs[..., 1::2] * share
        return jnp.where(jnp.isnan(values), 0, blend)

    # The second term is zero, and gives the values their derivatives of a higher order.
    moving = blended(primals[0])
    zeros = jnp.where(jnp.isfinite(moving), jax.lax.stop_gradient(moving) - moving, 0)
    return values - zeros, blended(tangents[0])


def _run(reduction: Statistic, xs: Arrays, wheres: Arrays, outputs: Sequence[Any]) -> Arrays:
    """`outputs` has the shape and the dtype of each result."""
    dtypes = [jax.dtypes.canonicalize_dtype(dtype) for _, dtype in outputs]
    results = [
        jax.ShapeDtypeStruct(o[0], with_typestr(t)) for o, t in zip(outputs, dtypes, strict=True)
    ]
    dtype, ndim = xs[0].dtype, xs[0].ndim

    def run(context: Any, out: Any, xs: Any, wheres: Any, *, view: Callable[..., Array]) -> None:
        operands = [
            Operand(view(x, dtype), w and view(w, bool)) for x, w in zip(xs, wheres, strict=True)
        ]
        targets = list(map(view, out, dtypes))
        mapped = operands[0].x.ndim - ndim  # the axes that `vmap` has put in front
        own = replace(reduction, axes=tuple(axis + mapped for axis in reduction.axes))
        with nullcontext() if view is _as_numpy else buffers.on_stream(context.stream):
            if isinstance(own, Cut):
                return own.mark_joined(operands, targets)
            for target, result in zip(targets, own.run_joined(operands), strict=True):
                if target.dtype == result.dtype:  # as bits, which CuPy neither flushes nor refuses
                    target, result = (a.view(f"u{a.itemsize}") for a in (target, result))
                target[...] = result
        return None

    method = "broadcast_all" if len(xs) == 1 else "sequential"
    cpu, cuda = (
        buffer_callback(partial(run, view=view), results, vmap_method=method)
        for view in (_as_numpy, _as_cupy)
    )
    bits = [x.view(with_typestr(dtype)) for x in xs]
    wheres = [
        w if w is None else jnp.expand_dims(w, range(x.ndim - w.ndim))
        for x, w in zip(xs, wheres, strict=True)
    ]
    found = jax.lax.platform_dependent(bits, wheres, cpu=cpu, cuda=cuda)
    return [array.view(kind) for array, kind in zip(found, dtypes, strict=True)]


def _as_numpy(buffer: Any, dtype: Any) -> Array:
    return np.asarray(buffer).view(dtype)


def _as_cupy(buffer: Any, dtype: Any) -> Array:
    cupy, described = load_cupy(), buffer.__cuda_array_interface__
    shape, (address, _) = described["shape"], described["data"]
    if not (size := math.prod(shape) * np.dtype(dtype).itemsize):
        return cupy.ndarray(shape, dtype)
    memory = cupy.cuda.UnownedMemory(address, size, buffer, cupy.cuda.runtime.getDevice())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def _as_arrays(wheres: list[Any]) -> Arrays:
    host = np.empty(0)
    return [w if w is None or is_jax(w) else bools("where", as_array(w), host) for w in wheres]


def _stand_ins(xs: Arrays, wheres: Arrays) -> list[Operand]:
    return [Operand(stand_in(x), stand_in(w)) for x, w in zip(xs, wheres, strict=True)]


def _axes_of(reduction: Statistic, xs: Arrays, x: Array) -> tuple[int, ...]:
    return reduction.axes if len(xs) == 1 else tuple(range(x.ndim))


def _batch_of(reduction: Statistic, xs: Arrays) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(xs[0].shape) if axis not in reduction.axes)


def _index_dtype(reduction: Statistic, xs: Arrays) -> Any:
    lengths = (math.prod(x.shape[axis] for axis in _axes_of(reduction, xs, x)) for x in xs)
    return index_dtype_for(sum(lengths))


def _fetched(reduction: Statistic, xs: Arrays, positions: Array) -> Array:
    """The entries at `positions` of the row, and 0 for padding."""
    found, start = 0, 0
    for x in xs:
        row = rows.joined(x, _axes_of(reduction, xs, x))
        inside = (positions >= start) & (positions < start + row.shape[-1])
        found = found + rows.fetch(row, jnp.where(inside, positions - start, -1), 0)
        start += row.shape[-1]
    return found
