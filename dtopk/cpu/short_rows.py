"""A small k of many short rows, where the fixed cost of a row would outweigh reading it.

Candidates are found as in `rows.py`, and ranked as in `columns.py`, for `LANES` rows at a time.
Each step is a loop of its own over those rows, so that the processor can overlap neighbours.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.cpu.columns import insert
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel, routine, scratch
from dtopk.cpu.keys import Constants, clamp
from dtopk.cpu.rows import (
    LONG_ROW,
    WORD,
    Flags,
    fold,
    kth_of_few,
    plan_for,
    prefetch_flags,
    reaching,
    without_late_ties,
)
from dtopk.cpu.vectors import (
    LANES,
    advance,
    aligned,
    count_bits,
    greatest,
    if_greater,
    load,
    lowest_bit,
    pointer_at,
    pointer_to,
    prefetch,
    repeat,
    row_at,
    store,
    to_keys,
)

MOST_K = 24  # ranking takes about k * k steps
UNROLLED = 4


# Pairs of where a lane's entries begin and end. None stands for whole rows.
Bounds: TypeAlias = Pointer | None


class BatchPlan(NamedTuple):
    n: int
    k: int
    step: int  # from one row to the next
    flag_step: int  # from one row's flags to the next row's
    groups: int
    burst: int  # so many hits are taken from every mask, since a wrong guess costs more than a few
    depth: int  # the most that a lane's list of candidates holds


class Lists(NamedTuple):
    """A list for each lane. Its entries lie a vector apart."""

    values: Pointer
    positions: Pointer


class Space(NamedTuple):
    maxima: Pointer
    cuts: Pointer
    masks: Pointer
    found: Lists
    counts: Pointer
    best: Lists


def fits(rows: Array, k: int) -> bool:
    _, inners, n = rows.shape
    return bool(inners >= LANES and n < LONG_ROW and k <= MOST_K and plan_for(n, k).groups)


def select(rows: Array, k: int, order: Constants, out: Pair) -> None:
    _select(rows, order, *_prepare(rows, k), *out)


def select_within(
    rows: Array, k: int, order: Constants, ranges: Pair, flags: Array | None, *out: Array
) -> None:
    """`select` among the entries that are flagged, and lie between the two arrays of `ranges`."""
    outers, inners, n = rows.shape
    bounds = np.empty((outers * inners, 2), np.int16)
    bounds[:, 0], bounds[:, 1] = ranges
    if flags is None:  # one row of flags stays in cache, and spares us a third kernel
        flags = np.broadcast_to(np.ones(n, np.int8), rows.shape)
    where = flags.ctypes.data, flags.strides[0]
    _select_within(rows, where, bounds, order, *_prepare(rows, k, flags.strides[1]), *out)


def _prepare(rows: Array, k: int, flag_step: int = 0) -> tuple[BatchPlan, tuple[Array, ...]]:
    """A plan, and the arrays behind its space."""
    n, words = rows.shape[2], -(-rows.shape[2] // WORD)
    step, burst = rows.strides[1] // rows.itemsize, 1 + 7 * k // (4 * words)
    plan = BatchPlan(n, k, step, flag_step, plan_for(n, k).groups, burst, n + burst + UNROLLED)
    values = scratch((plan.depth + k + 1 + plan.groups) * LANES, rows.dtype)
    positions = scratch((plan.depth + k + 1) * LANES, np.int32)
    return plan, (values, positions, scratch(words * LANES, np.int64))


@inlined
def _space_in(arrays: tuple[Array, ...], plan: BatchPlan) -> Space:
    values, positions, masks = arrays
    found, past = Lists(aligned(values), aligned(positions)), plan.depth * LANES
    best = Lists(advance(found.values, past), advance(found.positions, past))
    cuts, counts = advance(best.values, plan.k * LANES), advance(best.positions, plan.k * LANES)
    return Space(advance(cuts, LANES), cuts, aligned(masks), found, counts, best)


@inlined
def _bounds_of(bounds: Bounds, lane: int, n: int) -> tuple[int, int]:
    if bounds is None:
        return 0, n
    return bounds[2 * lane], bounds[2 * lane + 1]


@inlined
def _inside(bounds: Bounds, lane: int, start: int) -> int:
    """A mask of the word at `start`, set within a lane's bounds."""
    if bounds is None:
        return -1
    return _lowest_bits(bounds[2 * lane + 1] - start) & ~_lowest_bits(bounds[2 * lane] - start)


@inlined
def _lowest_bits(count: int) -> int:
    return -1 if count >= WORD else (1 << max(count, 0)) - 1


@inlined
def _flags_at(where: Flags, offset: int) -> Flags:
    return where if where is None else advance(where, offset)


@routine
def _cut(
    rows: Pointer, where: Flags, bounds: Bounds, plan: BatchPlan, order: Constants, space: Space
) -> None:
    for lane in range(LANES):
        begin, end = _bounds_of(bounds, lane, plan.n)
        row, maxima = (
            advance(rows, lane * plan.step + begin),
            advance(space.maxima, lane * plan.groups),
        )
        flags = _flags_at(where, lane * plan.flag_step + begin)
        fold(row, end - begin, plan.groups, order, maxima, flags)
    for lane in range(LANES):
        maxima = advance(space.maxima, lane * plan.groups)
        space.cuts[lane] = kth_of_few(maxima, plan.groups, plan.k, order)


@routine
def _mark(
    rows: Pointer, where: Flags, bounds: Bounds, plan: BatchPlan, order: Constants, space: Space
) -> None:
    """For each word of each row, a mask of the competing elements that reach the row's cut."""
    masks = space.masks
    for start in range(0, plan.n, WORD):
        for lane in range(LANES):
            row, flags = advance(rows, lane * plan.step), _flags_at(where, lane * plan.flag_step)
            for at in range(0, WORD, LANES):
                prefetch(row, LANES * plan.step + start + at)
            prefetch_flags(flags, LANES * plan.flag_step + start)
            bar = space.cuts[lane] if space.cuts[lane] > order.floor else order.lowest
            hits = reaching(row, start, plan.n, bar, order, flags)
            masks[lane] = hits & _inside(bounds, lane, start)
        masks = advance(masks, LANES)


@routine
def _above(row: Pointer, start: int, n: int, cut: Key, order: Constants) -> int:
    return reaching(row, start, n, cut + 1, order, None) if cut < order.ceiling else 0


@routine
def _collect(rows: Pointer, plan: BatchPlan, order: Constants, space: Space) -> None:
    """Lists the bits of the marked elements that may still win, and counts them."""
    masks, found, counts = space.masks, space.found, space.counts
    store(counts, 0, 0)
    for start in range(0, plan.n, WORD):
        last = 1 << min(plan.n - start, WORD) - 1  # a spent mask points here, inside the row
        for lane in range(LANES):
            row, hits, count = advance(rows, lane * plan.step), masks[lane], counts[lane]
            if count + count_bits(hits) > plan.k + LANES:
                above = _above(row, start, plan.n, space.cuts[lane], order)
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
def _rank(k: int, order: Constants, space: Space) -> None:
    found, best, count = space.found, space.best, load(space.counts, 0)
    for at in range(greatest(count)):
        key = clamp(to_keys(load(found.values, at * LANES), order), order)
        key = if_greater(count, at, key, repeat(order.floor))  # which beats nothing
        position = load(found.positions, at * LANES)
        if at < k:
            store(best.values, at * LANES, key)
            store(best.positions, at * LANES, position)
        insert(best.values, best.positions, min(at, k - 1), key, position)


@routine
def _write(
    rows: Pointer,
    plan: BatchPlan,
    order: Constants,
    space: Space,
    bits: Pointer,
    positions: Pointer,
) -> None:
    for lane in range(LANES):
        row, count = advance(rows, lane * plan.step), min(space.counts[lane], plan.k)
        for place in range(count):
            positions[place] = position = space.best.positions[place * LANES + lane]
            bits[place] = row[position]
        for place in range(count, plan.k):
            bits[place], positions[place] = order.padding, -1
        bits, positions = advance(bits, plan.k), advance(positions, plan.k)


@inlined
def _select_in_rows(
    rows: Pointer,
    where: Flags,
    bounds: Bounds,
    plan: BatchPlan,
    order: Constants,
    space: Space,
    bits: Pointer,
    positions: Pointer,
) -> None:
    """Writes the sorted winners of `LANES` rows, with padding where too few entries compete."""
    _cut(rows, where, bounds, plan, order, space)
    _mark(rows, where, bounds, plan, order, space)
    _collect(rows, plan, order, space)
    _rank(plan.k, order, space)
    _write(rows, plan, order, space, bits, positions)


@kernel
def _select(
    rows: Array,
    order: Constants,
    plan: BatchPlan,
    arrays: tuple[Array, ...],
    bits_array: Array,
    position_array: Array,
) -> None:
    space = _space_in(arrays, plan)
    outers, inners, _ = rows.shape
    for outer in range(outers):
        for top in range(0, inners, LANES):
            inner = min(top, inners - LANES)  # the last rows overlap those before them
            first, target = row_at(rows, outer, inner), (outer * inners + inner) * plan.k
            bits = advance(pointer_to(bits_array), target)
            positions = advance(pointer_to(position_array), target)
            _select_in_rows(first, None, None, plan, order, space, bits, positions)


@kernel
def _select_within(
    rows: Array,
    flags: tuple[int, int],
    bound_array: Array,
    order: Constants,
    plan: BatchPlan,
    arrays: tuple[Array, ...],
    bits_array: Array,
    position_array: Array,
) -> None:
    """`flags` is the address and the outer stride of a mask of the shape of `rows`."""
    space = _space_in(arrays, plan)
    outers, inners, _ = rows.shape
    for outer in range(outers):
        for top in range(0, inners, LANES):
            inner = min(top, inners - LANES)
            first, number = row_at(rows, outer, inner), outer * inners + inner
            where = pointer_at(flags[0] + outer * flags[1] + inner * plan.flag_step, np.int8(0))
            bounds = advance(pointer_to(bound_array), 2 * number)
            bits = advance(pointer_to(bits_array), number * plan.k)
            positions = advance(pointer_to(position_array), number * plan.k)
            _select_in_rows(first, where, bounds, plan, order, space, bits, positions)
