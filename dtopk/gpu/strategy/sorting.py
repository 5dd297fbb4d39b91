"""Sorts the best entries of rows or lists: in one block, or else by a sample sort."""

import math
from typing import NamedTuple

from dtopk.gpu.recipe import WARP, RecipeBuilder, ceil_div, clamp, power_above, round_up
from dtopk.gpu.strategy.sizes import distribution_bytes, radix_shared_bytes

DRAW_THREADS = 128
OWNED_GROUPS = 4  # as in `kernels/sorting/draw.cu`
LEAST_HELD = 4


class Source(NamedTuple):
    """A list for each row in the workspace, or with no `room` the row itself."""

    offset: int
    room: int
    least: int  # entries that it holds; if fewer than the most, the row's tally counts them
    most: int

    @classmethod
    def row(cls, builder: RecipeBuilder) -> "Source":
        return cls(0, 0, builder.n, builder.n)

    @classmethod
    def full(cls, offset: int, length: int) -> "Source":
        return cls(offset, length, length, length)

    def fields(self) -> dict[str, int]:
        length = self.most if self.least == self.most else 0
        return {"source": self.offset, "source_room": self.room, "source_length": length}


def block_capacity(builder: RecipeBuilder) -> int:
    """The most entries that one block sorts."""
    held = _held(builder, builder.tuning.sort_held)
    return _most_threads(builder, builder.tuning.sort_threads, held) * held


def takes_list(builder: RecipeBuilder, length: int) -> bool:
    """Whether a sort should take a list of k to `length` entries as it is, and drop the surplus."""
    is_mostly_wanted = length <= builder.tuning.most_surplus * builder.k
    return bool(builder.params.sorted) and (is_mostly_wanted or length <= block_capacity(builder))


def workspace_entries(builder: RecipeBuilder, length: int) -> int:
    """About the most that follows a row's list of this length, for sorting its best k."""
    if not builder.params.sorted:
        return 0
    if not takes_list(builder, length):
        return builder.k + workspace_entries(builder, builder.k)
    if length <= block_capacity(builder):
        return 0
    bucket = builder.tuning.bucket_threads * _held(builder, builder.tuning.bucket_held)
    return int(3.5 * builder.k) + 3 * bucket + length // 8


def write_best(builder: RecipeBuilder, source: Source) -> None:
    """Makes the result of the best k. Unless it is to be sorted, the source must fit in a block."""
    _sort(builder, source, builder.k, to_list=False)


def sorted_sample(
    builder: RecipeBuilder, source: Source, groups: int, group_size: int, wanted: int
) -> None:
    """Draws into `samples`, and sorts the best `wanted` into `splitters`. It clears `cleared`."""
    assert 2 * groups * group_size <= source.least, "two draws must never meet"
    across = builder.columns_across(WARP) if not source.room else 1
    share = ((1 << 64) - 1) // (groups * group_size)
    builder.set(groups=groups, group_size=group_size, stratum_share=share, **source.fields())
    slabs = ceil_div(groups * across, OWNED_GROUPS * DRAW_THREADS)
    builder.launch_columns("sorting/draw", across, slabs, DRAW_THREADS, FROM_ROW=not source.room)
    _sort(builder, Source.full(builder.params.samples, groups), wanted, to_list=True)
    builder.set(splitters=builder.params.ranked, splitter_room=wanted)


def _sort(builder: RecipeBuilder, source: Source, wanted: int, to_list: bool) -> None:
    tuning = builder.tuning
    if source.most <= block_capacity(builder):
        buckets, held = 1, _held(builder, tuning.sort_held)
        threads = max(power_above(ceil_div(source.most, held)), WARP)
        if builder.rows <= builder.device.multiprocessors:  # then only latency counts
            threads = _most_threads(builder, min(2 * threads, tuning.sort_threads), held)
        held = max(ceil_div(source.most, threads), LEAST_HELD)
    else:
        held = _held(builder, tuning.bucket_held)
        threads, mean = tuning.bucket_threads, tuning.bucket_filling * held
        if wanted > tuning.few_buckets * threads * mean:
            threads *= 2
        threads = _most_threads(builder, threads, held)
        buckets = _partition(builder, source, wanted, int(threads * mean))
    if to_list:
        builder.reserve(ranked=wanted * builder.entry_bytes)
    builder.set(wanted=wanted, finest_buckets=buckets, **source.fields())
    builder.launch(
        *("sorting/sort_buckets", builder.rows * buckets, threads),
        distribution_bytes(threads * held, builder.entry_bytes),
        starts_early=builder.may_start_early,
        # The keys in a bucket, or in the tail of a row, are spread evenly enough.
        EQUALISED=buckets == 1 and (to_list or source.most >= builder.n * tuning.equalised_share),
        BUCKETS=buckets > 1,
        TO_LIST=to_list,
        HELD=held,
        BLOCKS=builder.blocks_for(tuning.sort_residents, threads),
    )


def _partition(builder: RecipeBuilder, source: Source, wanted: int, mean: int) -> int:
    """Deals the best of the source into buckets of about `mean` entries. Returns how many."""
    tuning, each = builder.tuning, builder.tuning.draws_per_bucket
    draws = round_up(ceil_div(source.most * each, mean), OWNED_GROUPS)
    # The kernel rounds the draws of a bucket down, which leaves it up to one short.
    reach = _with_margin(builder, wanted, wanted * each / mean) * each / (each - 1)
    finest = max(math.ceil(min(reach / mean, draws / (each - 1))), 2)
    levels = max(ceil_div((finest - 1).bit_length(), tuning.most_fanout.bit_length() - 1), 1)
    fanout = 1 << ceil_div((finest - 1).bit_length(), levels)
    counts = [ceil_div(finest, fanout**level) for level in range(levels)]

    words = 1 + sum(counts)
    builder.reserve(bucket_counters=words * builder.position_bytes)
    counters = builder.params.bucket_counters
    builder.set(cleared=counters, cleared_words=builder.rows * words)
    builder.reserve(samples=draws * builder.entry_bytes)
    deepest = finest * (mean * draws // source.least + 1)
    sorted_sample(builder, source, draws, 1, min(deepest + 1, draws))

    builder.set(bucket_counters=counters, counter_words=words, fanout=fanout, **source.fields())
    builder.set(finest_buckets=finest, bucket_times_draws=mean * draws)
    parents, parent_room = 1, source.most
    for level in reversed(range(levels)):
        joined = fanout**level
        room = round_up(min(_with_margin(builder, joined * mean, joined * each), source.most), 16)
        builder.set(parents=builder.params.buckets, parent_room=parent_room)
        builder.reserve(buckets=counts[level] * room * builder.entry_bytes)
        builder.set(bucket_count=counts[level], bucket_room=room)
        builder.set(finest_per_bucket=joined, finer_buckets=sum(counts[:level]))
        _deal_tiles(builder, parents, parent_room)
        parents, parent_room = counts[level], room
    return finest


def _deal_tiles(builder: RecipeBuilder, parents: int, parent_room: int) -> None:
    tuning, entry, fanout = builder.tuning, builder.entry_bytes, builder.params.fanout
    # A tile should have a few sectors for each bucket.
    threads = clamp(4 * fanout, *tuning.partition_threads)
    for_buckets = fanout * (entry + 12) + 4 * WARP + 16
    room = builder.device.shared_bytes - for_buckets - 1024
    held = min(_held(builder, tuning.partition_held), room // (threads * (entry + 2)))
    tiles = ceil_div(parent_room, threads * held)
    builder.set(blocks_per_row=tiles)
    builder.launch(
        *("sorting/partition", builder.rows * parents * tiles, threads),
        threads * held * (entry + 2) + for_buckets,
        starts_early=builder.may_start_early,
        HELD=held,
        FANOUT=fanout,
        BLOCKS=builder.blocks_for(tuning.partition_residents, threads),
    )


def _with_margin(builder: RecipeBuilder, entries: int, draws: float) -> int:
    """The most that so many draws all but certainly stand for, where `entries` are expected."""
    return math.ceil(entries * (1 + builder.tuning.sort_sigmas / (2 * math.sqrt(draws))) ** 2)


def _held(builder: RecipeBuilder, of_eight_bytes: int) -> int:
    """The entries that a thread has registers for."""
    return of_eight_bytes * 8 // max(builder.entry_bytes, 8)


def _most_threads(builder: RecipeBuilder, threads: int, held: int) -> int:
    """`threads`, or as many as the device has shared memory for."""
    needed = distribution_bytes(threads * held, builder.entry_bytes)
    fits = needed + radix_shared_bytes(builder, threads) <= builder.device.shared_bytes
    return threads if fits else _most_threads(builder, threads // 2, held)
