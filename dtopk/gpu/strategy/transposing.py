"""Moves the ranks of a result from its last axis to an earlier one."""

import numpy as np

from dtopk.core.order import order_for
from dtopk.gpu.recipe import Problem, Recipe, RecipeBuilder, ceil_div, power_above
from dtopk.gpu.tuning import TUNING, Device

THREADS = 256
TILE_BYTES = 16384
SIDE = 64  # of a tile along the ranks, unless the ranks or the rows are fewer


def recipe_for(shape: tuple[int, int, int], itemsize: int, device: Device) -> Recipe:
    """From a contiguous `(outer, inner, k)` in the input to `(outer, k, inner)` in the values."""
    outer, inner, k = shape
    problem = Problem(shape, (0, 0, itemsize), order_for(np.dtype(f"u{itemsize}")), k)
    builder, tile = RecipeBuilder(problem, device, TUNING), TILE_BYTES // max(itemsize, 4)
    builder.set(inner=inner)
    along = min(power_above(k), max(SIDE, tile // power_above(inner)))
    across = tile // along
    blocks = outer * ceil_div(inner, across) * ceil_div(k, along)
    builder.launch("transposing/transpose", blocks, THREADS, ACROSS=across, ALONG=along)
    return builder.recipe()
