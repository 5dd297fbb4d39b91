"""How the CPU's functions are compiled."""

from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.types.misc import unliteral

from dtopk.arrays import Array
from dtopk.cpu import caching
from dtopk.cpu.loading import FIRST_USE
from dtopk.cpu.vectors import CACHE_LINE

Pointer: TypeAlias = Any
Key: TypeAlias = Any  # a signed integer as wide as the data
Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing compiled allocates or raises, so it needs neither Numba's runtime nor checks for zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_COMPILED: dict[tuple[Any, ...], Any] = {}  # by function, dtype and variants


class Variant:
    """Marks a type of argument for which a `kernel` is compiled separately."""


def scratch(count: int, dtype: Any) -> Array:
    """Working memory with room for `count` elements from its `aligned` address on."""
    return np.empty(count + CACHE_LINE, dtype)


def routine(function: Function, inline: bool = False) -> Function:
    """Compiles a function that only compiled code calls."""
    compiled = numba.njit(function, no_cpython_wrapper=True, forceinline=inline, **_OPTIONS)
    # Numba would compile it afresh for each constant that an argument starts from.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: resolve(tuple(map(unliteral, kinds)), named)
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """A `routine` that is too small, or called too often, to be worth a call."""
    return routine(function, inline=True)


def kernel(function: Function) -> Function:
    """Compiles a function that Python calls, once for each dtype of its first argument.

    That is an array of any layout, writable or not. The call releases the GIL.
    """

    def call(rows: Array, *arguments: Any) -> None:
        _compiled(function, rows, arguments)(rows, *arguments)

    return cast(Function, update_wrapper(call, function))


def unchecked(function: Any, rows: Array, *arguments: Any) -> Callable[..., None]:
    """The machine code of a `kernel` for these arguments, without the microseconds in which Numba
    checks their types. So later arrays must have the same ranks and item sizes."""
    (overload,) = _compiled(function.__wrapped__, rows, arguments).overloads.values()
    return cast(Callable[..., None], overload.entry_point)


def _compiled(function: Any, rows: Array, arguments: tuple[Any, ...]) -> Any:
    variants = [type(a).__name__ for a in arguments if isinstance(a, Variant)]
    key = function, rows.dtype, *variants
    if key not in _COMPILED:
        with FIRST_USE:
            if key not in _COMPILED:
                _COMPILED[key] = _compile(function, rows, arguments, variants)
    return _COMPILED[key]


def _compile(function: Any, rows: Array, arguments: tuple[Any, ...], variants: list[str]) -> Any:
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = "_".join(
        [function.__name__, str(rows.dtype), *variants, caching.edition()]
    )
    compiled = numba.njit(named, nogil=True, **_OPTIONS)
    caching.enable(compiled)
    element = numba.from_dtype(rows.dtype)
    any_layout = numba.types.Array(element, rows.ndim, "A", readonly=True, aligned=False)
    compiled.compile((any_layout, *map(numba.typeof, arguments)))
    compiled.disable_compile()
    return compiled
