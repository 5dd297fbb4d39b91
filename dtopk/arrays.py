"""Tells the kinds of array apart, without importing a library that the caller has not."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dtopk.cuda_driver import on_gpu

# NumPy, CuPy and Dask arrays share their methods, but no type that a checker could follow.
Array: TypeAlias = Any
Pair: TypeAlias = tuple[Array, Array]
Candidates: TypeAlias = tuple[Array, Array]  # winners' bits, and int64 positions; -1 is padding

_CLASSES = (
    ("cupy", "ndarray"),
    ("dask.array", "Array"),
    ("numpy.ma", "MaskedArray"),
    ("scipy.sparse", "sparray"),
    ("scipy.sparse", "spmatrix"),
    ("cupyx.scipy.sparse", "spmatrix"),
    ("cupyx.scipy.sparse", "sparray"),
)


class TopK(NamedTuple):
    """A named tuple of the selected values and their positions in the row."""

    values: Array
    indices: Array


def is_cupy(x: Any) -> bool:
    return _kind_of(x.__class__) == "cupy"


def is_dask(x: Any) -> bool:
    return _kind_of(x.__class__) == "dask.array"


def is_masked(x: Any) -> bool:
    return _kind_of(x.__class__) == "numpy.ma"


def has_masked_entries(x: Any) -> bool:
    """Unlike `np.ma.is_masked`, it does not import `numpy.ma` for a plain array."""
    return is_masked(x) and bool(np.ma.is_masked(x))


def is_sparse(x: Any) -> bool:
    return _kind_of(x.__class__) in ("scipy.sparse", "cupyx.scipy.sparse")


def chunk_of(x: Array) -> Array:
    """`x` itself, or for a Dask array the empty chunk that declares the type of the others."""
    return x._meta if is_dask(x) else x


def is_on_gpu(x: Array) -> bool:
    """Whether `x` is CuPy's, dense or sparse, or a Dask array that declares such chunks."""
    return _kind_of(chunk_of(x).__class__) in ("cupy", "cupyx.scipy.sparse")


def is_on_other_gpu(x: Array) -> bool:
    """Whether `on_device_of` would change anything. Asking is several times as quick."""
    return is_cupy(x) and x.data.device_id != sys.modules["cupy"].cuda.runtime.getDevice()


def namespace(x: Array) -> Any:
    """The module whose functions work on the in-memory array `x`: `cupy` or `numpy`."""
    return sys.modules["cupy"] if is_cupy(x) else np


def on_device_of(x: Array) -> AbstractContextManager[Any]:
    """Makes the GPU that holds `x`, if one does, the current one."""
    x = x.data if _kind_of(x.__class__) == "cupyx.scipy.sparse" else x
    return on_gpu(x.data.device_id) if is_cupy(x) else nullcontext()


def is_array(x: Any) -> bool:
    """Whether `x` is a NumPy, CuPy, Dask, masked or sparse array, and so needs no unwrapping."""
    return x.__class__ is np.ndarray or _kind_of(x.__class__) is not None


def refuse_query_planning() -> None:
    """Dask's experimental arrays cannot be made from a graph. `dask.array` must be loaded."""
    if sys.modules["dask.array"].array_expr_enabled():
        raise RuntimeError(
            "dtopk cannot build on Dask's array expressions; turn array.query-planning off in "
            "Dask's config, or set DASK_ARRAY__QUERY_PLANNING=False"
        )


def with_fill_value(x: Array, fill_value: Any = None) -> Array:
    """`x`, which if it is masked gets `fill_value`, or keeps its own, in its own dtype.

    NumPy's default does not fit narrow integers, and `distributed` cannot send such an array.
    """
    if not is_masked(x) or x.dtype.kind not in "biufmM":
        return x
    with np.errstate(over="ignore"):
        fitting: Array = np.asarray(x.fill_value if fill_value is None else fill_value).astype(
            x.dtype
        )
    return np.ma.masked_array(x, fill_value=fitting)


@cache
def _kind_of(kind: type) -> str | None:
    """The module of `kind`'s array class. No class can derive from one that is not loaded."""
    for module, name in _CLASSES:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            if module == "dask.array":
                refuse_query_planning()
            return module
    return None
