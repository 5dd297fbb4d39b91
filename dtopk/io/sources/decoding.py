"""From stored numbers to values. xarray and the netCDF4 library say what attributes mean."""

import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np

from dtopk.arrays import Array
from dtopk.core.missing import BLANK_ATTRIBUTE, exceeds_float64

Gap: TypeAlias = tuple[Any, Any]  # a closed range of stored numbers that stand for no value

_FILLS = ("_FillValue", "missing_value")
_PACKING = ("scale_factor", "add_offset", "_Unsigned", *_FILLS)
_MASKING = ("valid_min", "valid_max", "valid_range", "_Unsigned", *_FILLS)
_DECIMALS_IN_FLOAT64 = 10**15  # below this many units, each decimal has a float64 of its own
_NANOSECOND_DATES = np.array(["1677-09-22", "2262-04-11"], "M8[us]")
_LOOK_FURTHER = "raise dtopk.lookahead in Dask's config, so that it gets a dtype that does"
_asking = threading.Lock()


@dataclass(frozen=True)
class Decoding:
    packing: dict[str, Any] = field(default_factory=dict)  # the attributes that xarray decodes by
    gaps: tuple[Gap, ...] = ()
    bfloat16: bool = False
    decimals: int = 0  # the digits after the point, where integers stand for decimals
    wide: bool = False  # whether dates are in microseconds, and 64-bit integers stay integers

    @classmethod
    def of(
        cls, attrs: Mapping[str, Any], stored: np.dtype[Any], netcdf: bool, prefilled: bool = True
    ) -> "Decoding":
        """`prefilled` is netCDF's fill mode, without which no byte stands for a missing entry."""
        if stored.kind not in "iuf":
            return cls()
        packing = {name: attrs[name] for name in _PACKING if name in attrs}
        # A fill value of NaN is decoded as it stands.
        packing = {name: value for name, value in packing.items() if np.all(value == value)}
        gaps = _netcdf_gaps(attrs, stored, prefilled) if netcdf else ()
        if BLANK_ATTRIBUTE in attrs:
            gaps += ((attrs[BLANK_ATTRIBUTE],) * 2,)
        units, calendar, dtype = (text(attrs, name) for name in ("units", "calendar", "dtype"))
        # These are the ways in which xarray saves NumPy's types. Other calendars have no dtype.
        if calendar == "proleptic_gregorian" and " since " in units:
            return cls(packing | {"units": units, "calendar": calendar}, gaps)
        if dtype.startswith("timedelta64"):
            return cls(packing | {"units": units, "dtype": dtype}, gaps)
        if dtype == "bool":
            return cls({"dtype": dtype})
        if stored.kind == "f" and packing.keys() <= set(_FILLS):
            # The commonest case needs no xarray, which takes a second to load.
            return cls({}, tuple(dict.fromkeys(gaps + _fill_gaps(packing))))
        return cls(packing, gaps)

    @property
    def changes_nothing(self) -> bool:
        return not (self.packing or self.gaps or self.decimals)

    def may_need_width(self, stored: np.dtype[Any]) -> bool:
        """Whether the usual dtype, of nanoseconds or float64, may be too narrow for the values."""
        return "calendar" in self.packing or self.rounds(stored) or self.decimals > 0

    def needs_width(self, block: Array) -> bool:
        block = _native(block)
        if self.decimals:
            return bool(np.ma.filled(abs(block.astype(float)) > _DECIMALS_IN_FLOAT64, False).any())
        if "calendar" not in self.packing:
            return exceeds_float64(replace(self, wide=True).apply(block))
        present = block[~(_inside(block, self.gaps + _fill_gaps(self.packing)) | (block != block))]
        ends = np.array([present.min(), present.max()]) if present.size else present
        return is_beyond_nanoseconds(_dates(ends, self.packing, "us"))

    def apply(self, block: Array) -> Array:
        block = _native(block)
        # NumPy's formats have no name for bfloat16, and save it as two bytes of no type.
        if self.bfloat16 or block.dtype == np.dtype("V2"):
            import ml_dtypes

            return block.view(ml_dtypes.bfloat16)
        if self.decimals and not self.wide:
            if self.needs_width(block):
                raise ValueError(f"float64 does not hold all its decimals; {_LOOK_FURTHER}")
            return np.where(np.ma.getmask(block), np.nan, np.asarray(block) / 10.0**self.decimals)
        packing, gaps = self.packing, self.gaps
        if self.rounds(block.dtype):
            if self.wide:
                packing, gaps = {}, gaps + _fill_gaps(packing)
            elif self.needs_width(block):
                raise ValueError(f"float64 does not hold all its integers; {_LOOK_FURTHER}")
        if not gaps or not (missing := _inside(block, gaps)).any():
            return self._unpack(block, packing)
        if "units" in packing:  # as a date, a fill value would overflow
            block = np.where(missing, block[~missing][:1].sum(dtype=block.dtype), block)
            if missing.all():
                packing = packing | {"_FillValue": block.dtype.type(0)}
        values = self._unpack(block, packing)
        if values.dtype.kind in "iu":
            return np.ma.masked_array(values, missing, fill_value=values[missing][0])
        blank = np.array("NaT" if values.dtype.kind in "mM" else "nan", values.dtype)
        return np.where(missing, blank, values)

    def rounds(self, stored: np.dtype[Any]) -> bool:
        """Whether xarray makes float64 of 64-bit integers, only to have NaN for their fill."""
        is_long = stored.kind in "iu" and stored.itemsize == 8
        return is_long and bool(self.packing) and self.packing.keys() <= set(_FILLS)

    def _unpack(self, block: Array, packing: dict[str, Any]) -> Array:
        if "calendar" not in packing:
            values = _through_xarray(block, packing) if packing else block
            if values.dtype.kind == "m" and packing:  # xarray's unit depends on the block
                return values.astype(np.promote_types(packing["dtype"], "m8[s]"), copy=False)
            return values
        if self.wide:
            return _dates(block, packing, "us").astype("M8[us]", copy=False)
        try:
            return _dates(block, packing, "ns")
        except (ValueError, OverflowError):  # even if only the epoch is out of reach
            dates = _dates(block, packing, "us")
        check_nanoseconds(dates)
        return dates.astype("M8[ns]")


def simplified(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes with text as `str`, and without the arrays of one that files have for numbers."""

    def one(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.flat[0]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {name: one(value) for name, value in attrs.items()}


def text(attrs: Mapping[str, Any], name: str) -> str:
    return str(attrs.get(name, ""))


def _native(block: Array) -> Array:
    if block.dtype.isnative and block.flags.aligned:
        return block
    return block.astype(block.dtype.newbyteorder("="))


def _through_xarray(block: Array, packing: dict[str, Any], **options: Any) -> Array:
    import xarray

    # As NumPy's numbers, which make the same dtype whether a file has them in binary or in JSON.
    attrs = {name: np.asarray(value)[()] for name, value in packing.items()}
    variable = xarray.Variable([f"axis{axis}" for axis in range(block.ndim)], block, attrs)
    return xarray.decode_cf(xarray.Dataset({"block": variable}), **options)["block"].to_numpy()


def _dates(block: Array, packing: dict[str, Any], unit: Any) -> Array:
    from xarray.coders import CFDatetimeCoder

    if not block.size:
        return np.empty(block.shape, f"M8[{unit}]")
    coder = CFDatetimeCoder(use_cftime=False, time_unit=unit)
    return _through_xarray(block, packing, decode_times=coder)


def is_beyond_nanoseconds(dates: Array) -> bool:
    first, last = _NANOSECOND_DATES
    return bool(((dates < first) | (dates > last)).any())


def check_nanoseconds(dates: Array) -> None:
    if is_beyond_nanoseconds(dates):
        raise ValueError(f"datetime64[ns] does not hold all its dates; {_LOOK_FURTHER}")


def _inside(block: Array, gaps: tuple[Gap, ...]) -> Array:
    inside = None
    for low, high in gaps:
        found = block == low if low == high else (block >= low) & (block <= high)
        inside = found if inside is None else np.logical_or(inside, found, out=inside)
    return np.zeros(block.shape, bool) if inside is None else inside


def _fill_gaps(packing: Mapping[str, Any]) -> tuple[Gap, ...]:
    fills = [np.ravel(packing[name]) for name in _FILLS if name in packing]
    return tuple((fill, fill) for some in fills if some.dtype.kind in "iuf" for fill in some)


def _netcdf_gaps(
    attrs: Mapping[str, Any], stored: np.dtype[Any], prefilled: bool
) -> tuple[Gap, ...]:
    found = {name: np.asarray(attrs[name]) for name in _MASKING if name in attrs}
    frozen = tuple((name, value.dtype.str, value.tobytes()) for name, value in found.items())
    # The C library is not thread-safe, and xarray may be reading through it.
    backend = sys.modules.get("xarray.backends.netCDF4_")
    with _asking, getattr(backend, "NETCDF4_PYTHON_LOCK", nullcontext()):
        return _ask_netcdf(stored.newbyteorder("="), frozen, prefilled)


@cache
def _ask_netcdf(
    dtype: np.dtype[Any], frozen: tuple[tuple[str, str, bytes], ...], prefilled: bool
) -> tuple[Gap, ...]:
    """What the netCDF4 library masks in a variable with these attributes.

    It is shown the numbers at which its answer may change, and their neighbours, in a variable in
    memory. The data itself is then read without the library, which would serve only one thread.
    """
    import netCDF4

    if (default := netCDF4.default_fillvals.get(dtype.str[1:])) is None:
        return ()
    attrs = {n: np.frombuffer(data, kind) for n, kind, data in frozen if data and "O" not in kind}
    with warnings.catch_warnings(action="ignore"):  # of casts, and of attributes that it ignores
        numbers = [value for value in attrs.values() if value.dtype.kind in "iuf"]
        marks = np.concatenate([np.ravel(mark).astype(dtype) for mark in (0, default, *numbers)])
        if dtype.kind == "f":
            ends = np.array([-np.inf, np.inf], dtype)
            beside = [np.nextafter(marks, end) for end in ends]
        else:
            ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
            beside = [marks - 1, marks + 1]
        points = np.unique(np.concatenate([ends, marks, *beside]))
        points = points[points == points]
        with netCDF4.Dataset("probe", "w", memory=0, format="NETCDF3_64BIT_DATA") as file:
            file.createDimension("points", len(points))
            fills = attrs.pop("_FillValue", np.empty(0))
            fill = None if prefilled else False
            if fills.size and fills.dtype.kind in "iuf":
                fill = fills.astype(dtype)[0]
            variable = file.createVariable("probe", dtype, "points", fill_value=fill)
            variable[:] = points
            variable.setncatts(simplified(attrs))
            masked = np.ma.getmaskarray(variable[:])
    runs = groupby(range(len(points)), lambda number: masked[number])
    spans = [list(run) for is_masked, run in runs if is_masked]
    return tuple((points[span[0]], points[span[-1]]) for span in spans)
