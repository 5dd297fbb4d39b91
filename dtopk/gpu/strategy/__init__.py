"""Chooses the kernels and their launch shapes, from the problem and the device alone."""

from dtopk.gpu.recipe import Problem, Recipe, RecipeBuilder
from dtopk.gpu.strategy import approximate, pruning, radix, segments, sieving
from dtopk.gpu.tuning import TUNING, Device, Tuning


def choose(problem: Problem, device: Device, tuning: Tuning = TUNING) -> Recipe:
    builder = RecipeBuilder(problem, device, tuning)
    if problem.windows:
        approximate.select(builder, problem.windows, problem.start, problem.k is not None)
    elif problem.segments:
        segments.select(builder, problem.segments)
    else:
        _exact(builder)
    return builder.recipe()


def _exact(builder: RecipeBuilder) -> None:
    tuning, k = builder.tuning, builder.k
    if builder.n <= tuning.short_n and k <= tuning.short_k:
        pruning.tournament(builder)
    elif k >= tuning.sieve_k and sieving.try_sieve(builder, k):
        return
    elif not pruning.try_block_per_row(builder):
        radix.select(builder)
