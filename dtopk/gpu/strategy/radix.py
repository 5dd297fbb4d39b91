"""Any k in any row: a sampled filter where that pays, the radix select, and a sort."""

import math

from dtopk.gpu import sampling
from dtopk.gpu.recipe import (
    MOST_DRAWS,
    MOST_THREADS,
    WARP,
    RecipeBuilder,
    ceil_div,
    clamp,
    power_above,
    power_below,
)
from dtopk.gpu.strategy import sorting
from dtopk.gpu.strategy.sizes import BINS_PER_THREAD, radix_shared_bytes

SAMPLE_THREADS = 256
# These repeat constants of the kernels, and size the memory that goes with them.
OUTBOX_BYTES = 1024
TALLY_WORDS = 6
MOST_HITS = 64  # the bits of the widest `Hits` in `kernels/radix/filter.cu`


def select(builder: RecipeBuilder, may_sample: bool = True) -> None:
    if builder.may_fall_short:
        builder.set(sorted=True)  # or padding would stand among the winners
    if may_sample and builder.has_large_input and builder.k <= builder.n:
        _sample(builder)
        _filter(builder)
    else:
        reserve_for_radix_select(builder)
        clear(builder)
    radix_select(builder)


def clear(builder: RecipeBuilder) -> None:
    builder.launch("radix/clear", ceil_div(builder.params.cleared_words, 1024), 256)


def _sample(builder: RecipeBuilder) -> None:
    tuning, rows, n, k = builder.tuning, builder.rows, builder.n, builder.k
    # This balances the cost of the draws against that of the candidates that they save.
    worthwhile = max(3 * math.sqrt(n) + 2 * math.cbrt(k * n), tuning.free_draws / rows)
    # A few hundred winners among the draws are enough.
    draws = power_below(max(min(worthwhile, 256 * n / k, n / 16), SAMPLE_THREADS))
    most = min(SAMPLE_THREADS * tuning.sample_groups, MOST_DRAWS)
    draws, entry = min(draws, most), builder.entry_bytes
    while True:
        # The filter sorts the groups, so they are as few as leaves most winners one to themselves.
        groups = clamp(power_above(8 * draws * k // n), 128, min(draws, tuning.sample_groups))
        groups = max(groups, draws // SAMPLE_THREADS)
        sample = n, k, groups, draws // groups, tuning.sigmas
        bracket = sampling.bracket(*sample, open_above=True)
        entries = sorting.workspace_entries(builder, bracket.capacity)
        if not (passed_on := sorting.takes_list(builder, bracket.capacity)):
            bracket = sampling.bracket(*sample)
        entries += groups + bracket.capacity + few_entries(builder) + 2 * TALLY_WORDS
        if builder.has_room_for(entries * entry) or 2 * draws > min(most, n // 16):
            break
        draws *= 2
    builder.set(filtered=True, passed_on=passed_on)
    builder.set(groups=groups, group_size=draws // groups, **bracket._asdict())
    reserve_for_radix_select(builder)
    builder.reserve(samples=groups * entry, brackets=2 * entry, candidates=bracket.capacity * entry)
    builder.launch("radix/sample", rows * draws // SAMPLE_THREADS, SAMPLE_THREADS)


def _filter(builder: RecipeBuilder) -> None:
    tuning, rows, n, groups = builder.tuning, builder.rows, builder.n, builder.params.groups
    # Few groups mean a small k: hits are rare, and a block is cheap to start.
    light = groups <= tuning.filter_threads
    threads = _threads_with_outboxes(builder, clamp(groups, tuning.filter_threads, MOST_THREADS))
    loads = min(tuning.filter_loads // (1 if light else 2), MOST_HITS // builder.vector)
    resident = builder.blocks_for(tuning.filter_residents, threads)
    at_once = resident * builder.device.multiprocessors
    # One wave if the rows share it out evenly enough, and otherwise so many that it hardly matters.
    per_row = at_once // rows if at_once % rows <= at_once // 8 else ceil_div(6 * at_once, rows)
    if light:
        per_row = max(per_row, n * builder.key_bytes // tuning.filter_block_bytes)
    per_row = clamp(per_row, 1, ceil_div(n, threads * loads * builder.vector))
    builder.set(blocks_per_row=per_row)
    shared_bytes = max(_outbox_bytes(threads), 2 * groups * builder.entry_bytes)
    builder.launch(
        "radix/filter", rows * per_row, threads, shared_bytes, LOADS=loads, BLOCKS=resident
    )


def _radix_shape(builder: RecipeBuilder) -> tuple[int, int]:
    """The blocks in a row's team, and their threads."""
    multiprocessors = builder.device.multiprocessors
    # A sample can mislead, and then the team has the whole row to go through.
    most = builder.params.windows or max(builder.n, builder.k)
    if builder.rows > multiprocessors:
        threads = power_above(most // 16)
    else:
        # Barriers are quicker in smaller blocks, so these grow only once every thread has work.
        per_block = (builder.params.capacity or most) * builder.rows // multiprocessors
        threads = min(power_above(most // 4), max(builder.tuning.team_threads, per_block // 4))
    threads = clamp(power_below(threads), WARP, builder.tuning.radix_threads)
    threads = _threads_with_outboxes(builder, threads)
    if most <= builder.tuning.few_entries:
        return 1, threads
    return clamp(multiprocessors // builder.rows, 1, ceil_div(most, 2 * threads)), threads


def reserve_for_radix_select(builder: RecipeBuilder) -> None:
    """Comes first, since the kernels before it clear its tallies and keep some winners."""
    team, threads = _radix_shape(builder)
    bins = BINS_PER_THREAD * threads
    passes = ceil_div(8 * builder.key_bytes + builder.slot_bits, bins.bit_length() - 1)
    words = TALLY_WORDS + (passes * bins if team > 1 else 0)
    reserve_tallies(builder, words)
    builder.reserve(doubtful=few_entries(builder) * builder.entry_bytes)
    if builder.params.sorted and not builder.params.passed_on:
        builder.reserve(winners=builder.k * builder.entry_bytes)
        builder.set(winner_room=builder.k)


def reserve_tallies(builder: RecipeBuilder, words: int) -> None:
    builder.reserve(tallies=words * builder.position_bytes)
    builder.set(tally_words=words, cleared=builder.params.tallies)
    builder.set(cleared_words=builder.rows * words)


def candidates_of(builder: RecipeBuilder) -> sorting.Source:
    """The list that a filter makes."""
    params = builder.params
    return sorting.Source(params.candidates, params.capacity, builder.k, params.capacity)


def radix_select(builder: RecipeBuilder) -> None:
    """Where a list is `passed_on` to the sort, it has work only in a row whose sample misled."""
    winners = sorting.Source.full(builder.params.winners, builder.k)
    if builder.params.passed_on:
        winners = candidates_of(builder)
    builder.set(winners=winners.offset, winner_room=winners.room)
    team, threads = _radix_shape(builder)
    builder.set(blocks_per_row=team)
    builder.launch(
        *("radix/radix_select", builder.rows * team, threads, _outbox_bytes(threads), team > 1),
        FEW=few_entries(builder),
        BLOCKS=builder.blocks_for(MOST_THREADS, threads),
    )
    if builder.params.sorted:
        sorting.write_best(builder, winners)


def few_entries(builder: RecipeBuilder) -> int:
    """Room for the entries in doubt, which is less where it would outweigh the result."""
    most = builder.tuning.few_entries
    if builder.rows <= builder.device.multiprocessors:
        return most
    return min(most, 512 if builder.entry_bytes > 8 else 1024)


def _outbox_bytes(threads: int) -> int:
    return 2 * OUTBOX_BYTES * threads // WARP


def _threads_with_outboxes(builder: RecipeBuilder, threads: int) -> int:
    """`threads`, or as many as the device has shared memory for."""
    while (
        _outbox_bytes(threads) + radix_shared_bytes(builder, threads) > builder.device.shared_bytes
    ):
        threads //= 2
    return threads
