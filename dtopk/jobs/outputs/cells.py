"""Columns of any type, in the few types that CSV, NumPy, netCDF and Zarr have.

Numbers, dates and text stay what they are. Decimals and times of day become their exact text, bytes
become hexadecimal digits, and lists and structs become JSON.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.containers import in_memory, masked
from dtopk.cpu.loading import load
from dtopk.tables.keys import is_arrow


def as_numpy(column: Any) -> Array:
    """Text is in an array of objects. Missing entries are masked, NaN or NaT."""
    if not is_arrow(column):
        return column
    types, column = load("pyarrow").types, _decoded(column)
    if types.is_primitive(column.type) and not (
        types.is_time(column.type) or types.is_null(column.type)
    ):
        return in_memory(column)
    if types.is_string(column.type) or types.is_large_string(column.type):
        words = column.fill_null("").to_numpy(zero_copy_only=False)
    elif types.is_time(column.type):
        words = column.cast("string").fill_null("").to_numpy(zero_copy_only=False)
    else:
        words = np.array([_as_word(entry) for entry in column.to_pylist()], object)
    return masked(words, column.is_null())


def for_text(column: Any) -> Array:
    """For a CSV, in which only objects are quoted as text."""
    array = as_numpy(column)
    kind = _decoded(column[:0]).type if is_arrow(column) else None
    if kind is not None and load("pyarrow").types.is_decimal(kind):
        return array.astype(str)
    if array.dtype.kind not in "mM":
        return array
    if getattr(kind, "tz", None) is None:
        return masked(coarsest(array), np.isnat(array))
    with_time = coarsest(array, ("s", "ms", "us"))  # a bare day could not say that it is in UTC
    return masked(np.datetime_as_string(with_time, timezone="UTC"), np.isnat(array))


def coarsest(times: Array, units: Sequence[str] = ("D", "s", "ms", "us")) -> Array:
    """Dates or durations in the first of `units` that holds them all, to print fewer zeros."""
    coarse = (times.astype(f"{times.dtype.kind}8[{unit}]") for unit in units)
    return next((own for own in coarse if np.array_equal(own, times, equal_nan=True)), times)


def _decoded(column: Any) -> Any:
    pa = load("pyarrow")
    if pa.types.is_dictionary(column.type):
        return column.cast(column.type.value_type)
    storage = getattr(column.type, "storage_type", None)
    return column.cast(storage) if storage and pa.types.is_nested(storage) else column


def _as_word(entry: Any) -> str:
    if isinstance(entry, list | dict):
        return json.dumps(entry, ensure_ascii=False, default=_as_word)
    if isinstance(entry, bytes):
        return entry.hex()
    if hasattr(entry, "as_tuple"):  # a decimal, which `str` may give an exponent
        return format(entry, "f")
    return "" if entry is None else str(entry)
