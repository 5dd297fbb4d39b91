"""The GPU back end. `dtopk.local.backends.Backend` describes its interface.

CuPy is imported only once a CuPy array has come, so all of this loads without it.
"""

from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.core.windows import Windows
from dtopk.gpu.execute import solve
from dtopk.gpu.recipe import Problem


def select(rows: Array, k: int, order: Order, sorted: bool) -> Candidates:
    return solve(rows, Problem(rows.shape, rows.strides, order, k, sorted), k)


def select_windows(
    rows: Array, k: int | None, order: Order, windows: Windows, start: int
) -> Candidates:
    problem = Problem(rows.shape, rows.strides, order, k, windows=windows, start=start)
    return solve(rows, problem, k or windows.count)
