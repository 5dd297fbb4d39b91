"""Selects among logits and sums their exponentials. `dtopk.core.softmax` defines the sums."""

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.order import Order
from dtopk.gpu.execute import solve
from dtopk.gpu.recipe import Problem


def select_and_sum(rows: Array, k: int, order: Order, temperature: float) -> tuple[Array, ...]:
    problem = Problem(rows.shape, rows.strides, order, k, temperature=temperature)
    sums = namespace(rows).ndarray(rows.shape[:2], np.float64)
    return *solve(rows, problem, k, sums=sums), sums
