"""How a kept column, or the keys of groups, is written to each kind of output."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.missing import blank_for, exceeds_float64, is_missing
from dtopk.jobs.outputs import cells
from dtopk.jobs.outputs.contents import Column, Field, filled
from dtopk.jobs.outputs.tables import widened
from dtopk.tables.keys import is_arrow

_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_VARIABLE_NAME = re.compile(r"(?!zarr\.json$|__|(draft|finished)-)\w([^/\\\x00-\x1f]*[^/\\\s])?")


def _counts_dates(about: Mapping[str, Any]) -> bool:
    """Dates of a calendar that NumPy lacks are read as numbers."""
    return "calendar" in about and " since " in str(about.get("units"))


def for_table(places: Array, entries: Any, about: Mapping[str, Any], as_text: bool) -> Column:
    if _counts_dates(about) and entries.dtype.kind in "iuf":
        from dtopk.labelled import dates  # xarray loads slower than most jobs run

        entries = dates.as_text(entries, str(about["units"]), str(about["calendar"]))
    if as_text:
        entries = cells.for_text(entries)
    if is_arrow(entries):
        return Column(places, entries)
    absent = np.append(np.ma.getmaskarray(entries), True)[np.ma.filled(places, -1)]
    padded = np.concatenate([np.asarray(entries), np.zeros(1, entries.dtype)])
    if padded.dtype == object:
        padded[-1] = ""
    return Column(np.ma.masked_array(np.asarray(places), absent), padded)


def field_for(name: str, dtype: np.dtype[Any], about: Mapping[str, Any], has_gaps: bool) -> Field:
    """How netCDF and Zarr hold a column. Dates are numbers there, as CF has them."""
    if not _VARIABLE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a variable; write a .parquet, .csv or .npz instead")
    if dtype.kind in "mM":
        dtype = widened(np.empty(0, dtype)).dtype
        units = _UNITS[np.datetime_data(dtype)[0]]
        dates = {"units": f"{units} since 1970-01-01", "calendar": "proleptic_gregorian"}
        own = dates if dtype.kind == "M" else {"units": units, "dtype": str(dtype)}
        nat = np.int64(np.iinfo(np.int64).min)
        return Field(np.dtype(np.int64), {**about, **own, "_FillValue": nat}, nat)
    if _counts_dates(about) and (dtype.kind == "f" or (has_gaps and dtype.kind in "iu")):
        return _field_of_calendar(about)
    if has_gaps and dtype.kind in "biu":
        blank = blank_for(dtype)
        return Field(blank.dtype, dict(about), blank)
    return Field(dtype, dict(about))


def _field_of_calendar(about: Mapping[str, Any]) -> Field:
    import xarray as xr

    from dtopk.labelled.dates import with_blanks

    blank = with_blanks(xr.Variable((), np.nan, dict(about)))
    return Field(blank.dtype, blank.attrs, blank.data[()])


def for_store(name: str, array: Array, field: Field) -> Array:
    if array.dtype == object:
        return np.ma.filled(array, "")
    if array.dtype.kind in "mM":
        return widened(filled(name, array)).view(np.int64)
    if array.dtype.kind == "f" and field.fill_value is not None:
        array = np.ma.masked_array(array, is_missing(array))
    return filled(name, array, field.fill_value)


def for_npz(name: str, array: Array) -> Array:
    """Without objects, which NumPy would pickle, and with NaN for gaps if that rounds nothing."""
    if array.dtype == object:
        return np.ma.filled(array, "").astype(str)
    is_long = array.dtype.kind in "iu" and array.itemsize == 8
    if is_long and np.ma.is_masked(array) and not exceeds_float64(array):
        array = array.astype(np.float64)
    return filled(name, array)
