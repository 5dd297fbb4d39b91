"""The coordinates of shards, decoded by xarray: comparing them, and joining them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.core.missing import BLANK_ATTRIBUTE, blank_for, exceeds_float64
from dtopk.io.formats.catalog import Coordinate, Shard, base_name
from dtopk.io.sources.decoding import Decoding, text
from dtopk.io.storage.errors import InputWarning, blaming

_ROUNDING = 1e-6  # of the largest label, which is a few steps of float32
_SHARE_OF_SPACING = 0.01  # by which labels may differ at most, however large they are
_UNWRITTEN = 9.969209968386869e36  # what netCDF leaves in floats
_ENCODING = {
    "_FillValue",
    "_Unsigned",
    "add_offset",
    "coordinates",
    "missing_value",
    "scale_factor",
}
_CALENDARS = {  # that go by another name, or that agree since 1582
    "365_day": "noleap",
    "366_day": "all_leap",
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
}
VALID_RANGE = {"valid_max", "valid_min", "valid_range"}


class Labels(NamedTuple):
    name: str
    dims: tuple[str, ...]
    attrs: dict[str, Any]
    coords: Any  # an xarray Dataset of only coordinates, with the attributes of the file


def dims_of(shards: Sequence[Shard]) -> tuple[str, ...]:
    named = next((shard.dims for shard in shards if shard.dims), None)
    return named or tuple(f"dim_{axis}" for axis in range(len(shards[0].source.shape)))


def dims_along(name: str, shard: Shard) -> list[str]:
    """The dimensions of a coordinate, without one that runs through the letters of its labels."""
    return [dim for dim in shard.coords[name].dims if dim in (shard.dims or ())]


def joined(shards: Sequence[Shard], axis: int) -> Labels:
    import xarray

    first, dims = shards[0], dims_of(shards)
    dim, coords = dims[axis], {}
    for name in {name: None for shard in shards for name in shard.coords}:
        holders = [shard for shard in shards if name in shard.coords]
        if dim not in (along := dims_along(name, holders[0])) and (
            along or not any(difference(name, holders[0], other) for other in holders)
        ):
            coords[name] = _decoded(name, holders[0])
        elif len(holders) == len(shards):  # a scalar that varies, too, labels each shard's part
            parts = [
                part if along else part.set_dims({dim: shard.source.shape[axis]})
                for part, shard in zip(comparable(name, shards), shards, strict=True)
            ]
            _check_units(name, shards)
            coords[name] = _concatenated(parts, dim)
        else:
            lacking = next(shard for shard in shards if name not in shard.coords).source.path
            message = f"the result has no labels {name}, since {lacking} has none"
            warnings.warn(message, InputWarning, stacklevel=2)
    dataset = xarray.Dataset(coords=coords, attrs=_without(first.file_attrs, {"coordinates"}))
    name = first.name or base_name(first.source.key or "value")
    return Labels(name, dims, decoded_attributes(first), dataset)


def decoded_attributes(shard: Shard) -> dict[str, Any]:
    """Those that still hold for the values that its source gives."""
    decoded = _ENCODING | shard.source.decoding.packing.keys() | {"dtype"}
    is_packed = not {"scale_factor", "add_offset", "_Unsigned"}.isdisjoint(shard.attrs)
    return _without(shard.attrs, decoded | VALID_RANGE if is_packed else decoded)


def comparable(name: str, shards: Sequence[Shard]) -> list[Any]:
    """A coordinate of each shard as an xarray Variable, all with one kind of label."""
    found = [_decoded(name, shard) for shard in shards]
    kinds = [_kind(variable) for variable in found]
    if len(set(kinds)) > 1 and _count_alike(name, shards):  # only some could be read as dates
        return [_through_xarray(_written(name, shard)) for shard in shards]
    for shard, kind in zip(shards, kinds, strict=True):
        if kind != kinds[0]:
            raise ValueError(
                f"cannot join {shards[0].source.path} and {shard.source.path}: "
                f"their {name} is {kinds[0]} in one and {kind} in the other"
            )
    if {variable.dtype.kind for variable in found} >= {"M", "O"}:  # some dates are beyond NumPy's
        return [_decoded(name, shard, use_cftime=True) for shard in shards]
    return _with_exact_ids(name, shards, found)


def _with_exact_ids(name: str, shards: Sequence[Shard], found: list[Any]) -> list[Any]:
    """In one type of integer if any has large ids, which a common type of float would round."""
    large = next((v for v in found if v.dtype.kind in "iu" and exceeds_float64(v.data)), None)
    if large is None:
        return found
    exact, blank = [], blank_for(large.dtype)
    for variable, shard in zip(found, shards, strict=True):
        ids = variable.values
        absent = (ids != ids) | (ids == variable.attrs.get(BLANK_ATTRIBUTE, np.nan))
        with np.errstate(invalid="ignore"):
            cast = np.where(absent, blank, ids.astype(large.dtype))
        if not (absent | (cast == ids)).all():
            raise ValueError(
                f"cannot join {shard.source.path} to the other files: their {name} needs "
                f"{large.dtype}, which does not hold all labels of this file"
            )
        exact.append(variable.copy(data=cast))
    if any((variable.values == blank).any() for variable in exact):
        exact[0].attrs[BLANK_ATTRIBUTE] = blank  # the joined labels take the first's attributes
    return exact


def difference(name: str, first: Shard, second: Shard) -> str | None:
    """How a coordinate differs by more than rounding, if it does."""
    ours, theirs = first.coords[name], second.coords[name]
    if (
        ours.dims == theirs.dims
        and (ours.data.dtype, ours.data.shape) == (theirs.data.dtype, theirs.data.shape)
        and ours.data.tobytes() == theirs.data.tobytes()
        and all(
            text(ours.attrs, word) == text(theirs.attrs, word)
            for word in ("units", "calendar", "scale_factor", "add_offset")
        )
    ):
        return None  # as nearly always, which spares loading xarray
    one, other = comparable(name, [first, second])
    if dict(one.sizes) != dict(other.sizes):
        return f"sizes {dict(one.sizes)} against {dict(other.sizes)}"
    left, right = one.values.ravel(), other.transpose(*one.dims).values.ravel()
    if (unequal := np.flatnonzero(~_are_close(left, right))).size:
        at = unequal[0]
        return f"{shown(left[at])} against {shown(right[at])} at position {at}"
    return None


def shown(label: Any) -> str:
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    return str(label).removesuffix(" 00:00:00")


def _are_close(left: Array, right: Array) -> Array:
    same = (left == right) | ((left != left) & (right != right))
    if left.dtype.kind in "mM":
        return same | (abs(left - right) < np.timedelta64(1, "ms"))
    if "f" not in (left.dtype.kind, right.dtype.kind):
        return same
    finite = np.unique(left[np.isfinite(left)]).astype(float)
    tolerance = _ROUNDING * abs(finite).max(initial=0)
    if left.size == finite.size:  # a grid of several dimensions has labels that nearly repeat
        tolerance = min(tolerance, _SHARE_OF_SPACING * np.diff(finite).min(initial=np.inf))
    return same | np.isclose(left, right, rtol=0, atol=tolerance)


def _decoded(name: str, shard: Shard, use_cftime: bool | None = None) -> Any:
    """With dates where xarray reads them right, and else with their numbers."""
    from xarray.coders import CFDatetimeCoder

    with blaming(shard.source.path):
        stored = _written(name, shard)
        if (ids := _large_ids(stored)) is not None:
            return ids
        try:
            labels = _through_xarray(stored, CFDatetimeCoder(use_cftime))
        except (ValueError, OverflowError):  # as for "months since", which has no fixed length
            return _through_xarray(stored)
        # Among cftime's dates, a missing one would pass for the epoch.
        is_cftime = labels.dtype == object and stored.data.dtype.kind in "iuf"
        if is_cftime and (numbers := _through_xarray(stored)).isnull().any():
            return numbers
    return labels


def _large_ids(stored: Coordinate) -> Any:
    """Integers with a fill value, if the float64 that xarray makes of those would round them."""
    import xarray

    dims, data, attrs = stored
    decoding = Decoding.of(attrs, data.dtype, netcdf=False)
    if " since " in text(attrs, "units") or not decoding.rounds(data.dtype):
        return None
    if not exceeds_float64(ids := replace(decoding, wide=True).apply(data)):
        return None
    blank = blank_for(ids.dtype)
    marked = {BLANK_ATTRIBUTE: blank} if np.ma.is_masked(ids) else {}
    return xarray.Variable(dims, np.ma.filled(ids, blank), _without(attrs, _ENCODING) | marked)


def _through_xarray(stored: Coordinate, decode_times: Any = False) -> Any:
    import xarray

    # xarray warns where it falls back on cftime's dates, which is no fault of the file.
    with warnings.catch_warnings(action="ignore"):
        dataset = xarray.Dataset({"labels": tuple(stored)})
        return xarray.decode_cf(dataset, decode_times=decode_times).load().variables["labels"]


def _written(name: str, shard: Shard) -> Coordinate:
    """A coordinate with NaN where netCDF never wrote it. Not every calendar has a missing date."""
    dims, data, attrs = shard.coords[name]
    sizes = dict(zip(shard.dims or (), shard.source.shape, strict=False))
    is_short = any(sizes.get(dim, n) != n for dim, n in zip(dims, data.shape, strict=False))
    unwritten = data.dtype.kind == "f" and data.itemsize > 2 and data == _UNWRITTEN
    if is_short or (np.any(unwritten) and " since " in text(attrs, "units")):
        raise ValueError(f"its {name} is incomplete; only --dim needs that coordinate")
    return Coordinate(dims, np.where(unwritten, np.nan, data) if np.any(unwritten) else data, attrs)


def _count_alike(name: str, shards: Sequence[Shard]) -> bool:
    """Whether a number stands for the same date in all of them."""
    attributes = (shard.coords[name].attrs for shard in shards)
    (units, _), *others = {(text(attrs, "units"), text(attrs, "calendar")) for attrs in attributes}
    return " since " in units and not others


def _check_units(name: str, shards: Sequence[Shard]) -> None:
    """Dates may count from any epoch. Shards in other units could not be put in order."""
    units = {text(shard.coords[name].attrs, "units"): shard.source.path for shard in shards}
    stated = [(unit, path) for unit, path in units.items() if unit and " since " not in unit]
    if len(stated) > 1:
        (unit, path), (other_unit, other) = stated[:2]
        raise ValueError(
            f"cannot join {path} and {other}: their {name} is in {unit!r} and in {other_unit!r}"
        )


def _kind(variable: Any) -> str:
    if calendar := variable.encoding.get("calendar", "standard" * (variable.dtype.kind == "M")):
        return f"dates of the calendar {_CALENDARS.get(calendar.lower(), calendar.lower())}"
    if variable.dtype.kind in "OSU":
        return "dates of the calendar standard" if "units" in variable.encoding else "text"
    units = text(variable.attrs, "units")
    return f"in {units}" if " since " in units else "numbers"


def _concatenated(parts: Sequence[Any], dim: str) -> Any:
    import xarray

    variable = xarray.Variable.concat([part.transpose(*parts[0].dims) for part in parts], dim)
    variable.attrs, variable.encoding = parts[0].attrs, parts[0].encoding
    if any(part.encoding != parts[0].encoding for part in parts):
        # The first file's type may not hold the labels of the others.
        variable.encoding = {n: v for n, v in parts[0].encoding.items() if n == "calendar"}
    return variable


def _without(attrs: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if name not in names}
