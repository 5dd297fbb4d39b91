"""Marks what stands beside a missing winner as missing too, without rounding an integer."""

from typing import Any

import numpy as np
import xarray as xr

from dtopk.arrays import Array, is_cupy, is_dask, is_masked, is_on_gpu, namespace
from dtopk.core.containers import in_memory
from dtopk.core.missing import exceeds_float64
from dtopk.cpu.loading import load


def blanked(taken: xr.Variable, present: xr.Variable | None, source: xr.Variable) -> xr.Variable:
    """`taken`, which holds entries of `source`, with NaN or NaT wherever it is not `present`."""
    if present is None:
        return taken
    if is_on_gpu(present.data) and not is_on_gpu(taken.data):  # as labels always are
        present = present.copy(data=_to_host(present.data))
    if may_be_masked(taken.data):
        present = present & taken.copy(data=unmasked(taken.data))
    if taken.dtype.kind in "iu" and taken.dtype.itemsize == 8:
        present = present.set_dims(taken.sizes)
        return taken.copy(data=_long_integers(taken.data, present.data, source))
    if taken.dtype.kind == "b":  # xarray would make objects of them
        taken = taken.astype(np.uint8)
    blank = {"other": np.array(np.nan, taken.dtype)} if taken.dtype.name == "bfloat16" else {}
    result: xr.Variable = taken.where(present, **blank)
    result.attrs = taken.attrs
    return result


def may_be_masked(x: Array) -> bool:
    """Lazy integers may have masked chunks without declaring it."""
    return is_masked(x) or (is_dask(x) and x.dtype.kind in "biu" and not is_on_gpu(x))


def unmasked(x: Array) -> Array:
    return ~(load("dask.array") if is_dask(x) else np).ma.getmaskarray(x)


def without_mask(x: Array) -> Array:
    return x.map_blocks(np.asarray, meta=np.asarray(x._meta)) if is_dask(x) else np.asarray(x)


def as_numpy(column: Any) -> Array:
    """One of pandas' own arrays, with NaN for its missing integers."""
    if not is_masked(array := in_memory(column)):
        return array
    return _with_nan(array.data, ~array.mask, exceeds_float64(array))


def _long_integers(taken: Array, present: Array, source: xr.Variable) -> Array:
    """Floats where those are exact, and otherwise Python's integers, as objects."""
    is_wide = _is_wide(source)
    if not is_dask(taken):
        return taken if is_wide and present.all() else _with_nan(taken, present, is_wide)
    present = load("dask.array").asarray(present).rechunk(taken.chunks)
    library = np if is_wide else namespace(taken._meta)
    meta = library.empty((0,) * taken.ndim, object if is_wide else np.float64)
    return taken.map_blocks(_with_nan, present, is_wide, meta=meta)


def _is_wide(source: xr.Variable) -> bool:
    """Whether float64 would round some of `source`, which a lazy result must know in advance.

    Lazy labels along one dimension are read to find that out. Larger variables are not.
    """
    if not source.chunks:
        return exceeds_float64(source.data if is_cupy(source.data) else in_memory(source.data))
    if source.ndim > 1:
        return False
    return any(source.data.map_blocks(_exceeds, chunks=(1,), meta=np.empty(0, bool)).compute())


def _exceeds(integers: Array) -> Array:
    return np.array([exceeds_float64(integers)])


def _with_nan(integers: Array, present: Array, is_wide: bool) -> Array:
    if is_wide:
        return np.where(_to_host(present), _to_host(integers).astype(object), np.nan)
    if exceeds_float64(integers[present]):
        raise ValueError(
            "a lazy variable has integers above 2**53 at the winners, which float64 would round; "
            "load that variable first, or convert it with .astype(object)"
        )
    return namespace(integers).where(present, integers, np.nan)


def _to_host(x: Array) -> Array:
    if is_dask(x):
        return x.map_blocks(_to_host, meta=np.empty(0, x.dtype))
    return x.get() if is_cupy(x) else x
