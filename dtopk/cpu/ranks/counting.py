"""Counts the entries of one chunk into the bins of each row's intervals."""

import numpy as np

from dtopk.arrays import Array
from dtopk.core.order import Order
from dtopk.core.ranks import Intervals, Tally
from dtopk.cpu import tiles
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel, scratch
from dtopk.cpu.integers import Integers, integer_at
from dtopk.cpu.keys import Constants, constants_of
from dtopk.cpu.ranks import reading
from dtopk.cpu.ranks.reading import GROUP, above, below, flags_address, read_group
from dtopk.cpu.vectors import (
    LANES,
    add,
    advance,
    aligned,
    count_bits,
    greatest,
    if_greater,
    load,
    lowest_bit,
    maximum,
    pointer_at,
    pointer_to,
    repeat,
    row_at,
    store,
)

STRETCH = 16 * GROUP  # keys that are made once, and then compared with every interval


def tally(
    rows: Array,
    where: Array | None,
    order: Order,
    intervals: Intervals,
    positions: Array | int,
    into: Tally,
) -> None:
    rows, constants = tiles.signed(rows), constants_of(order)
    origin, labels = (positions, None) if isinstance(positions, int) else (0, positions)
    intervals = Intervals(*(np.array(a, order="C") for a in intervals))  # one type for the kernel
    if into.totals is None:
        into = into._replace(totals=np.zeros((len(into.counts), 2), np.uint64))

    def work(block: tuple[slice, slice]) -> None:
        tile, flags = reading.tile_of(rows, where, block)
        first = block[0].start * rows.shape[1] + block[1].start
        memory = scratch(STRETCH + LANES, rows.dtype), np.empty(STRETCH // GROUP, np.int64)
        place = first, origin, Integers.of(labels)
        _tally(tile, reading.describe(flags), constants, intervals, *place, *memory, into)

    reading.for_each_tile(work, rows)


@kernel
def _tally(
    rows: Array,
    described: Array,
    order: Constants,
    intervals: Intervals,
    first_row: int,
    origin: int,
    labels: Integers,
    memory: Array,
    competing: Array,
    into: Tally,
) -> None:
    outers, inners, n = rows.shape
    keys, totals = aligned(memory), pointer_to(into.totals)
    spare, top = advance(keys, STRETCH), ~np.int64(order.lowest)
    for local in range(outers * inners):
        row, number = row_at(rows, local // inners, local % inners), first_row + local
        flags = flags_address(described, local // inners, local % inners)
        shown, checksum = pointer_at(flags, np.int8(0)), repeat(order.lowest)
        for start in range(0, n, STRETCH):
            groups = (min(STRETCH, n - start) + GROUP - 1) // GROUP
            for g in range(groups):
                group = advance(keys, g * GROUP)
                competing[g] = read_group(
                    row, shown, flags != 0, start + g * GROUP, n, order, group
                )
                totals[2 * number] += np.uint64(count_bits(competing[g]))
                checksum = add(add(checksum, checksum), checksum)
                for lane in range(0, GROUP, LANES):
                    checksum = add(checksum, load(group, lane))

            for i in range(intervals.first.shape[1]):
                first, last = intervals.first[number, i], intervals.last[number, i]
                if first > last:
                    continue
                tied, depth = intervals.tied[number, i], intervals.depth[number, i]
                spare[0] = top - np.int64(depth if tied else first)
                spare[1] = top - np.int64(depth if tied else last)
                high, low, shift = spare[0], spare[1], intervals.shift[number, i]
                counts = row_at(into.counts, number, i)
                ends = row_at(into.ends, number, i)
                least, most = ends[0], ~ends[1]
                for g in range(groups):
                    group = advance(keys, g * GROUP)
                    inside = competing[g] & ~(above(group, high) | below(group, low))
                    while inside:
                        lane = lowest_bit(inside)
                        inside &= inside - 1
                        value = np.uint64(top - np.int64(group[lane]))
                        if tied:
                            at = start + g * GROUP + lane
                            value = np.uint64(integer_at(labels, at, origin + at))
                            if not first <= value <= last:
                                continue
                            ends[3] = np.uint64(row[at])
                        counts[(value - first) >> shift] += 1
                        least, most = min(least, value), max(most, value)
                ends[0], ends[1] = least, ~most
                beyond = _best_below(keys, groups * GROUP, low, order)
                ends[2] = min(ends[2], np.uint64(top - np.int64(beyond)))
        store(spare, 0, checksum)
        mixed = 0
        for lane in range(LANES):
            mixed = mixed * 1000003 + spare[lane]
        totals[2 * number + 1] += np.uint64(mixed)


@inlined
def _best_below(keys: Pointer, size: int, limit: Key, order: Constants) -> Key:
    best = repeat(order.lowest)
    for at in range(0, size, LANES):
        vector = load(keys, at)
        best = maximum(best, if_greater(repeat(limit), vector, vector, repeat(order.lowest)))
    return greatest(best)
