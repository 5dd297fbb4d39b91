"""Gives the missing entries of an argument, such as a null among `groups`, their meaning."""

from typing import Any

import numpy as np

from dtopk.arrays import Array, is_dask, is_masked, is_on_gpu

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
