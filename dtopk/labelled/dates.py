"""Numbers for dates that xarray cannot save: far ones, and missing ones of other calendars."""

import warnings

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from dtopk.arrays import Array
from dtopk.core.missing import is_missing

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


def as_text(numbers: Array, units: str, calendar: str) -> Array:
    """ISO dates in an array of objects, or `numbers` themselves if they do not count dates."""
    absent = is_missing(numbers)
    try:
        dates = cftime.num2date(np.asarray(numbers)[~absent], units, calendar)
    except (ValueError, OverflowError):
        return numbers
    words = np.full(numbers.shape, "", object)
    words[~absent] = [date.isoformat() for date in dates]
    return np.ma.masked_array(words, absent)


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


def with_blanks(numbers: xr.Variable) -> xr.Variable:
    """xarray would read NaN among a calendar's dates as the epoch, so it becomes the year -99999.

    That lies below `valid_min`, by which CF calls it missing.
    """
    units, calendar = (str(numbers.attrs.get(name, "")) for name in ("units", "calendar"))
    if numbers.dtype.kind != "f" or " since " not in units or not calendar:
        return numbers
    if not (absent := np.isnan(numbers.to_numpy())).any():
        return numbers
    try:
        with warnings.catch_warnings(action="ignore"):  # of years before 1
            dates = [cftime.datetime(year, 1, 1, calendar=calendar) for year in (-99999, -99998)]
            blank, least = map(float, cftime.date2num(dates, units, calendar))
    except ValueError:  # then nobody reads these numbers as dates, as with "months since"
        return numbers
    data = np.where(absent, blank, numbers.to_numpy().astype(np.float64))
    return xr.Variable(numbers.dims, data, numbers.attrs | {"valid_min": least})
