"""`take_along_axis`: checks the arguments, then fetches now or builds a graph."""

import math
from typing import Any

import numpy as np

from dtopk import checks
from dtopk.arrays import Array, is_dask, on_device_of
from dtopk.eager.take import take
from dtopk.frameworks import gradients
from dtopk.frameworks.bridges import bridge_for, is_foreign


def take_along_axis(x: Any, indices: Any, axis: checks.Axis = -1) -> Array:
    """NumPy's `take_along_axis`, for any kind of array: fetches other data at the winners.

    The result is lazy if either argument is, and no task needs more of a row than one chunk.

    Args:
        x: An array of any dtype. The result is of its kind, on its device.
        indices: Positions along `axis`; negative ones count from the end. The other axes
            broadcast against those of `x`.
        axis: One axis, or as in `topk` a tuple or None for several, which the last axis of
            `indices` then counts through in C order.
    """
    with bridge_for(x, indices) as bridge:
        array, positions = bridge.borrow(x), bridge.borrow(indices)
        values = _take(array, positions, axis)
        if bridge.tracks(x, indices):
            layout = checks.axes(axis, x.ndim), checks.result_axis(axis, x.ndim)
            return gradients.taken(x, bridge.wrap(positions.astype(np.int64)), *layout)
        return bridge.wrap(values) if is_foreign(x) else values


def _take(x: Array, indices: Array, axis: checks.Axis) -> Array:
    axes, result_axis = checks.axes(axis, x.ndim), checks.result_axis(axis, x.ndim)
    kept = [a for a in range(x.ndim) if a not in axes]
    _check_indices(x, indices, axis, kept, result_axis)
    if not axes:
        x, axes = x[..., None], (x.ndim,)
    if is_dask(x) or is_dask(indices):
        from dtopk.graph.take import lazy_take  # `dask.array` loads slower than most calls run

        return lazy_take(x, indices, axes, result_axis)
    with on_device_of(x):
        values = take(x.transpose((*kept, *axes)), np.moveaxis(indices, result_axis, -1))
    return np.moveaxis(values, -1, result_axis)


def _check_indices(
    x: Array, indices: Array, axis: checks.Axis, kept: list[int], result_axis: int
) -> None:
    """Raises the types of error that NumPy does."""
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, got indices of dtype {indices.dtype}")
    shapes = f"indices of shape {indices.shape}, for x of shape {x.shape} and axis={axis}"
    if indices.ndim != len(kept) + 1:
        raise ValueError(f"indices must have {len(kept) + 1} dimensions, got {shapes}")
    batch = indices.shape[:result_axis] + indices.shape[result_axis + 1 :]
    for sizes in zip((x.shape[a] for a in kept), batch, strict=True):
        if sizes[0] != sizes[1] and 1 not in sizes and not math.isnan(sum(sizes)):
            raise IndexError(f"the other axes must broadcast, got {shapes}")
