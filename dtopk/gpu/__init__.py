"""The GPU back end. `dtopk.eager.backends.Backend` describes its interface.

CuPy is imported only once a CuPy array has come, so all of this loads without it.
"""

import sys

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.gpu.program import program_for
from dtopk.gpu.recipe import Problem
from dtopk.order import Order
from dtopk.windows import Windows

_INDEX = np.dtype(np.int64)


def select(rows: Array, k: int, order: Order, sorted: bool) -> Pair:
    return _solve(rows, Problem(rows.shape, rows.strides, order, k, sorted), k)


def select_windows(rows: Array, k: int | None, order: Order, windows: Windows, start: int) -> Pair:
    problem = Problem(rows.shape, rows.strides, order, k, windows=windows, start=start)
    return _solve(rows, problem, k or windows.count)


def _solve(rows: Array, problem: Problem, length: int) -> Pair:
    cupy, memory = sys.modules["cupy"], rows.data
    program = program_for(problem, memory.device_id)
    outer, inner, _ = problem.shape
    shape = outer * inner, length
    bits, indices = cupy.ndarray(shape, problem.order.unsigned), cupy.ndarray(shape, _INDEX)
    program(memory.ptr, bits.data.ptr, indices.data.ptr)
    return bits, indices
