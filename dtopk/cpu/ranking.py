"""Ranks candidates: a few by counting, many by a radix sort that stops at the k-th.

Both are stable, so candidates that arrive in the order of their positions need no rule for ties.
"""

from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.cpu.compiling import Key, Pointer, inlined, routine, scratch
from dtopk.cpu.vectors import (
    LANES,
    advance,
    aligned,
    bit_length,
    distance,
    load,
    move,
    prefetch,
    repeat,
    store,
    tally_below,
)

FEW = 96  # counting takes quadratic time, and is still the quicker up to here
RUN = 2 * LANES  # neighbouring buckets are counted together, up to this many entries
DIGIT_BITS = 11
_BUCKETS = 1 << DIGIT_BITS
# A split leaves at most one range for each value of its digit, and uses up those bits of the key.
_MOST_PENDING = -(-64 // DIGIT_BITS) * _BUCKETS


class Entries(NamedTuple):
    keys: Pointer
    positions: Pointer


class Space(NamedTuple):
    """Where candidates are ranked: they go from `keys` and `positions` to the `ranked` pair."""

    keys: Pointer
    positions: Pointer
    ranked_keys: Pointer
    ranked_positions: Pointer
    greater: Pointer  # for each of a few keys, how many are greater
    ends: Pointer  # where each bucket ends
    pending: Pointer  # a stack of the ranges that are still to be ranked


def allocate(capacity: int, dtype: Any) -> tuple[Array, ...]:
    """The arrays behind a `Space` for `capacity` candidates."""
    size = capacity + LANES  # a vector may reach past the last
    pairs = [scratch(size, kind) for kind in (dtype, np.int64, dtype, np.int64)]
    pending = min(_MOST_PENDING, size // 2)  # the ranges are disjoint, and hold two entries or more
    return *pairs, scratch(2 * FEW, np.int32), scratch(_BUCKETS + 2 * pending, np.int64)


@inlined
def space_in(arrays: tuple[Array, ...]) -> Space:
    keys, positions, ranked_keys, ranked_positions, greater, ranges = arrays
    return Space(
        aligned(keys),
        aligned(positions),
        aligned(ranked_keys),
        aligned(ranked_positions),
        aligned(greater),
        aligned(ranges),
        advance(aligned(ranges), _BUCKETS),
    )


@inlined
def count_greater(keys: Pointer, count: int, first: int) -> Any:
    """For the vector of keys at `first`, how many of all `count` keys are greater."""
    mine, greater = load(keys, first), repeat(np.int32(0))
    for other in range(count):
        greater = tally_below(greater, mine, keys[other])
    return greater


@inlined
def _rank_few(source: Entries, target: Entries, count: int, greater: Pointer) -> None:
    """Sorts at most `FEW` entries, without a branch that depends on them."""
    for first in range(0, count, LANES):
        store(greater, first, count_greater(source.keys, count, first))
        store(greater, FEW + first, 0)
    for entry in range(count):
        # Equal keys have equal counts, and the second half of `greater` lines them up.
        ahead = greater[entry]
        equal = greater[FEW + ahead]
        greater[FEW + ahead] = equal + 1
        target.keys[ahead + equal] = source.keys[entry]
        target.positions[ahead + equal] = source.positions[entry]


@routine
def _deal(
    source: Entries, target: Entries, count: int, top: Key, shift: int, width: int, ends: Pointer
) -> None:
    """Deals entries into buckets by a digit of their distance from the `top` key.

    The digit is the `width` bits above the lowest `shift`. `ends` learns where each bucket ends.
    """
    mask = (1 << width) - 1
    for bucket in range(mask + 1):
        ends[bucket] = 0
    for entry in range(count):
        ends[distance(top, source.keys[entry]) >> shift & mask] += 1
    filled = 0
    for bucket in range(mask + 1):
        ends[bucket], filled = filled, filled + ends[bucket]
    for entry in range(count):
        key = source.keys[entry]
        digit = distance(top, key) >> shift & mask
        place = ends[digit]
        ends[digit] = place + 1
        # The processor cannot follow thousands of buckets by itself, so it would stall whenever one
        # begins a new cache line. A vector of positions already reaches into the next line.
        prefetch(target.keys, place + LANES // 2)
        prefetch(target.positions, place)
        target.keys[place], target.positions[place] = key, source.positions[entry]


@routine
def _copy(source: Entries, target: Entries, count: int) -> None:
    move(target.keys, source.keys, count)
    move(target.positions, source.positions, count)


@routine
def rank(space: Space, count: int, k: int, settled: int) -> None:
    """Puts the best `k` of `count` candidates first, and sorts those from place `settled` on.

    So `settled` is 0 to sort, `k` only to select, and `k - 1` to also learn the k-th key.
    """
    # After the first split, every range lies at home, in the ranked pair. All share the start of
    # the other pair as their spare room, which therefore stays in cache.
    spare, pending, ends = Entries(space.keys, space.positions), space.pending, space.ends
    pending[0], pending[1] = 0, count
    depth = 2
    while depth:
        depth -= 2
        start, size = pending[depth], pending[depth + 1]
        home = Entries(advance(space.ranked_keys, start), advance(space.ranked_positions, start))
        is_home = size < count
        if size <= FEW:
            if is_home:
                _copy(home, spare, size)
            _rank_few(spare, home, size, space.greater)
            continue
        keys = home.keys if is_home else spare.keys
        low = top = keys[0]
        for entry in range(size):
            low, top = min(low, keys[entry]), max(top, keys[entry])
        bits, width = bit_length(distance(top, low)), min(bit_length(size) - 1, DIGIT_BITS)
        first, last = max(settled - start, 0), min(k - start, size)

        if bits == 0 or (width < bits <= 2 * width and 2 * (last - first) >= size):
            # To take the lower of two digits first sorts the range, with no bucket left to visit.
            if not is_home:
                _copy(spare, home, size)
            if bits:
                _deal(home, spare, size, top, 0, bits // 2, ends)
                _deal(spare, home, size, top, bits // 2, bits - bits // 2, ends)
            continue
        if is_home:
            _copy(home, spare, size)
        shift = max(bits - width, 0)
        _deal(spare, home, size, top, shift, bits - shift, ends)
        begin, buckets = 0, 1 << width if shift else 0
        for bucket in range(buckets):
            end = ends[bucket]
            if end > first:
                if begin >= last:
                    break
                if bucket + 1 < buckets and ends[bucket + 1] - begin <= RUN:
                    continue
                if end - begin > 1:
                    pending[depth], pending[depth + 1] = start + begin, end - begin
                    depth += 2
            begin = end


@inlined
def kth_key(space: Space, count: int, k: int) -> Key:
    rank(space, count, k, k - 1)
    return space.ranked_keys[k - 1]


@inlined
def take_back(space: Space, count: int) -> None:
    """Makes candidates again of the best `count` that have been ranked."""
    move(space.keys, space.ranked_keys, count)
    move(space.positions, space.ranked_positions, count)
