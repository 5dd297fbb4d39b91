"""Numbers the groups of a column in the order of their keys. A missing key gets the number -1.

pandas and pyarrow do the hashing. Each is imported only for a column of its own.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.core.arrow import to_arrow, to_numpy
from dtopk.core.containers import class_names
from dtopk.cpu.loading import load


class Encoded(NamedTuple):
    numbers: Array  # of each row
    keys: Any  # those that occur, ascending, in an array of the column's library


def is_arrow(x: Any) -> bool:
    return class_names(x.__class__)[0].startswith("pyarrow.")


def encode(column: Any, name: Hashable) -> Encoded:
    """`column` is a Series, an Arrow ChunkedArray or a NumPy array."""
    try:
        return _encode(column)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(f"cannot group by the column {name!r}: {error}") from error


def _encode(column: Any) -> Encoded:
    if is_arrow(column):
        return _encode_arrow(column)
    if isinstance(column, np.ndarray):
        return _encode_numpy(column)
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _encode_arrow(column.array.__arrow_array__())
    return Encoded(*load("pandas").factorize(column, sort=True))


def encode_together(columns: Sequence[Array]) -> tuple[Array, int]:
    """The numbers of the combinations of several columns' numbers, and a bound on them."""
    numbers, count = columns[0], int(columns[0].max(initial=-1)) + 1
    for other in columns[1:]:
        size = int(other.max(initial=-1)) + 1
        absent = (numbers < 0) | (other < 0)
        numbers, count = np.where(absent, -1, numbers * np.int64(size) + other), count * size
        if count > len(numbers):  # most combinations do not occur
            numbers, keys = _encode_numpy(np.ma.masked_array(numbers, absent))
            count = len(keys)
    return numbers, count


def _encode_numpy(column: Array) -> Encoded:
    data = np.asarray(column)
    present = ~np.ma.getmaskarray(column) & (data == data)
    numbers = np.full(len(data), -1)
    keys, numbers[present] = np.unique(data[present], return_inverse=True)
    return Encoded(numbers, keys)


def _encode_arrow(column: Any) -> Encoded:
    """Of an encoded column only the dictionaries are hashed, so a row costs only look-ups."""
    pa, pc = load("pyarrow"), load("pyarrow.compute")
    if hasattr(column.type, "storage_type"):  # as for UUIDs, and pandas' periods
        numbers, keys = _encode_arrow(column.cast(column.type.storage_type))
        return Encoded(numbers, column.type.wrap_array(keys))
    if not pa.types.is_dictionary(column.type):
        column = pa.chunked_array([_hashed(column)])
    chunks = column.chunks or [pa.nulls(0, column.type)]
    merged = _hashed(pa.chunked_array([chunk.dictionary for chunk in chunks]))
    keys, places = merged.dictionary, _indices(merged)

    places_of, start = [], 0
    is_used = np.zeros(len(keys) + 1, bool)
    for chunk in chunks:
        own = np.append(places[start : (start := start + len(chunk.dictionary))], np.int32(-1))
        places_of.append(own.take(_indices(chunk)))
        is_used[places_of[-1]] = True
    order = np.arange(len(keys)) if column.type.ordered else to_numpy(pc.sort_indices(keys))
    order = order[is_used[order]]
    numbers = np.full(len(keys) + 1, -1, np.int32)
    numbers[order] = np.arange(len(order))
    return Encoded(numbers.take(np.concatenate(places_of)), keys.take(to_arrow(order)))


def _hashed(column: Any) -> Any:
    """One dictionary array for all chunks."""
    encoded = _comparable(column).dictionary_encode()
    return encoded.combine_chunks() if len(encoded) else load("pyarrow").nulls(0, encoded.type)


def _comparable(column: Any) -> Any:
    """Arrow would tell 0 from -0, and would take NaN for a key."""
    pa, pc = load("pyarrow"), load("pyarrow.compute")
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    if not pa.types.is_floating(column.type):
        return column
    column = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
    return pc.if_else(pc.is_nan(column), None, pc.add(column, pa.scalar(0, column.type)))


def _indices(encoded: Any) -> Array:
    indices = encoded.indices
    return to_numpy(indices.cast("int32").fill_null(-1) if indices.null_count else indices)
