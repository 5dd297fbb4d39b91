"""Selection in contiguous rows: find a cut that `k` keys reach, collect those, and rank them.

The cut has only to be near the k-th key. The nearer it is, the fewer candidates are ranked.
"""

import math
from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.cpu import ranking
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel
from dtopk.cpu.keys import Constants, bits_behind, clamp
from dtopk.cpu.ranking import FEW, Space, count_greater, kth_key, rank, rank_few, take_back
from dtopk.cpu.vectors import (
    LANES,
    advance,
    count_bits,
    greatest,
    if_greater,
    lanes_below,
    least,
    load,
    lowest_bit,
    maximum,
    minimum,
    pointer_to,
    prefetch,
    repeat,
    store,
    to_keys,
)

WORD = 64  # elements that are compared at a time, one for each bit of a mask
AHEAD = 1024  # how many elements ahead of a scan its memory is asked for
LONG_ROW = 2048
LARGE_K = 8192


class Plan(NamedTuple):
    """How to find the cut. With neither groups nor samples, every element is a candidate."""

    capacity: int  # candidates beyond this many make the cut rise
    groups: int = 0
    span: int = 0  # the elements under one peak, or 0 to keep no peaks
    samples: int = 0
    sample_rank: int = 0


def plan_for(n: int, k: int) -> Plan:
    groups = LANES * -(-3 * k // (2 * LANES))
    capacity = min(n, 3 * k + 4 * WORD)
    if n < 2 * groups:
        return Plan(n)
    if k >= LARGE_K and n < 1024 * k:
        winners = min(k // 256, 1024)  # how many the sample is expected to hold
        sample_rank = winners + 4 * math.isqrt(winners) + 4
        return Plan(capacity, samples=winners * n // k, sample_rank=sample_rank)
    if n < LONG_ROW or n < WORD * k:
        return Plan(capacity, groups)
    # Longer spans mean fewer peaks to keep, and more to read again.
    return Plan(capacity, max(groups, 2 * LANES), WORD * max(1, math.isqrt(n // k) // 16))


def select(rows: Array, k: int, order: Constants, sorted: bool, out: Pair) -> None:
    n = rows.shape[-1]
    plan = plan_for(n, k)
    arrays = ranking.allocate(max(plan.capacity + WORD, plan.samples), rows.dtype)
    peaks = np.empty(n // plan.span if plan.span else 0, rows.dtype)
    _select(rows, k, 0 if sorted else k, order, plan, arrays, peaks, *out)


@inlined
def fold(row: Pointer, n: int, groups: int, order: Constants, maxima: Pointer) -> None:
    """The greatest key of each group, where position `i` is in group `i % groups`.

    Neighbours are in different groups, so the cut is also close on sorted and on smooth data.
    """
    for group in range(0, groups, LANES):
        top = repeat(order.floor)
        at = group
        while at + LANES <= n:
            prefetch(row, at + AHEAD)
            top = maximum(top, to_keys(load(row, at), order))
            at += groups
        store(maxima, group, minimum(top, order.ceiling))


@inlined
def _fold_long(
    row: Pointer, n: int, plan: Plan, order: Constants, maxima: Pointer, peaks: Pointer
) -> None:
    """`fold` in the order of memory, which also notes the peak of each span."""
    for group in range(0, plan.groups, LANES):
        store(maxima, group, order.floor)
    group = 0
    for span in range(n // plan.span):
        peak = repeat(order.lowest)
        for at in range(span * plan.span, (span + 1) * plan.span, LANES):
            prefetch(row, at + AHEAD)
            keys = to_keys(load(row, at), order)
            peak = maximum(peak, keys)
            store(maxima, group, maximum(load(maxima, group), keys))
            group = group + LANES if group + LANES < plan.groups else 0
        peaks[span] = greatest(peak)


@inlined
def kth_maximum(space: Space, groups: int, k: int, order: Constants) -> Key:
    """The k-th of the groups' maxima in `space.keys`: a cut that `k` keys are sure to reach."""
    if groups > FEW:
        return minimum(kth_key(space, groups, k), order.ceiling)
    cut = repeat(order.ceiling)
    for first in range(0, groups, LANES):
        greater = count_greater(space.keys, np.int64(0), groups, first)
        cut = if_greater(greater, k - 1, cut, minimum(cut, load(space.keys, first)))
    return least(cut)


@inlined
def _guess(row: Pointer, n: int, plan: Plan, order: Constants, space: Space) -> Key:
    """A cut that `k` keys very probably reach, from one scattered sample in each stretch."""
    stretch = n // plan.samples
    for sample in range(plan.samples):
        scatter = (sample * sample * 0x9E3779B1 & 0xFFFFFFFF) * stretch >> 32
        space.keys[sample] = to_keys(row[sample * stretch + scatter], order)
    return clamp(kth_key(space, plan.samples, plan.sample_rank), order)


@inlined
def _reaching(row: Pointer, start: int, n: int, bar: Key, order: Constants) -> int:
    """A mask of the word of elements at `start`, set where the key is at least `bar`."""
    below = 0
    if start + WORD <= n:
        for lane in range(0, WORD, LANES):
            prefetch(row, start + lane + AHEAD)
            below |= lanes_below(to_keys(load(row, start + lane), order), bar) << lane
        return ~below
    for lane in range(0, n - start, LANES):
        at = min(start + lane, n - LANES)  # the last vector overlaps the one before it
        below |= lanes_below(to_keys(load(row, at), order), bar) >> start + lane - at << lane
    return ~below & (1 << n - start) - 1


@inlined
def _collect(
    row: Pointer,
    n: int,
    k: int,
    cut: Key,
    plan: Plan,
    order: Constants,
    space: Space,
    peaks: Pointer,
) -> int:
    """Makes candidates of the keys that reach `cut` and may still win, and counts them."""
    bar = np.int64(cut if cut > order.floor else order.lowest)
    spans = n // plan.span if plan.span else 0
    count = span = start = 0
    while start < n:
        if start == span * plan.span:
            while span < spans and peaks[span] < bar:
                span += 1
            start = span * plan.span
            span += 1
        hits = _reaching(row, start, n, bar, order)
        flooded = bar <= cut and count + count_bits(hits) > k + LANES
        if flooded:
            # Of the keys that tie with the cut, only those among the first k candidates can win.
            above = _reaching(row, start, n, cut + 1, order) if cut < order.ceiling else 0
            late = hits & ~above
            for _ in range(k - count):
                late &= late - 1
            hits ^= late
        while hits:
            position = start + lowest_bit(hits)
            space.keys[count] = clamp(to_keys(row[position], order), order)
            space.positions[count] = position
            count += 1
            hits &= hits - 1
        if count > plan.capacity:
            cut, count, flooded = kth_key(space, count, k), k, True
            take_back(space, np.int64(0), k)
        if flooded:
            if cut == order.ceiling:
                break
            bar = cut + 1
        start += WORD
    return count


@kernel
def _select(
    rows: Array,
    k: int,
    settled: int,
    order: Constants,
    plan: Plan,
    arrays: tuple[Array, ...],
    peak_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    space, peaks = ranking.space_in(arrays), pointer_to(peak_array)
    bits, positions = pointer_to(bits_array), pointer_to(position_array)
    outers, inners, n = rows.shape
    outer_step, inner_step = rows.strides[0] // rows.itemsize, rows.strides[1] // rows.itemsize
    for outer in range(outers):
        for inner in range(inners):
            row = advance(pointer_to(rows), outer * outer_step + inner * inner_step)
            if plan.groups or plan.samples:
                if plan.samples:
                    cut = _guess(row, n, plan, order, space)
                else:
                    if plan.span:
                        _fold_long(row, n, plan, order, space.keys, peaks)
                    else:
                        fold(row, n, plan.groups, order, space.keys)
                    cut = kth_maximum(space, plan.groups, k, order)
                count = 0
                while count < k:
                    count = _collect(row, n, k, cut, plan, order, space, peaks)
                    cut = order.floor  # for a second try, if the sample has misled
            else:
                count = n
                for position in range(n):
                    space.keys[position] = clamp(to_keys(row[position], order), order)
                    space.positions[position] = position

            if count <= FEW:
                rank_few(space, np.int64(0), count)
            else:
                rank(space, count, k, settled)
            for place in range(k):
                positions[place] = position = space.ranked_positions[place]
                bits[place] = bits_behind(space.ranked_keys[place], row, position, order)
            bits, positions = advance(bits, k), advance(positions, k)
