"""What the attributes of a netCDF, HDF5 or Zarr variable say about its numbers."""

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


def of_zarr(data: Any) -> dict[str, Any]:
    """The attributes of a Zarr array, with `_FillValue` taken from where xarray puts it."""
    attributes = dict(data.attrs)
    if "_ARRAY_DIMENSIONS" in attributes and data.fill_value is not None:
        attributes["_FillValue"] = data.fill_value
    elif isinstance(fill := attributes.get("_FillValue"), str) and data.dtype.kind == "f":
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
    return attributes


def meaning(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The fields `packing` and `units` of a `Source`."""
    packing = {name: _plain(attributes[name]) for name in _PACKING if name in attributes}
    # A fill value of NaN is decoded as it stands.
    packing = {name: value for name, value in packing.items() if np.all(value == value)}
    units, calendar, dtype = (_text(attributes, name) for name in ("units", "calendar", "dtype"))
    # These are the ways in which xarray saves NumPy's types. Other calendars have no dtype.
    if calendar == "proleptic_gregorian" and " since " in units:
        return {"packing": packing | {"units": units, "calendar": calendar}}
    if dtype.startswith("timedelta64"):
        return {"packing": packing | {"units": units, "dtype": dtype}}
    if dtype == "bool":
        return {"packing": {"dtype": dtype}}
    return {"packing": packing, "units": f"{units} {calendar}".strip() or None}


def coordinates(attributes: Mapping[str, Any]) -> list[str]:
    return _text(attributes, "coordinates").split()


def _text(attributes: Mapping[str, Any], name: str) -> str:
    return str(_plain(attributes.get(name, "")))


def _plain(value: Any) -> Any:
    """HDF5 has text as bytes, and netCDF has numbers as arrays of one."""
    value = np.asarray(value).squeeze()[()]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
