"""Checks of the arrays that a call takes. They look at shapes, dtypes and devices only."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtopk.arrays import Array, chunk_of, is_on_gpu, is_sparse
from dtopk.core.containers import as_array
from dtopk.core.missing import filled
from dtopk.core.query import Within


def check_one_device(name: str, arrays: Sequence[Array]) -> None:
    if len(set(map(is_on_gpu, arrays))) > 1:
        raise TypeError(f"{name} mixes arrays on the CPU and on the GPU; move them to one device")


def check_dense(name: str, x: Array) -> None:
    if is_sparse(chunk_of(x)):
        raise TypeError(f"{name} must be a dense array, but is sparse; convert it with toarray()")


def integers(name: str, value: Any, x: Array) -> Array:
    """`value` as an array of integers that goes with `x`."""
    return _operand(name, value, x, "iu", np.int64, "integers")


def bools(name: str, value: Any, x: Array) -> Array:
    return _operand(name, value, x, "b", np.bool, "bools")


def check_within(x: Array, axes: tuple[int, ...], starts: Any, lengths: Any, where: Any) -> Within:
    def bounds(name: str, value: Any) -> Array:
        if value is not None:
            value = integers(name, value, x)
            batch = [size for axis, size in enumerate(x.shape) if axis not in axes]
            check_broadcasts(name, value, batch, "the shape of x without axis")
        return value

    if where is not None:
        where = bools("where", where, x)
        check_broadcasts("where", where, x.shape, "the shape of x")
    return Within(bounds("starts", starts), bounds("lengths", lengths), where)


def check_broadcasts(name: str, array: Array, shape: Sequence[float], whose: str) -> None:
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or not all(a == 1 or may_equal(a, b) for a, b in sizes):
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to {tuple(shape)}, {whose}"
        )


def may_equal(left: float, right: float) -> bool:
    """Compares two sizes, each of which is NaN where it is not known."""
    return left == right or math.isnan(left + right)


def _operand(name: str, value: Any, x: Array, kinds: str, dtype: Any, wanted: str) -> Array:
    array = as_array(value)
    check_dense(name, array)
    array = filled(name, array)
    if array.dtype.kind not in kinds:
        if array.size != 0:  # NumPy makes floats of an empty list
            raise TypeError(f"{name} must be {wanted}, but has dtype {array.dtype}")
        array = array.astype(dtype)
    if is_on_gpu(array) and not is_on_gpu(x):
        raise TypeError(f"{name} is on the GPU and x on the CPU; move them to one device")
    return array
