"""Selection in contiguous rows: find a cut that `k` keys reach, collect those, and rank them.

The cut has only to be near the k-th key. The nearer it is, the fewer candidates are ranked.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.cpu import ranking
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel, routine, unchecked
from dtopk.cpu.keys import Constants, bits_behind, clamp, constants_of, tell_their_bits
from dtopk.cpu.ranking import FEW, Space, count_greater, kth_key, rank, take_back
from dtopk.cpu.vectors import (
    LANES,
    advance,
    count_bits,
    greatest,
    if_greater,
    if_set,
    lanes_below,
    lanes_clear,
    least,
    load,
    lowest_bit,
    maximum,
    minimum,
    move,
    pointer_to,
    prefetch,
    repeat,
    row_at,
    store,
    to_bits,
    to_keys,
)

WORD = 64  # elements that are compared at a time, one for each bit of a mask
AHEAD = 512  # how many elements ahead of a scan its memory is asked for
LONG_ROW = 2048
LONGEST_SAMPLED = 1024  # times k

# A byte for each element, zero where it does not compete. None is compiled to no work at all.
Flags: TypeAlias = Pointer | None


class RowPlan(NamedTuple):
    """How to find the cut. With neither groups nor samples, every element is a candidate."""

    capacity: int  # candidates beyond this many make the cut rise
    groups: int = 0
    span: int = 0  # the elements under one peak, or 0 to keep no peaks
    samples: int = 0
    sample_rank: int = 0

    @property
    def room(self) -> int:
        """How many keys the space must hold."""
        return max(self.capacity + WORD, self.samples)


def _choose_plan(n: int, k: int) -> RowPlan:
    groups = LANES * -(-3 * k // (2 * LANES))
    capacity = min(n, 3 * k + 4 * WORD)
    if (k >= 512 and 3 * k <= n < WORD * k) or (k >= 8192 and k + k // 4 < n < LONGEST_SAMPLED * k):
        # A denser sample costs more, and needs a smaller margin. This stratum balances the two.
        stratum = min(k // 32, int((n / k * n / 16) ** (1 / 3)))
        winners = k // stratum  # how many the sample is expected to hold
        margin = int(4 * math.sqrt(winners * (1 - k / n))) + 4
        return RowPlan(capacity, 0, 0, n // stratum, winners + margin)
    if n < 2 * groups:
        return RowPlan(n, 0, 0, 0, 0)
    if n < LONG_ROW or n < WORD * k:
        return RowPlan(capacity, groups, 0, 0, 0)
    # Longer spans mean fewer peaks to keep, and more to read again.
    return RowPlan(capacity + 2 * k, groups, WORD * max(1, int(math.sqrt(n // k)) // 24), 0, 0)


plan_for = lru_cache(_choose_plan)
plan_in_kernel = routine(_choose_plan)


def allocate_up_to(n: int, k: int, dtype: Any) -> tuple[tuple[Array, ...], Array]:
    """The arrays behind `select_in_row`'s space, and its peaks, for rows of any length to `n`."""
    # Each kind of plan takes the most room for the longest row that it serves.
    lengths = n, min(n, WORD * k - 1), min(n, LONGEST_SAMPLED * k - 1)
    room = max(_choose_plan(length, k).room for length in lengths)
    return ranking.allocate(room, dtype), np.empty(n // WORD + WORD, dtype)


def select(rows: Array, k: int, order: Constants, sorted: bool, out: Candidates) -> None:
    arguments: tuple[Any, ...] = (*_arguments(rows.shape[-1], rows.dtype, k, order, sorted), *out)
    _select(rows, *arguments)


@lru_cache(maxsize=64)
def bind(n: int, k: int, order: Order, sorted: bool) -> Callable[[Array, Array, Array], None]:
    """`select` as a function of rows, bits and positions that has nothing left to do but the work.

    The three are 3-D, and the first two may be of any dtype of the order's width.
    """
    nothing = np.empty((0, 0, n), f"i{order.unsigned.itemsize}")
    new_arguments = partial(_arguments, n, nothing.dtype, k, constants_of(order), sorted)
    idle = [new_arguments()]  # each with working memory that no thread is using
    code = unchecked(_select, nothing, *idle[0], nothing, nothing.astype(np.int64))

    def run(rows: Array, bits: Array, positions: Array) -> None:
        try:
            arguments = idle.pop()
        except IndexError:
            arguments = new_arguments()
        code(rows, *arguments, bits, positions)
        idle.append(arguments)

    return run


def _arguments(n: int, dtype: Any, k: int, order: Constants, sorted: bool) -> tuple[Any, ...]:
    plan = plan_for(n, k)
    peaks = np.empty(n // plan.span + WORD if plan.span else 0, dtype)
    return k, 0 if sorted else k, order, plan, ranking.allocate(plan.room, dtype), peaks


@inlined
def _keys_at(row: Pointer, where: Flags, at: int, order: Constants) -> Key:
    """A vector of keys, in which those that do not compete are the lowest."""
    keys = to_keys(load(row, at), order)
    if where is None:
        return keys
    return if_set(load(where, at), keys, order.lowest)


@inlined
def _losers_at(row: Pointer, where: Flags, at: int, bar: Key, order: Constants) -> int:
    """A mask of a vector of elements, set where they are below `bar` or do not compete."""
    below: int = lanes_below(to_keys(load(row, at), order), bar)
    if where is not None:
        below |= lanes_clear(load(where, at))
    return below


@inlined
def _competes(where: Flags, position: int) -> bool:
    if where is None:
        return True
    return where[position] != 0  # type: ignore[no-any-return]


@inlined
def prefetch_flags(where: Flags, at: int) -> None:
    if where is not None:
        prefetch(where, at)


@inlined
def fold(
    row: Pointer, n: int, groups: int, order: Constants, maxima: Pointer, where: Flags
) -> None:
    """The greatest key of each group, where position `i` is in group `i % groups`.

    Neighbours are in different groups, so the cut is also close on sorted and on smooth data.
    """
    for group in range(0, groups, LANES):
        top = repeat(order.floor)
        at = group
        while at + LANES <= n:
            prefetch(row, at + AHEAD)
            top = maximum(top, _keys_at(row, where, at, order))
            at += groups
        store(maxima, group, minimum(top, order.ceiling))


@routine
def _fold_long(
    row: Pointer,
    where: Flags,
    n: int,
    plan: RowPlan,
    order: Constants,
    maxima: Pointer,
    peaks: Pointer,
) -> None:
    """`fold` for a row that should be read only once. It also notes the peak of each span."""
    for group in range(0, plan.groups, LANES):
        store(maxima, group, order.floor)
    group = start = 0
    for span in range(n // plan.span):
        peak, stop = repeat(order.lowest), start + plan.span
        while start < stop:
            top = repeat(order.lowest)
            prefetch_flags(where, start + 2 * AHEAD)
            for lane in range(0, WORD, LANES):
                prefetch(row, start + lane + AHEAD)
                top = maximum(top, _keys_at(row, where, start + lane, order))
            peak = maximum(peak, top)
            store(maxima, group, maximum(load(maxima, group), top))
            group = group + LANES if group + LANES < plan.groups else 0
            start += WORD
        peaks[span] = greatest(peak)
    peaks[n // plan.span] = order.ceiling  # what is left of the row has not been seen


@inlined
def kth_of_few(keys: Pointer, count: int, k: int, order: Constants) -> Key:
    """The k-th of whole vectors of keys."""
    cut = repeat(order.ceiling)
    for first in range(0, count, LANES):
        greater = count_greater(keys, count, first)
        cut = if_greater(greater, k - 1, cut, minimum(cut, load(keys, first)))
    return least(cut)


@routine
def _sample(
    row: Pointer, where: Flags, n: int, count: int, order: Constants, keys: Pointer
) -> None:
    """One scattered key from each of `count` strata."""
    stratum = n // count
    for sample in range(count):
        scatter = ((sample * sample & 0x7FFFFFFF) * 0x9E3779B1 & 0xFFFFFFFF) * stratum >> 32
        at = sample * stratum + scatter
        keys[sample] = to_keys(row[at], order) if _competes(where, at) else order.lowest


@inlined
def reaching(row: Pointer, start: int, n: int, bar: Key, order: Constants, where: Flags) -> int:
    """A mask of the word of elements at `start`, set where the key is at least `bar`."""
    below = 0
    if start + WORD <= n:
        for lane in range(0, WORD, LANES):
            below |= _losers_at(row, where, start + lane, bar, order) << lane
        return ~below
    for lane in range(0, n - start, LANES):
        at = min(start + lane, n - LANES)  # the last vector overlaps the one before it
        below |= _losers_at(row, where, at, bar, order) >> start + lane - at << lane
    return ~below & (1 << n - start) - 1


@routine
def without_late_ties(hits: int, above: int, room: int) -> int:
    """Of the `hits` that are not `above` the cut, keeps only the first `room`."""
    late = hits & ~above
    for _ in range(room):
        late &= late - 1
    return hits ^ late


@inlined
def _collect(
    row: Pointer,
    where: Flags,
    n: int,
    k: int,
    cut: Key,
    plan: RowPlan,
    order: Constants,
    space: Space,
    peaks: Pointer,
) -> int:
    """Makes candidates of the keys that reach `cut` and may still win, and counts them."""
    bar = np.int64(cut if cut > order.floor else order.lowest)
    span = plan.span or n
    count = first_span = 0
    while first_span * span < n:
        hollow = 0
        if plan.span:
            for lane in range(0, WORD, LANES):
                hollow |= lanes_below(load(peaks, first_span + lane), bar) << lane
        promising = ~hollow if plan.span else 1
        while promising:
            begin = (first_span + lowest_bit(promising)) * span
            promising &= promising - 1
            for start in range(begin, min(begin + span, n), WORD):
                if plan.samples:
                    for lane in range(0, WORD, LANES):
                        prefetch(row, start + lane + AHEAD)
                hits = reaching(row, start, n, bar, order, where)
                # Once k candidates reach the cut, a later key has to beat it.
                full = bar <= cut and count + count_bits(hits) > k + LANES
                if full:
                    above = 0
                    if cut < order.ceiling:
                        above = reaching(row, start, n, cut + 1, order, where)
                    hits = without_late_ties(hits, above, k - count)
                while hits:
                    position = start + lowest_bit(hits)
                    space.keys[count] = clamp(to_keys(row[position], order), order)
                    space.positions[count] = position
                    count += 1
                    hits &= hits - 1
                if count > plan.capacity:
                    cut, count, full = kth_key(space, count, k), k, True
                    take_back(space, k)
                if full:
                    if cut == order.ceiling:
                        return count
                    bar = cut + 1
        first_span += WORD
    return count


@inlined
def select_in_row(
    row: Pointer,
    where: Flags,
    n: int,
    k: int,
    settled: int,
    plan: RowPlan,
    order: Constants,
    space: Space,
    peaks: Pointer,
) -> int:
    """Leaves the winners in the `ranked` pair of `space`, and counts them: `k`, unless few compete.

    `settled` is 0 to sort them, and `k` for any order.
    """
    count = 0
    if plan.groups or plan.samples:
        # A cut from the groups' maxima is sure to be reached by k keys, and a sample's is likely.
        if plan.samples:
            _sample(row, where, n, plan.samples, order, space.keys)
        elif plan.span:
            _fold_long(row, where, n, plan, order, space.keys, peaks)
        else:
            fold(row, n, plan.groups, order, space.keys, where)
        if 0 < plan.groups <= FEW:
            cut = kth_of_few(space.keys, plan.groups, k, order)
        else:
            cut = clamp(kth_key(space, plan.samples or plan.groups, plan.sample_rank or k), order)
        while True:
            count = _collect(row, where, n, k, cut, plan, order, space, peaks)
            if count >= k or cut == order.floor:
                break
            cut = order.floor  # for a second try, as the sample has misled
    else:
        for position in range(n):
            space.keys[count] = clamp(to_keys(row[position], order), order)
            space.positions[count] = position
            count += _competes(where, position)
    rank(space, count, k, settled)
    return min(count, k)


@kernel
def _select(
    rows: Array,
    k: int,
    settled: int,
    order: Constants,
    plan: RowPlan,
    arrays: tuple[Array, ...],
    peak_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    space, peaks = ranking.space_in(arrays), pointer_to(peak_array)
    bits, positions = pointer_to(bits_array), pointer_to(position_array)
    outers, inners, n = rows.shape
    for outer in range(outers):
        for inner in range(inners):
            row = row_at(rows, outer, inner)
            select_in_row(row, None, n, k, settled, plan, order, space, peaks)
            move(positions, space.ranked_positions, k)
            for first in range(0, k, LANES):
                keys = load(space.ranked_keys, first)
                if first + LANES <= k and tell_their_bits(keys, order):
                    store(bits, first, to_bits(keys, order))
                    continue
                for place in range(first, min(first + LANES, k)):
                    key = space.ranked_keys[place]
                    bits[place] = bits_behind(key, row, positions[place], order)
            bits, positions = advance(bits, k), advance(positions, k)
