"""Tells the kinds of array apart, without importing a library that the caller has not."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# NumPy, CuPy and Dask arrays share their methods, but no type that a checker could follow.
Array: TypeAlias = Any
Pair: TypeAlias = tuple[Array, Array]


class TopK(NamedTuple):
    """The winners of each row, and their positions in it."""

    values: Array
    indices: Array


def is_cupy(x: Any) -> bool:
    return _kind_of(x.__class__) == "cupy"


def is_dask(x: Any) -> bool:
    return _kind_of(x.__class__) == "dask.array"


def is_masked(x: Any) -> bool:
    return _kind_of(x.__class__) == "numpy.ma"


def namespace(x: Array) -> Any:
    """The module whose functions work on the in-memory array `x`: `cupy` or `numpy`."""
    return sys.modules["cupy"] if is_cupy(x) else np


def on_device_of(x: Array) -> AbstractContextManager[Any]:
    """Makes the GPU that holds `x`, if one does, the current one."""
    return x.device if is_cupy(x) else nullcontext()


def as_array(x: Any) -> Array:
    """Leaves CuPy, Dask and masked arrays as they are, and makes a NumPy array of the rest."""
    return x if _kind_of(x.__class__) else np.asarray(x)


@cache
def _kind_of(kind: type) -> str | None:
    """The module of `kind`'s array class. No class can derive from one that is not loaded."""
    for module, name in ("cupy", "ndarray"), ("dask.array", "Array"), ("numpy.ma", "MaskedArray"):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return module
    return None
