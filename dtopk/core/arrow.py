"""Between NumPy and Arrow, without the import of pandas that pyarrow's own ways make."""

import sys
from typing import Any

import numpy as np

from dtopk.arrays import Array


def to_arrow(array: Array, absent: Array = None) -> Any:
    """A 1-D array with nulls where `absent` is true. Objects must be text."""
    pa = sys.modules["pyarrow"]
    if array.dtype.kind not in "iuf" or not array.dtype.isnative:
        return pa.array(array, pa.string() if array.dtype == object else None, mask=absent)
    has_nulls = absent is not None and absent.any()
    valid = pa.py_buffer(np.packbits(~absent, bitorder="little")) if has_nulls else None
    buffers = [valid, pa.py_buffer(np.ascontiguousarray(array))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), buffers)


def to_numpy(array: Any) -> Array:
    """An Arrow array that has no nulls."""
    types = sys.modules["pyarrow"].types
    if types.is_integer(array.type) or types.is_floating(array.type):
        return np.from_dlpack(array)
    return array.to_numpy(zero_copy_only=False)


def take(column: Any, places: Array, absent: Array) -> Any:
    """The entries at `places`, or null where `absent`. Arrow would copy all chunks into one."""
    pa = sys.modules["pyarrow"]
    if getattr(column, "num_chunks", 1) <= 1:
        return column.take(to_arrow(places, absent))
    starts = np.cumsum([0, *map(len, column.chunks)])
    lines = np.flatnonzero(~absent)
    lines = lines[np.argsort(places[lines])]
    wanted = np.split(places[lines], places[lines].searchsorted(starts[1:-1]))
    parts = zip(column.chunks, wanted, starts, strict=False)
    taken = [chunk.take(to_arrow(own - start)) for chunk, own, start in parts if own.size]
    found = pa.chunked_array(taken or [column.chunk(0)[:0]])
    order = np.zeros(len(places), np.int64)
    order[lines] = np.arange(len(lines))
    return found.take(to_arrow(order, absent))
