"""Checks of the arguments that several entry points share."""

import operator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

Axis = int | tuple[int, ...] | None


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    number = value if type(value) is int else _as_integer(name, value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {name}={number}")
    return number


def flag(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {name}={value!r}")
    return bool(value)


def count(k: Any, n: float = float("nan")) -> int:
    """Checks `k` against a row length `n`, which is NaN where it is not known."""
    number = integer("k", k)
    if number < 0:
        raise ValueError(f"k={number} is negative; for the smallest entries pass largest=False")
    if number > n:
        raise ValueError(f"k={number} is larger than the row length n={n}")
    return number


def index_name(dtype: Any) -> str:
    """The name of an index dtype, which may be NumPy's, PyTorch's or JAX's."""
    name = dtype if type(dtype) is str else str(dtype).removeprefix("torch.")
    if name not in ("int32", "int64"):
        try:
            name = str(np.dtype(dtype))
        except TypeError:
            raise TypeError(f"index_dtype={dtype!r} is not a dtype") from None
    if name not in ("int32", "int64"):
        raise ValueError(f"index_dtype must be int32 or int64, got index_dtype={name}")
    return name


def index_dtype(dtype: Any, n: float) -> np.dtype[Any]:
    """Checks that `dtype` holds the indices of a row of length `n`, which is NaN if unknown."""
    name = index_name(dtype)
    if name == "int32" and n > 1 << 31:
        raise ValueError(f"index_dtype=int32 cannot hold the indices of a row of length n={n}")
    return np.dtype(name)


def axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """The axes to select along, in the array's own order."""
    if axis is None:
        return tuple(range(ndim))
    if isinstance(axis, tuple):
        found = sorted([_axis(one, ndim) for one in axis])
        if len(set(found)) < len(found):
            raise ValueError(f"axis={axis} has a repeated axis")
        return tuple(found)
    return (_axis(axis, ndim),)


def result_axis(axis: Axis, ndim: int) -> int:
    """Where the winners stand in the result: one axis keeps its place, and several go last."""
    if axis is None or isinstance(axis, tuple):
        return ndim - len(axes(axis, ndim))
    return operator.index(axis) % ndim


def _axis(axis: Any, ndim: int) -> int:
    number = integer("axis", axis)
    if not -ndim <= number < ndim:
        raise AxisError(number, ndim)
    return number % ndim


def _as_integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        with suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, got {name}={value!r}")


def merge_width(split_every: Any) -> int | None:
    return None if split_every is None else integer("split_every", split_every, minimum=2)
