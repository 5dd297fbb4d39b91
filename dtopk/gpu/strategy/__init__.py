"""Chooses the kernels and their launch shapes, from the problem and the device alone."""

from dtopk.gpu.recipe import Problem, Recipe, RecipeBuilder
from dtopk.gpu.strategy import approximate, pruning, radix, segments, sieving
from dtopk.gpu.tuning import TUNING, Device, Tuning


def choose(problem: Problem, device: Device, tuning: Tuning = TUNING) -> Recipe:
    builder = RecipeBuilder(problem, device, tuning)
    if problem.windows:
        approximate.deal(builder, problem.windows, problem.start, aggregate=problem.k is not None)
    elif problem.segments:
        segments.select(builder, problem.segments)
    else:
        _exact(builder)
    return builder.recipe()


def _exact(builder: RecipeBuilder) -> None:
    if builder.n <= builder.tuning.short_n and builder.k <= builder.tuning.short_k:
        pruning.tournament(builder)
    elif not sieving.try_sieve(builder) and not pruning.try_block_per_row(builder):
        radix.select(builder)
