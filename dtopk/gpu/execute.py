"""Runs a problem on CuPy arrays, with CuPy's memory and on its current stream."""

import sys

import numpy as np

from dtopk.arrays import Array, Candidates
from dtopk.gpu.program import program_for
from dtopk.gpu.recipe import Problem

_INDEX = np.dtype(np.int64)


def solve(rows: Array, problem: Problem, length: int, **others: Array) -> Candidates:
    """`length` winners of each row or segment. `others` are `Program.run`'s further buffers."""
    cupy, memory = sys.modules["cupy"], rows.data
    program = program_for(problem, memory.device_id)
    outer, inner, _ = problem.shape
    shape = (outer * inner, *([problem.segments.per_row] if problem.segments else []), length)
    bits, indices = cupy.ndarray(shape, problem.order.unsigned), cupy.ndarray(shape, _INDEX)
    pointers = {name: array.data.ptr for name, array in others.items() if array is not None}
    program(memory.ptr, bits.data.ptr, indices.data.ptr, **pointers)
    return bits, indices
