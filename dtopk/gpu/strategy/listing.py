"""A large share of each row, or rows that lie side by side: a sampled bound, a list and a sort."""

import math
from typing import NamedTuple

from dtopk.gpu import sampling
from dtopk.gpu.recipe import MOST_THREADS, WARP, RecipeBuilder, ceil_div, power_below
from dtopk.gpu.strategy import radix, sorting

# These repeat constants of `kernels/listing/list_runs.cu`.
RUN = WARP
HITS_BYTES = 16  # or twice that with positions of 64 bits


class Sample(NamedTuple):
    groups: int
    group_size: int
    rank: int  # of the group whose best is the bound, or 0 if all entries are to be listed
    capacity: int  # very likely, no more entries of a row than this are listed


def try_list(builder: RecipeBuilder) -> bool:
    """Adds the listing and what follows it, unless the workspace has no room for the lists."""
    if builder.may_fall_short:
        return False
    samples = (_sample(builder, effort) for effort in (1, 2, 4))
    if not (sample := next((s for s in samples if _has_room(builder, s)), None)):
        return False

    entry, room = builder.entry_bytes, max(sample.capacity, sample.groups)
    in_a_block = sample.capacity <= sorting.block_capacity(builder)
    builder.set(capacity=sample.capacity, low_rank=sample.rank)
    if in_a_block:
        radix.reserve_tallies(builder, radix.TALLY_WORDS)
    else:
        builder.set(filtered=True, passed_on=sorting.takes_list(builder, sample.capacity))
        radix.reserve_for_radix_select(builder)
    builder.reserve(brackets=2 * entry, candidates=room * entry)
    if sample.rank:
        builder.set(samples=builder.params.candidates)
        source = sorting.Source.row(builder)
        sorting.sorted_sample(builder, source, sample.groups, sample.group_size, sample.rank)
    else:
        radix.clear(builder)
    _list_runs(builder)
    if in_a_block:
        sorting.write_best(builder, radix.candidates_of(builder))
    else:
        radix.radix_select(builder)
    return True


def _has_room(builder: RecipeBuilder, sample: Sample) -> bool:
    lists = max(sample.capacity, sample.groups) + sample.rank  # a list takes its sample's place
    others = sorting.workspace_entries(builder, sample.capacity) + 2 + radix.TALLY_WORDS
    if sample.capacity > sorting.block_capacity(builder):
        others += radix.few_entries(builder)
    return builder.has_room_for((lists + others) * builder.entry_bytes)


def _sample(builder: RecipeBuilder, effort: int) -> Sample:
    tuning, n, k = builder.tuning, builder.n, builder.k
    share = k / n
    # This balances the cost of the draws and their groups against the candidates that they save.
    scale = tuning.column_draws if builder.side_by_side else tuning.row_draws
    draws = min(effort * scale * math.cbrt(k * n) / (1 + tuning.group_cost * share), n / 4)
    # A group should seldom hold two winners, and a few long rows need many to fill the device.
    to_fill = builder.device.multiprocessors * MOST_THREADS // builder.rows
    groups = max(int(tuning.groups_per_winner * draws * share), to_fill, tuning.least_groups)
    groups = power_below(min(1.5 * groups, draws, sorting.block_capacity(builder) / 2))
    if groups < WARP:
        return Sample(0, 0, 0, n)
    group_size = max(min(round(draws / groups), n // (2 * k)), 1)
    # A block whose sample has misled reads its row again, which in a short one costs little.
    sigmas = tuning.short_sigmas if n <= tuning.short_list_n else tuning.sigmas
    bracket = sampling.bracket(n, k, groups, group_size, sigmas, open_above=True)
    if not bracket.low_rank or bracket.capacity > n * tuning.most_listed_share:
        return Sample(0, 0, 0, n)
    return Sample(groups, group_size, bracket.low_rank, min(bracket.capacity + RUN, n))


def _list_runs(builder: RecipeBuilder) -> None:
    tuning, threads = builder.tuning, builder.tuning.list_threads
    thread_bytes = HITS_BYTES * builder.position_bytes // 4 + (RUN + 1) * max(builder.key_bytes, 4)
    while threads * thread_bytes + 4096 > builder.device.shared_bytes:
        threads //= 2
    # Wide tiles read best, and long ones write longer stretches of each list.
    is_dense = builder.k >= builder.n * tuning.listed_share
    across = builder.columns_across(min(tuning.list_across >> is_dense, threads))
    turns = ceil_div(builder.n * across, RUN * threads)
    resident = builder.blocks_for(tuning.list_residents, threads)
    # A block loads each turn during the one before, but many short blocks share the work out best.
    to_fill = tuning.list_waves * resident * builder.device.multiprocessors
    slabs = max(
        ceil_div(to_fill, ceil_div(builder.rows, across)), ceil_div(turns, tuning.list_turns)
    )
    builder.set(turns=ceil_div(turns, slabs))
    slabs = ceil_div(turns, builder.params.turns)
    shape = across, slabs, threads, threads * thread_bytes
    builder.launch_columns("listing/list_runs", *shape, BLOCKS=resident)
