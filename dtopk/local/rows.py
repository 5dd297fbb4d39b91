"""Brings arrays of any rank to the form that the back ends take."""

import math
from collections.abc import Sequence

import numpy as np

from dtopk.arrays import Array, is_cupy, namespace
from dtopk.core.boxes import spliced


def as_rows(x: Array, axes: tuple[int, ...], *alike: Array) -> tuple[Array, tuple[int, ...]]:
    """`x` as `(outer, inner, n)`, a view wherever the strides allow, and the shape of the batch.

    The batch is split so as to suit the strides of the arrays `alike` too.
    """
    shape = x.shape
    if axes == (len(shape) - 1,) and not alike:
        return x.reshape(1, math.prod(shape[:-1]), shape[-1]), shape[:-1]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    inner = min(last_run(shape, array.strides, kept)[0] for array in (x, *alike))
    outer = math.prod(shape[axis] for axis in kept) // max(inner, 1)
    rows = x.transpose((*kept, *axes)).reshape(outer, inner, math.prod(shape[a] for a in axes))
    return rows, tuple(shape[axis] for axis in kept)


def last_run(shape: Sequence[int], strides: Sequence[int], axes: Sequence[int]) -> tuple[int, int]:
    """The size and stride of the last of `axes`, as far back as they form one run in memory."""
    size, stride = 1, 0
    for axis in reversed(axes):
        if size == 1:
            stride = strides[axis]
        elif shape[axis] != 1 and strides[axis] != stride * size:
            break
        size *= shape[axis]
    return size, stride


def beside(x: Array, other: Array) -> Array:
    """`other` on the device of `x`."""
    if not is_cupy(x):
        return other.get() if is_cupy(other) else other
    if is_cupy(other) or other.size != 1:
        return namespace(x).asarray(other)
    # A CUDA graph can capture this, but not a copy from the host.
    return namespace(x).full(other.shape, other.item(), other.dtype)


def as_integers(x: Array, integers: Array, shape: tuple[int, ...]) -> Array:
    """`integers` broadcast to `shape`, as one contiguous run of int32 or int64 beside `x`."""
    xp, integers = namespace(x), beside(x, widened(integers))
    if integers.shape != shape:
        integers = xp.broadcast_to(integers, shape)
    return xp.ascontiguousarray(integers).reshape(-1)


def widened(integers: Array) -> Array:
    """`integers` as int32 or int64. Those that neither holds become the greatest that one does."""
    if integers.dtype in (np.int32, np.int64):
        return integers
    if integers.dtype.kind == "u" and integers.itemsize == 8:
        integers = integers.clip(None, np.uint64(np.iinfo(np.int64).max))
    return namespace(integers).asarray(integers, np.int64)


def with_answer_at(x: Array, count: int, axis: int) -> Array:
    """`x` with its last `count` axes, which hold each row's answer, moved to `axis`."""
    batch = x.ndim - count
    return x if axis == batch else x.transpose(spliced(range(batch), axis, range(batch, x.ndim)))
