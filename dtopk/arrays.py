"""Tells the kinds of array apart, without importing a library that the caller has not."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

# NumPy, CuPy and Dask arrays share their methods, but no type that a checker could follow.
Array: TypeAlias = Any
Pair: TypeAlias = tuple[Array, Array]


class TopK(NamedTuple):
    """The winners of each row, and their positions in it."""

    values: Array
    indices: Array


def is_instance(x: object, module: str, name: str) -> bool:
    """Whether `x` is a `module.name`, which it cannot be while that module is not loaded."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_cupy(x: object) -> bool:
    return is_instance(x, "cupy", "ndarray")


def is_dask(x: object) -> bool:
    return is_instance(x, "dask.array", "Array")


def is_masked(x: object) -> bool:
    return is_instance(x, "numpy.ma", "MaskedArray")


def namespace(x: Array) -> Any:
    """The module whose functions work on the in-memory array `x`: `cupy` or `numpy`."""
    return sys.modules["cupy"] if is_cupy(x) else np


def on_device_of(x: Array) -> AbstractContextManager[Any]:
    """Makes the GPU that holds `x`, if one does, the current one."""
    return x.device if is_cupy(x) else nullcontext()


def as_array(x: object) -> Array:
    """Leaves CuPy, Dask and masked arrays as they are, and makes a NumPy array of the rest."""
    return x if is_cupy(x) or is_dask(x) or is_masked(x) else np.asarray(x)
