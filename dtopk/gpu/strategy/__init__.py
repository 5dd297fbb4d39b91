"""Chooses the kernels and their launch shapes, from the problem and the device alone."""

import math

from dtopk.gpu.recipe import Problem, Recipe, RecipeBuilder, clamp
from dtopk.gpu.strategy import (
    approximate,
    binning,
    listing,
    pruning,
    radix,
    segments,
    sieving,
    softmax,
    sorting,
    streaming,
    tournaments,
)
from dtopk.gpu.tuning import TUNING, Device, Tuning


def choose(problem: Problem, device: Device, tuning: Tuning = TUNING) -> Recipe:
    builder = RecipeBuilder(problem, device, tuning)
    if problem.windows:
        approximate.select(builder, problem.windows, problem.start, problem.k is not None)
    elif problem.segments:
        segments.select(builder, problem.segments)
    elif not any(attempt(builder) for attempt in _EXACT):
        radix.select(builder)
    if problem.temperature:
        softmax.normalise(builder)
    return builder.recipe()


def _try_bins(builder: RecipeBuilder) -> bool:
    return not _prunes_for_softmax(builder) and binning.try_bins(builder)


def _prunes_for_softmax(builder: RecipeBuilder) -> bool:
    """Pruning sums the exponentials in its own read, which keeps it ahead up to a large k."""
    return bool(builder.mantissa_bits) and builder.k < builder.tuning.softmax_k


def _try_columns(builder: RecipeBuilder) -> bool:
    # Pruning reads k spans again, and in a column each of their elements costs a whole sector.
    least = clamp(math.isqrt(builder.n // builder.tuning.column_n), *builder.tuning.column_ks)
    return builder.side_by_side and builder.k >= least and listing.try_list(builder)


def _try_whole_rows_in_a_block(builder: RecipeBuilder) -> bool:
    tuning, n = builder.tuning, builder.n
    if builder.strided or builder.may_fall_short or n > sorting.block_capacity(builder):
        return False
    if is_worthwhile := n <= tuning.whole_n or builder.k >= n * tuning.whole_share:
        sorting.write_best(builder, sorting.Source.row(builder))
    return is_worthwhile


def _try_sieve(builder: RecipeBuilder) -> bool:
    tuning, k = builder.tuning, builder.k
    least = tuning.sieve_k
    if builder.rows > builder.device.multiprocessors:
        least = min(least, max(builder.n // tuning.sieve_n_per_k, tuning.least_sieve_k))
    return k >= least and not _prunes_for_softmax(builder) and sieving.try_sieve(builder, k)


def _try_large_share(builder: RecipeBuilder) -> bool:
    """Sorts the rows as they are, or lists their best first."""
    tuning, share = builder.tuning, builder.k / builder.n
    if builder.side_by_side:
        return listing.try_list(builder)
    if builder.may_fall_short or not builder.params.sorted or share < tuning.listed_share:
        return False
    if share < tuning.unlisted_share:
        return builder.has_large_input and listing.try_list(builder)
    sorting.write_best(builder, sorting.Source.row(builder))
    return True


# Each adds its launches if it suits the problem. The radix select takes whatever they leave.
_EXACT = (
    streaming.try_streams,
    tournaments.try_trees,
    _try_bins,
    tournaments.try_lanes,
    _try_columns,
    _try_whole_rows_in_a_block,
    _try_sieve,
    pruning.try_block_per_row,
    _try_large_share,
)
