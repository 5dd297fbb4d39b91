"""Ranks candidates: a few by counting, many by a radix sort that stops at the k-th.

Both are stable, so candidates that arrive in the order of their positions need no rule for ties.
"""

from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.cpu.compiling import Key, Pointer, inlined, routine, scratch
from dtopk.cpu.vectors import LANES, advance, aligned, load, repeat, store, tally_below

FEW = 96  # counting takes quadratic time, and is still the quicker up to here
RUN = 2 * LANES  # neighbouring buckets are counted together, up to this many entries
DIGIT_BITS = 11
_BUCKETS = 1 << DIGIT_BITS
# A split leaves at most one range for each value of its digit, and uses up those bits of the key.
_MOST_PENDING = -(-64 // DIGIT_BITS) * _BUCKETS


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
def count_greater(keys: Pointer, start: int, stop: int, first: int) -> Any:
    """For the vector of keys at `first`, how many keys of `[start, stop)` are greater."""
    mine, greater = load(keys, first), repeat(np.int32(0))
    for other in range(start, stop):
        greater = tally_below(greater, mine, keys[other])
    return greater


@inlined
def rank_few(space: Space, start: int, stop: int) -> None:
    """Sorts at most `FEW` candidates, without a branch that depends on them."""
    greater = space.greater
    for first in range(0, stop - start, LANES):
        store(greater, first, count_greater(space.keys, start, stop, start + first))
        store(greater, FEW + first, 0)
    for entry in range(start, stop):
        # Equal keys have equal counts, and the second half of `greater` lines them up.
        ahead = greater[entry - start]
        equal = greater[FEW + ahead]
        greater[FEW + ahead] = equal + 1
        space.ranked_keys[start + ahead + equal] = space.keys[entry]
        space.ranked_positions[start + ahead + equal] = space.positions[entry]


@routine
def _split(space: Space, start: int, stop: int) -> int:
    """Deals a range into buckets by the leading bits in which its keys differ.

    Returns the number of buckets, or 0 if that has left them sorted.
    """
    keys, ends = space.keys, space.ends
    low = high = keys[start]
    for entry in range(start, stop):
        low, high = min(low, keys[entry]), max(high, keys[entry])
    top, spread = np.uint64(high), np.uint64(high) - np.uint64(low)
    shift = np.uint64(0)
    while spread >> shift >= np.uint64(min((stop - start) // 2, _BUCKETS)):
        shift += np.uint64(1)
    buckets = np.int64(spread >> shift) + 1

    for bucket in range(buckets):
        ends[bucket] = 0
    for entry in range(start, stop):
        ends[(top - np.uint64(keys[entry])) >> shift] += 1
    filled = start
    for bucket in range(buckets):
        ends[bucket], filled = filled, filled + ends[bucket]
    for entry in range(start, stop):
        key = keys[entry]
        digit = (top - np.uint64(key)) >> shift
        place = ends[digit]
        ends[digit] = place + 1
        space.ranked_keys[place], space.ranked_positions[place] = key, space.positions[entry]
    return buckets if shift else 0  # type: ignore[return-value]


@inlined
def take_back(space: Space, start: int, stop: int) -> None:
    """Makes candidates again of a range that has been ranked."""
    for entry in range(start, stop):
        space.keys[entry] = space.ranked_keys[entry]
        space.positions[entry] = space.ranked_positions[entry]


@routine
def rank(space: Space, count: int, k: int, settled: int) -> None:
    """Puts the best `k` of `count` candidates first, and sorts those from place `settled` on.

    So `settled` is 0 to sort, `k` only to select, and `k - 1` to also learn the k-th key.
    """
    pending = space.pending
    pending[0], pending[1] = 0, count
    depth = 2
    while depth:
        depth -= 2
        start, stop = pending[depth], pending[depth + 1]
        if stop - start <= FEW:
            rank_few(space, start, stop)
            continue
        buckets = _split(space, start, stop)
        for bucket in range(buckets):
            end = space.ends[bucket]
            if bucket + 1 < buckets and space.ends[bucket + 1] - start <= RUN:
                continue
            if end > settled and end - start > 1:
                take_back(space, start, end)
                pending[depth], pending[depth + 1] = start, end
                depth += 2
            start = end
            if start >= k:
                break


@inlined
def kth_key(space: Space, count: int, k: int) -> Key:
    rank(space, count, k, k - 1)
    return space.ranked_keys[k - 1]
