"""The CPU back end. `dtopk.local.backends.Backend` describes its interface."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dtopk.arrays import Array, Pair
from dtopk.core.order import Order
from dtopk.core.windows import Windows
from dtopk.cpu import small
from dtopk.cpu.loading import load

__all__ = ["avoids_compiler", "briefly", "kernel_for", "select", "select_windows"]

SMALL = 4096  # up to this many elements, a call does not wait for Numba to load
# Costs are in the time that NumPy takes to pass over one element.
LOADING_COST = 1 << 26  # of starting Numba, with its kernels cached
SORTING_COST = 16
REPEATS = 64  # a small call that has come so often is in a loop, where Numba's start pays
# Beyond these, to choose a kernel and its memory afresh costs little beside the work.
FEW_ROWS, FEW_WINNERS, FEW_BYTES = 64, 1024, 4 << 20

_allowance = 0  # what NumPy may still spend within `briefly`
_bound: set[tuple[int, bool]] = set()  # the widths, plain or by magnitude, that have a kernel


@contextmanager
def briefly(elements: int) -> Iterator[None]:
    """Says that the process will rank about `elements` in all, and then exit.

    If that is few, all threads select in NumPy, until they have spent what Numba's start would.
    """
    global _allowance
    _allowance = LOADING_COST if elements < LOADING_COST else 0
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


def kernel_for(
    batch: int, n: int, k: int, order: Order, sorted: bool, calls: int
) -> Callable[[Array, Array, Array], None] | None:
    """`rows.bind` for contiguous rows of a small call, if that pays after so many `calls` of it."""
    width = order.unsigned.itemsize
    kind = width, order.magnitude_mask != 0
    if batch > FEW_ROWS or k > FEW_WINNERS or batch * n * width > FEW_BYTES or avoids_compiler():
        return None
    if batch * n <= SMALL and calls < REPEATS and kind not in _bound:
        return None
    kernel: Callable[..., None] = load("dtopk.cpu.rows").bind(n, k, order, sorted)
    _bound.add(kind)
    return kernel


def prefers_numpy(rows: Array) -> bool:
    """Whether to sort these rows is quicker than to wait for the compiler."""
    return _path_for(rows, rows.shape[-1] // 4) is small


def _path_for(rows: Array, ranked: int) -> Any:
    """The module for a call in which NumPy would sort `ranked` elements of each row."""
    global _allowance
    if rows.size <= SMALL:
        return small
    if _allowance > 0:
        _allowance -= rows.size + SORTING_COST * ranked * rows.size // rows.shape[-1]
    return small if avoids_compiler() else load("dtopk.cpu.compiled")
