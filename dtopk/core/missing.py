"""Missing entries: what they mean in an argument, and what stands for them in a result."""

from typing import Any

import numpy as np

from dtopk.arrays import Array, is_dask, is_masked, is_on_gpu

# The attribute that names the blank of integers that float64 would round. Given a `_FillValue`
# instead, xarray would convert them to that.
BLANK_ATTRIBUTE = "missing_integer"

# What stands in for a missing entry, so that nothing competes or is excluded on its account.
# An argument that is not listed cannot do without any entry.
_STAND_INS: dict[str, Any] = {
    "where": False,
    "groups": -1,
    "lengths": 0,
    "starts": np.iinfo(np.int64).max,
    "exclude": -1,
    "indices": -1,
}


def filled(name: str, x: Array) -> Array:
    """The argument `name`, which holds integers or bools, without missing entries.

    Those are masked, None or NaN: pandas makes floats of integers with gaps, and objects of bools.
    """
    if not is_dask(x):
        return _filled(x, name) if isinstance(x, np.ndarray) else x
    if is_on_gpu(x) or not isinstance(x._meta, np.ndarray):
        return x
    dtype = _dtype_for(name, x.dtype)  # any chunk may have gaps, whatever the array declares
    return x.map_blocks(_filled_chunk, name, dtype, meta=np.empty((0,) * x.ndim, dtype))


def _dtype_for(name: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    if name == "where":
        return np.dtype(bool) if dtype.kind == "O" else dtype
    return np.dtype(np.int64) if dtype.kind in "iufO" else dtype


def _filled(x: Array, name: str) -> Array:
    if x.dtype.kind in "biu" and not is_masked(x):
        return x
    data, absent = np.asarray(x), np.ma.getmaskarray(x)
    if data.dtype.kind == "f":
        absent = absent | np.isnan(data)
    elif data.dtype.kind == "O":
        absent = absent | np.vectorize(_is_null, [bool])(data)
    if not absent.any():
        return data
    if name not in _STAND_INS:
        raise ValueError(f"{name} has missing entries, but needs them all")
    result = np.full(data.shape, _STAND_INS[name])
    result[~absent] = _exactly(data[~absent], name, result.dtype)
    return result


def _filled_chunk(chunk: Array, name: str, dtype: np.dtype[Any]) -> Array:
    return _exactly(_filled(np.asanyarray(chunk), name), name, dtype)


def _exactly(x: Array, name: str, dtype: np.dtype[Any]) -> Array:
    if x.dtype == dtype:
        return x
    if x.dtype == np.uint64:
        x = np.minimum(x, np.iinfo(np.int64).max)  # which is past the end of any row too
    with np.errstate(invalid="ignore"):
        converted = x.astype(dtype)
    if (wrong := converted != x).any():
        wanted = "bools" if dtype.kind == "b" else "integers"
        raise TypeError(f"{name} must be {wanted}, but holds {x[wrong][0]}")
    return converted


def _is_null(entry: Any) -> bool:
    """None, or what does not equal itself, as NaN and pandas' NA do not."""
    same = entry == entry
    return entry is None or not (isinstance(same, bool | np.bool) and same)


def is_missing(x: Array) -> Array:
    """Where `x` is masked, NaN or NaT."""
    return np.ma.getmaskarray(x) | (np.asarray(x) != np.asarray(x))


def blank_for(dtype: np.dtype[Any]) -> Any:
    """What stands for a missing entry where there is no mask. Its dtype holds all of `dtype`.

    No float holds all 64-bit integers, so those get netCDF's default fill value.
    """
    if dtype.kind in "iu" and dtype.itemsize == 8:
        return np.int64(-(2**63) + 2) if dtype.kind == "i" else np.uint64(2**64 - 2)
    if dtype.kind in "biu":
        dtype = np.promote_types(dtype, np.float32)
    return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)[()]


def exceeds_float64(integers: Array) -> bool:
    """Whether any is beyond the range in which float64 holds every integer."""
    present = integers.compressed() if is_masked(integers) else integers
    return bool(present.size) and max(int(present.max()), -int(present.min())) > 2**53
