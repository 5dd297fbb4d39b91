"""Finds the entries at given ranks of whole rows.

A sample gives two keys between which all the ranks very likely lie. One pass lists the keys between
them and counts those above, and the list is then split by its leading digits, only where a rank is.
"""

import math
from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.core.order import Order
from dtopk.core.ranks import Picked, Ranks
from dtopk.cpu import tiles
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel, routine, scratch
from dtopk.cpu.keys import Constants, clamp, constants_of
from dtopk.cpu.ranks import reading
from dtopk.cpu.ranks.reading import GROUP, above, below, flags_address, read_group
from dtopk.cpu.vectors import (
    LANES,
    advance,
    aligned,
    count_bits,
    greatest,
    least,
    load,
    lowest_bit,
    maximum,
    minimum,
    pointer_at,
    pointer_to,
    repeat,
    row_at,
    to_bits,
    to_keys,
)

BINS = 2048
FEW = 12  # keys that are sorted by insertion
SAMPLED_N = 512  # shorter rows are listed whole
SIGMAS = 3.0  # the margin of the bracket; a row that it misses is read again


class Wanted(NamedTuple):
    """`Ranks` as a kernel takes them."""

    shares: Array
    offsets: Array
    less: float
    back: float
    per_place: int
    least: Key
    indexed: bool


class Work(NamedTuple):
    """Working memory. The lists are as long as a row, but pages that stay unused cost nothing."""

    lists: Array
    group: Array
    counts: Array
    ranks: Array  # and after them, the bounds of the part of the list in which each one lies


def pick(rows: Array, where: Array | None, order: Order, ranks: Ranks) -> Picked:
    (*batch, n), constants = rows.shape, constants_of(order)
    key = type(constants.lowest)
    least_key = key(ranks.least_key(order) + int(constants.lowest))
    terms = np.array(ranks.shares), np.array(ranks.offsets), ranks.less, ranks.back
    wanted = Wanted(*terms, 1 + ranks.paired, least_key, ranks.indexed)
    bits, counts = np.empty((*batch, ranks.length), key), np.empty(batch, np.int64)
    positions = np.empty((*batch, ranks.length * ranks.indexed), np.int64)

    def work(block: tuple[slice, slice]) -> None:
        tile, flags = reading.tile_of(rows, where, block)
        lists, group = scratch(2 * n + GROUP, key), scratch(GROUP, key)
        memory = Work(
            lists, group, np.empty(2 * BINS + 2, np.int64), np.empty(3 * ranks.length + 6, np.int64)
        )
        out = (array[block].reshape(-1) for array in (bits, positions, counts))
        _pick(tile, reading.describe(flags), constants, wanted, memory, *out)

    reading.for_each_tile(work, tiles.signed(rows))
    return Picked(bits.view(order.unsigned), positions if ranks.indexed else None, counts)


@kernel
def _pick(
    rows: Array,
    described: Array,
    order: Constants,
    wanted: Wanted,
    work: Work,
    bits: Array,
    positions: Array,
    counts: Array,
) -> None:
    outers, inners, n = rows.shape
    length, ranks = len(wanted.shares) * wanted.per_place, pointer_to(work.ranks)
    for number in range(outers * inners):
        row = row_at(rows, number // inners, number % inners)
        flags = flags_address(described, number // inners, number % inners)
        found = advance(pointer_to(bits), number * length)
        low, high = wanted.least, order.ceiling
        if n >= SAMPLED_N:
            low, high = _bracket(row, flags, n, order, wanted, work)
        while True:
            count, better, listed = _list(row, flags, n, order, wanted.least, low, high, work)
            if count == 0 or _place(wanted, count, better, listed, ranks):
                break
            low, high = wanted.least, order.ceiling
        counts[number] = count
        if count:
            _select(work, n, listed, length, found)
        for i in range(length):
            position = -1
            if count and wanted.indexed:
                position = _locate(row, flags, n, order, found[i], ranks[i], work)
                found[i] = row[position]
            else:
                found[i] = to_bits(found[i], order) if count else order.padding
            if wanted.indexed:
                positions[number * length + i] = position


@routine
def _bracket(
    row: Pointer, flags: int, n: int, order: Constants, wanted: Wanted, work: Work
) -> tuple[Key, Key]:
    keys, shown = aligned(work.lists), pointer_at(flags, np.int8(0))
    step = int(n ** (1 / 3))
    draws, drawn, state = n // step, 0, np.uint32(n)
    for draw in range(draws):
        state = np.uint32(state * np.uint32(1664525) + np.uint32(1013904223))
        at = draw * step + (np.int64(state) * step >> 32)
        key = clamp(to_keys(row[at], order), order)
        keys[drawn] = key
        drawn += (key >= wanted.least) & (flags == 0 or shown[at] != 0)

    first, last = float(drawn), -1.0
    for i in range(len(wanted.shares)):
        share, fixed = wanted.shares[i], min(max(wanted.offsets[i] / step, 0.0), draws)
        variance = drawn * share * (1 - share) + fixed * (1 - fixed / draws)
        place, margin = min(drawn * share + fixed, drawn), SIGMAS * math.sqrt(variance) + 2
        first, last = min(first, place - margin), max(last, place + margin)
    if last - first > 0.7 * drawn:
        return wanted.least, order.ceiling
    ranks, ends = pointer_to(work.ranks), aligned(work.group)
    ranks[0], ranks[1] = max(int(first), 0), min(int(last), drawn - 1)
    _select(work, n, drawn, 2, ends)
    return ends[1] if last < drawn else wanted.least, ends[0] if first >= 0 else order.ceiling


@routine
def _list(
    row: Pointer, flags: int, n: int, order: Constants, floor: Key, low: Key, high: Key, work: Work
) -> tuple[int, int, int]:
    """Lists the keys from `low` to `high`. Returns how many count, are better, and are listed."""
    keys, group, shown = aligned(work.lists), aligned(work.group), pointer_at(flags, np.int8(0))
    count = better = listed = 0
    for at in range(0, n, GROUP):
        competing = read_group(row, shown, flags != 0, at, n, order, group)
        over = above(group, high)
        count += count_bits(competing & ~below(group, floor))
        better += count_bits(over)
        inside = competing & ~(over | below(group, low))
        while inside:
            keys[listed] = group[lowest_bit(inside)]
            listed += 1
            inside &= inside - 1
    return count, better, listed


@inlined
def _place(wanted: Wanted, count: int, better: int, listed: int, ranks: Pointer) -> bool:
    """Writes the ranks within the list, and says whether it holds them all."""
    holds = True
    for i in range(len(wanted.shares)):
        place = (count - wanted.less) * wanted.shares[i] + wanted.offsets[i] - wanted.back
        for side in range(wanted.per_place):
            rank = min(max(math.floor(place) + side, 0), count - 1) - better
            ranks[i * wanted.per_place + side] = rank
            holds &= 0 <= rank < listed
    return holds


@routine
def _select(work: Work, n: int, listed: int, length: int, found: Pointer) -> None:
    """Finds the key at each of the ranks, and leaves its rank among equal keys in their place.

    A part of the list is split into the other half of `work.lists`, where each bin goes to the
    place that it would have after a sort. So parts never overlap, and ranks need no adjusting.
    """
    lists, ranks = aligned(work.lists), pointer_to(work.ranks)
    starts, ends = advance(ranks, length), advance(ranks, 2 * length)  # an end of 0 means found
    for i in range(length):
        starts[i], ends[i] = 0, listed
    for i in range(length):
        while ends[i]:
            start, end = starts[i], ends[i]
            half = n if start >= n else 0
            part, size = advance(lists, start), end - start
            if size <= FEW:
                _sort(part, size)
            else:
                low, high = _extremes(part, size)
                if low != high:
                    _split(work, n, i, length, low, high)
                    continue
            for other in range(i, length):
                if starts[other] == start and ends[other] == end:
                    at = ranks[other] + half - start
                    first = at if size <= FEW else 0
                    while first and part[first - 1] == part[at]:
                        first -= 1
                    found[other], ranks[other], ends[other] = part[at], at - first, 0


@inlined
def _split(work: Work, n: int, i: int, length: int, low: Key, high: Key) -> None:
    """Splits the part that holds rank `i`, and moves only the bins that hold a rank."""
    lists, ranks, bounds = aligned(work.lists), pointer_to(work.ranks), pointer_to(work.counts)
    starts, ends = advance(ranks, length), advance(ranks, 2 * length)
    cursors = advance(bounds, BINS + 1)
    start, end = starts[i], ends[i]
    half = n if start >= n else 0
    width, shift = _distance(high, low), np.uint64(0)
    while width >> shift >= np.uint64(min(BINS, end - start)):
        shift += np.uint64(1)
    bins = np.int64(width >> shift) + 1

    for number in range(bins):
        bounds[number + 1], cursors[number] = 0, -1
    for at in range(start, end):
        bounds[np.int64(_distance(high, lists[at]) >> shift) + 1] += 1
    bounds[0] = start - half
    for number in range(bins):
        bounds[number + 1] += bounds[number]

    for other in range(i, length):
        if starts[other] == start and ends[other] == end:
            number, size = 0, bins
            while size > 1:
                number += (size // 2) * (bounds[number + size // 2] <= ranks[other])
                size -= size // 2
            starts[other], ends[other] = bounds[number] + n - half, bounds[number + 1] + n - half
            cursors[number] = starts[other]
    for at in range(start, end):
        number = int(np.int64(_distance(high, lists[at]) >> shift))
        if cursors[number] >= 0:
            lists[cursors[number]] = lists[at]
            cursors[number] += 1


@inlined
def _distance(high: Key, low: Key) -> np.uint64:
    return np.uint64(np.int64(high) - np.int64(low))


@inlined
def _extremes(keys: Pointer, size: int) -> tuple[Key, Key]:
    lows = highs = repeat(keys[0])
    for at in range(0, size - LANES + 1, LANES):
        lows, highs = minimum(lows, load(keys, at)), maximum(highs, load(keys, at))
    low, high = least(lows), greatest(highs)
    for at in range(size - size % LANES, size):
        low, high = minimum(low, keys[at]), maximum(high, keys[at])
    return low, high


@inlined
def _sort(keys: Pointer, size: int) -> None:
    """An insertion sort without branches, which short random lists would mispredict."""
    for end in range(1, size):
        key = keys[end]
        for at in range(end):
            keys[at], key = maximum(keys[at], key), minimum(keys[at], key)
        keys[end] = key


@routine
def _locate(
    row: Pointer, flags: int, n: int, order: Constants, key: Key, earlier: int, work: Work
) -> int:
    """The position of the entry with `key` that has so many `earlier` ones."""
    group, shown = aligned(work.group), pointer_at(flags, np.int8(0))
    for at in range(0, n, GROUP):
        equal = read_group(row, shown, flags != 0, at, n, order, group)
        equal &= ~(above(group, key) | below(group, key))
        if earlier < count_bits(equal):
            for _ in range(earlier):
                equal &= equal - 1
            position: int = at + lowest_bit(equal)
            return position
        earlier -= count_bits(equal)
    return 0  # another thread has changed the row
