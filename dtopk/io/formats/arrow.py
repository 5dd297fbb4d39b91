"""From Arrow's columns, of numbers or of lists of one length, to NumPy's arrays."""

from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.arrow import to_numpy
from dtopk.io.storage.errors import needing

with needing("parquet", "Parquet"):
    import pyarrow as pa
    import pyarrow.compute as pc


def layout(kind: Any) -> tuple[list[int | None], Any]:
    """The length of each level of lists, where the type has one, and the type of their entries."""
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_dictionary(kind):
        return layout(kind.value_type)
    if hasattr(kind, "value_type"):
        widths, entry = layout(kind.value_type)
        return [getattr(kind, "list_size", None), *widths], entry
    return [], kind


def dtype_of(kind: Any) -> np.dtype[Any]:
    """Not by `to_numpy` of an empty array, which would load pandas."""
    if pa.types.is_date(kind):
        return np.dtype("M8[ms]" if pa.types.is_date64(kind) else "M8[D]")
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    if pa.types.is_decimal(kind):
        return np.dtype(np.int64)  # in units of the last digit
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype() if is_number else object)


def numbers(column: Any, widths: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A masked array of a column's numbers. All entries of a null list are masked."""
    present = _storage(column).drop_null() if column.null_count else _storage(column)
    if not widths:
        entries = _unscaled(present) if pa.types.is_decimal(present.type) else present
        values = np.ma.asarray(to_numpy(entries).astype(dtype, copy=False))
    else:
        lengths = to_numpy(pc.list_value_length(present))
        if (odd := lengths[lengths != widths[0]]).size:
            raise ValueError(
                f"its lists differ in length: some have {widths[0]}, and some {odd[0]}"
            )
        values = numbers(present.flatten(), widths[1:], dtype).reshape(len(present), *widths)
        if getattr(column.type, "permutation", None):
            values = values[:, _logical_order(column.type)]
    if not column.null_count:
        return values
    spread = np.ma.masked_array(np.zeros((len(column), *widths), dtype), True)
    spread[column.is_valid().to_numpy(zero_copy_only=False)] = values
    return spread


def first_lengths(column: Any, depth: int) -> list[int | None]:
    """The length of the first list at each level, or None where there is none."""
    if not depth:
        return []
    lengths = pc.list_value_length(column := _storage(column)).drop_null()
    first = lengths[0].as_py() if len(lengths) else None
    return [first, *first_lengths(column.flatten(), depth - 1)]


def _storage(column: Any) -> Any:
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def _unscaled(decimals: Any) -> Any:
    try:
        digits = decimals.cast(pa.decimal128(38, decimals.type.scale)).view(pa.decimal128(38))
        return digits.cast(pa.int64())
    except pa.ArrowInvalid:
        raise ValueError(
            f"some of its {decimals.type} have more digits than 64 bits hold; "
            "cast the column to float64, or to fewer digits after the point"
        ) from None


def _logical_order(tensor: Any) -> Array:
    """Where each entry of a permuted tensor is stored, in the order that pyarrow shows them."""
    size = tensor.storage_type.list_size
    places = pa.FixedSizeListArray.from_arrays(np.arange(size), size)
    kind = pa.fixed_shape_tensor(pa.int64(), tensor.shape, permutation=tensor.permutation)
    return pa.ExtensionArray.from_storage(kind, places).to_numpy_ndarray().ravel()
