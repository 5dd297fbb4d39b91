"""Checks the arguments of `take_along_axis`, and raises the types of error that NumPy does."""

import math
from typing import Any

import numpy as np

from dtopk.arrays import Array, is_cupy, is_on_gpu
from dtopk.core import checks
from dtopk.core.operands import check_dense


def check_take(x: Array, indices: Array, axis: checks.Axis, fill_value: Any) -> Array | None:
    """Checks shapes and dtypes, and returns what index -1 fetches, if anything is given."""
    check_dense("x", x)
    check_dense("indices", indices)
    _check_indices(x, indices, axis)
    return None if fill_value is ... else _fill_for(x, fill_value)


def _fill_for(x: Array, fill_value: Any) -> Array:
    """`fill_value` as a NumPy array of no dimensions, in the dtype of the result."""
    dtype = x.dtype
    if fill_value is np.ma.masked:
        if is_on_gpu(x):
            raise TypeError("fill_value is masked, but CuPy has no masked arrays")
        return np.ma.masked_array(np.zeros((), dtype), True)
    fill = np.empty((), dtype)
    if dtype.kind == "O":
        fill[()] = fill_value
        return fill
    given = fill_value.get() if is_cupy(fill_value) else fill_value
    if np.ndim(given):
        raise ValueError(f"fill_value must be one value, but has shape {np.shape(given)}")
    if dtype.kind in "SU" and isinstance(given, str if dtype.kind == "U" else bytes):
        return np.asarray(given, np.result_type(dtype, np.asarray(given)))  # never cut short
    try:
        with np.errstate(invalid="raise", over="raise"):
            # NaN and pandas' NaT both stand for a missing date.
            fill[()] = "NaT" if dtype.kind in "mM" and given != given else given
        fits = dtype.kind not in "biuSU" or bool(fill == given)
    except (ArithmeticError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"fill_value={fill_value!r} does not fit x, whose dtype is {dtype}")
    return fill


def _check_indices(x: Array, indices: Array, axis: checks.Axis) -> None:
    axes, result_axis = checks.axes(axis, x.ndim), checks.result_axis(axis, x.ndim)
    kept = [a for a in range(x.ndim) if a not in axes]
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, got indices of dtype {indices.dtype}")
    shapes = f"indices of shape {indices.shape}, for x of shape {x.shape} and axis={axis}"
    if indices.ndim != len(kept) + 1:
        raise ValueError(f"indices must have {len(kept) + 1} dimensions, got {shapes}")
    batch = indices.shape[:result_axis] + indices.shape[result_axis + 1 :]
    for sizes in zip((x.shape[a] for a in kept), batch, strict=True):
        if sizes[0] != sizes[1] and 1 not in sizes and not math.isnan(sum(sizes)):
            raise IndexError(f"the other axes must broadcast, got {shapes}")
