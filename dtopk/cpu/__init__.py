"""The CPU back end. `dtopk.eager.backends.Backend` describes its interface."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dtopk.arrays import Array, Pair
from dtopk.cpu import small
from dtopk.cpu.loading import load
from dtopk.order import Order
from dtopk.windows import Windows

__all__ = ["avoids_compiler", "briefly", "select", "select_windows"]

SMALL = 4096  # up to this many elements, a call does not wait for Numba to load
# Costs are in the time that NumPy takes to pass over one element.
LOADING_COST = 1 << 27  # of starting Numba, with its kernels cached
SORTING_COST = 16

_allowance = 0  # what NumPy may still spend within `briefly`


@contextmanager
def briefly(elements: int) -> Iterator[None]:
    """Says that the process will rank about `elements` in all, and then exit.

    If that is few, all threads select in NumPy, until they have spent what Numba's start would.
    """
    global _allowance
    _allowance = LOADING_COST if 2 * elements < LOADING_COST else 0
    try:
        yield
    finally:
        _allowance = 0


def avoids_compiler() -> bool:
    return _allowance > 0 and "numba" not in sys.modules


def select(rows: Array, k: int, order: Order, sorted: bool) -> Pair:
    result: Pair = _path_for(rows, k).select(rows, k, order, sorted)
    return result


def select_windows(rows: Array, k: int | None, order: Order, windows: Windows, start: int) -> Pair:
    result: Pair = _path_for(rows, rows.shape[-1]).select_windows(rows, k, order, windows, start)
    return result


def _path_for(rows: Array, ranked: int) -> Any:
    """The module for a call in which NumPy would sort `ranked` elements of each row."""
    global _allowance
    if rows.size <= SMALL:
        return small
    if _allowance > 0:
        _allowance -= rows.size + SORTING_COST * ranked * rows.size // rows.shape[-1]
    return small if avoids_compiler() else load("dtopk.cpu.compiled")
