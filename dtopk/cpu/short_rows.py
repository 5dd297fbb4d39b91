"""A small k of many short rows, where the fixed cost of a row would outweigh reading it.

Candidates are found as in `rows.py`, and ranked as in `columns.py`, for `LANES` rows at a time.
Each step is a loop of its own over those rows, so that the processor can overlap neighbours.
"""

from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.cpu.columns import insert
from dtopk.cpu.compiling import Key, Pointer, kernel, routine, scratch
from dtopk.cpu.keys import Constants, clamp
from dtopk.cpu.rows import LONG_ROW, WORD, fold, kth_of_few, plan_for, reaching, without_late_ties
from dtopk.cpu.vectors import (
    LANES,
    advance,
    aligned,
    count_bits,
    greatest,
    if_greater,
    load,
    lowest_bit,
    pointer_to,
    prefetch,
    repeat,
    row_at,
    store,
    to_keys,
)

MOST_K = 24  # ranking takes about k * k steps
UNROLLED = 4


class Plan(NamedTuple):
    n: int
    k: int
    step: int  # from one row to the next
    groups: int
    burst: int  # so many hits are taken from every mask, since a wrong guess costs more than a few


class Lists(NamedTuple):
    """A list for each lane. Its entries lie a vector apart."""

    values: Pointer
    positions: Pointer


def fits(rows: Array, k: int) -> bool:
    _, inners, n = rows.shape
    return bool(inners >= LANES and n < LONG_ROW and k <= MOST_K and plan_for(n, k).groups)


def select(rows: Array, k: int, order: Constants, out: Pair) -> None:
    n, words = rows.shape[2], -(-rows.shape[2] // WORD)
    step, burst = rows.strides[1] // rows.itemsize, 1 + 7 * k // (4 * words)
    plan, depth = Plan(n, k, step, plan_for(n, k).groups, burst), n + burst + UNROLLED
    values = scratch((depth + k + 1 + plan.groups) * LANES, rows.dtype)
    positions, masks = scratch((depth + k + 1) * LANES, np.int32), scratch(words * LANES, np.int64)
    _select(rows, plan, order, depth, values, positions, masks, *out)


@routine
def _cut(rows: Pointer, plan: Plan, order: Constants, maxima: Pointer, cuts: Pointer) -> None:
    for lane in range(LANES):
        row = advance(rows, lane * plan.step)
        fold(row, plan.n, plan.groups, order, advance(maxima, lane * plan.groups), None)
    for lane in range(LANES):
        cuts[lane] = kth_of_few(advance(maxima, lane * plan.groups), plan.groups, plan.k, order)


@routine
def _mark(rows: Pointer, plan: Plan, order: Constants, cuts: Pointer, masks: Pointer) -> None:
    """For each word of each row, a mask of the elements that reach the row's cut."""
    for start in range(0, plan.n, WORD):
        for lane in range(LANES):
            row = advance(rows, lane * plan.step)
            for at in range(0, WORD, LANES):
                prefetch(row, LANES * plan.step + start + at)
            bar = cuts[lane] if cuts[lane] > order.floor else order.lowest
            masks[lane] = reaching(row, start, plan.n, bar, order, None)
        masks = advance(masks, LANES)


@routine
def _above(row: Pointer, start: int, n: int, cut: Key, order: Constants) -> int:
    return reaching(row, start, n, cut + 1, order, None) if cut < order.ceiling else 0


@routine
def _collect(
    rows: Pointer,
    plan: Plan,
    order: Constants,
    cuts: Pointer,
    masks: Pointer,
    found: Lists,
    counts: Pointer,
) -> None:
    """Lists the bits of the marked elements that may still win, and counts them."""
    store(counts, 0, 0)
    for start in range(0, plan.n, WORD):
        last = 1 << min(plan.n - start, WORD) - 1  # a spent mask points here, inside the row
        for lane in range(LANES):
            row, hits, count = advance(rows, lane * plan.step), masks[lane], counts[lane]
            if count + count_bits(hits) > plan.k + LANES:
                above = _above(row, start, plan.n, cuts[lane], order)
                hits = without_late_ties(hits, above, plan.k - count)
            counts[lane], place = count + count_bits(hits), count * LANES + lane
            stop = place + plan.burst * LANES
            while place < stop or hits:
                for _ in range(UNROLLED):
                    position = start + lowest_bit(hits | last)
                    found.values[place], found.positions[place] = row[position], position
                    hits, place = hits & hits - 1, place + LANES
        masks = advance(masks, LANES)


@routine
def _rank(found: Lists, counts: Pointer, k: int, order: Constants, best: Lists) -> None:
    count = load(counts, 0)
    for at in range(greatest(count)):
        key = clamp(to_keys(load(found.values, at * LANES), order), order)
        key = if_greater(count, at, key, repeat(order.floor))  # which beats nothing
        position = load(found.positions, at * LANES)
        if at < k:
            store(best.values, at * LANES, key)
            store(best.positions, at * LANES, position)
        insert(best.values, best.positions, min(at, k - 1), key, position)


@routine
def _write(rows: Pointer, plan: Plan, best: Lists, bits: Pointer, positions: Pointer) -> None:
    for place in range(plan.k):
        for lane in range(LANES):
            positions[lane * plan.k + place] = position = best.positions[place * LANES + lane]
            bits[lane * plan.k + place] = rows[lane * plan.step + position]


@kernel
def _select(
    rows: Array,
    plan: Plan,
    order: Constants,
    depth: int,
    value_array: Array,
    index_array: Array,
    mask_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    found, masks = Lists(aligned(value_array), aligned(index_array)), aligned(mask_array)
    best = Lists(advance(found.values, depth * LANES), advance(found.positions, depth * LANES))
    cuts, counts = advance(best.values, plan.k * LANES), advance(best.positions, plan.k * LANES)
    bits, positions = pointer_to(bits_array), pointer_to(position_array)
    outers, inners, _ = rows.shape
    for outer in range(outers):
        for top in range(0, inners, LANES):
            inner = min(top, inners - LANES)  # the last rows overlap those before them
            first, target = row_at(rows, outer, inner), (outer * inners + inner) * plan.k
            _cut(first, plan, order, advance(cuts, LANES), cuts)
            _mark(first, plan, order, cuts, masks)
            _collect(first, plan, order, cuts, masks, found, counts)
            _rank(found, counts, plan.k, order, best)
            _write(first, plan, best, advance(bits, target), advance(positions, target))
