"""How the CPU's functions are compiled, and cached between processes."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.types.misc import unliteral

from dtopk.arrays import Array
from dtopk.cpu.loading import FIRST_USE
from dtopk.cpu.vectors import CACHE_LINE

Pointer: TypeAlias = Any
Key: TypeAlias = Any  # a signed integer as wide as the data
Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing compiled allocates or raises, so it needs neither Numba's runtime nor checks for zero.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]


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
    """Compiles a function that Python calls, once for each width of its first argument.

    That is an array of any layout, writable or not. The call releases the GIL.
    """
    by_width: dict[int, Any] = {}

    def call(rows: Array, *arguments: Any) -> None:
        if rows.itemsize not in by_width:
            with FIRST_USE:
                if rows.itemsize not in by_width:
                    by_width[rows.itemsize] = _compile(function, rows, arguments)
        by_width[rows.itemsize](rows, *arguments)

    return cast(Function, call)


def _compile(function: Any, rows: Array, arguments: tuple[Any, ...]) -> Any:
    # Numba names a cache file after the function, and watches only that function's source file.
    # The digest makes it notice the others. The width keeps processes that compile different
    # widths at the same moment from mixing up their entries.
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{rows.dtype}_{_DIGEST}"
    compiled = numba.njit(named, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache is writable
        compiled.enable_caching()
    element = numba.from_dtype(rows.dtype)
    any_layout = numba.types.Array(element, rows.ndim, "A", readonly=True, aligned=False)
    compiled.compile((any_layout, *map(numba.typeof, arguments)))
    compiled.disable_compile()
    return compiled
