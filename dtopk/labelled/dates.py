"""Numbers for dates that xarray cannot save: far ones, and missing ones of other calendars."""

from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from dtopk.arrays import Array

_WORDS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds"}


def holds_calendar_dates(variable: xr.Variable) -> bool:
    if variable.dtype != object:
        return False
    values = variable.to_numpy().ravel()
    return any(isinstance(value, cftime.datetime) for value in values[pd.notna(values)][:1])


def as_numbers(dates: xr.Variable) -> xr.Variable:
    """Floats with `units` and `calendar`, which are NaN where a date is missing."""
    # Winners share few dates, and each takes microseconds to convert.
    places, distinct = pd.factorize(dates.to_numpy().ravel())
    encoding = {name: dates.encoding[name] for name in ("units",) if name in dates.encoding}
    numbers = xr.coders.CFDatetimeCoder().encode(xr.Variable("date", distinct, encoding=encoding))
    data = np.append(numbers.data.astype(np.float64), np.nan)[places].reshape(dates.shape)
    return xr.Variable(dates.dims, data, dates.attrs | numbers.attrs)


def savable(variable: xr.Variable) -> xr.Variable:
    """`variable`, as numbers if it has NumPy's dates with years of more than four digits."""
    if variable.dtype.kind != "M":
        return variable
    dates = variable.to_numpy()
    years = dates.astype("M8[Y]")
    if not ((years < np.datetime64("-9999")) | (years > np.datetime64("9999"))).any():
        return variable
    unit, _ = np.datetime_data(dates.dtype)
    attributes = {"units": f"{_WORDS[unit]} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return xr.Variable(variable.dims, dates.astype(np.int64), variable.attrs | attributes)


def keep_readable(numbers: Array, attributes: Any, least: float) -> None:
    """xarray refuses a whole file in which the first and the last of such dates are both NaN.

    The last then becomes a number below `valid_min`, which CF also calls missing.
    """
    first, last = (0,) * numbers.ndim, (-1,) * numbers.ndim
    if numbers.size and np.isnan(numbers[first]) and np.isnan(numbers[last]):
        attributes["valid_min"] = least
        numbers[last] = least - 1


def least_of(numbers: Array) -> float:
    return float(np.nanmin(numbers, initial=0))
