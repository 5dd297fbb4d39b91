"""The CPU back end. `dtopk.eager.backends.Backend` describes its interface."""

from importlib import import_module
from typing import Any

from dtopk.arrays import Array, Pair
from dtopk.cpu import small
from dtopk.order import Order
from dtopk.windows import Windows

__all__ = ["select", "select_windows"]

SMALL = 4096  # up to this many elements, a call does not wait for Numba to load


def select(rows: Array, k: int, order: Order, sorted: bool) -> Pair:
    result: Pair = _path_for(rows).select(rows, k, order, sorted)
    return result


def select_windows(rows: Array, k: int | None, order: Order, windows: Windows, start: int) -> Pair:
    result: Pair = _path_for(rows).select_windows(rows, k, order, windows, start)
    return result


def _path_for(rows: Array) -> Any:
    return small if rows.size <= SMALL else import_module("dtopk.cpu.compiled")
