"""Chooses the kernels and their launch shapes, from the problem and the device alone."""

from dtopk.gpu.recipe import Problem, Recipe, RecipeBuilder
from dtopk.gpu.strategy import approximate, pruning, radix, segments, sieving, softmax
from dtopk.gpu.tuning import TUNING, Device, Tuning


def choose(problem: Problem, device: Device, tuning: Tuning = TUNING) -> Recipe:
    builder = RecipeBuilder(problem, device, tuning)
    if problem.windows:
        approximate.select(builder, problem.windows, problem.start, problem.k is not None)
    elif problem.segments:
        segments.select(builder, problem.segments)
    else:
        _exact(builder)
    if problem.temperature:
        softmax.normalise(builder)
    return builder.recipe()


def _exact(builder: RecipeBuilder) -> None:
    tuning, k = builder.tuning, builder.k
    if builder.n <= tuning.short_n and k <= tuning.short_k:
        pruning.tournament(builder)
    elif not _try_in_a_block(builder):
        radix.select(builder)


def _try_in_a_block(builder: RecipeBuilder) -> bool:
    # Pruning sums a softmax's exponentials in its own read, and so stays ahead for longer.
    least = builder.tuning.softmax_sieve_k if builder.mantissa_bits else builder.tuning.sieve_k
    sieved = builder.k >= least and sieving.try_sieve(builder, builder.k)
    return sieved or pruning.try_block_per_row(builder)
