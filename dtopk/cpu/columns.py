"""Selection along an axis that is not the contiguous one, for small k.

Each lane follows one column, and keeps a sorted list of its best `k` so far. An insertion costs
the same for one lane as for all, so each lane first links up the few entries of a slab that could
enter its list. The lanes then follow their own links, and insert in step.
"""

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel, routine, scratch
from dtopk.cpu.keys import Constants, bits_behind, clamp
from dtopk.cpu.vectors import (
    LANES,
    add,
    advance,
    aligned,
    if_greater,
    lanes_below,
    load,
    maximum,
    minimum,
    pick,
    pointer_to,
    prefetch,
    repeat,
    row_at,
    store,
    tally_below,
    to_keys,
)

MOST_K = 64  # an insertion takes k steps
SLAB = 512  # positions that are taken in at a time
STRIP_BYTES = 1024  # of neighbouring columns: long enough to read fast, and a slab stays in cache
BAND = 8  # positions that are read side by side


def select(rows: Array, k: int, order: Constants, out: Pair) -> None:
    """For at least `LANES` contiguous columns, of fewer than 2^31 elements each."""
    strip, depth = STRIP_BYTES // rows.itemsize, min(rows.shape[2], SLAB) + 1
    keys = scratch(strip * (depth + k) + 2 * k * LANES, rows.dtype)
    positions = scratch(strip * k + depth * LANES, np.int32)
    _select(rows, k, order, strip, depth, keys, positions, *out)


@inlined
def insert(keys: Pointer, positions: Pointer, last: int, new: Key, position: Key) -> None:
    """Moves `new` up from place `last` of each lane's list, past every key that it beats."""
    here = load(keys, last * LANES)
    # What a place will hold, unless the entry above it is pushed down.
    staying = if_greater(new, here, position, load(positions, last * LANES))
    for place in range(last * LANES, 0, -LANES):
        above, above_position = load(keys, place - LANES), load(positions, place - LANES)
        store(keys, place, minimum(above, maximum(new, here)))
        store(positions, place, if_greater(new, above, above_position, staying))
        here, staying = above, if_greater(new, above, position, above_position)
    store(keys, 0, maximum(new, here))
    store(positions, 0, staying)


@inlined
def _cut(slab: Pointer, count: int, k: int, order: Constants, maxima: Pointer) -> Key:
    """In each lane, a key that `k` of the slab reach: the k-th maximum of `2 * k` groups."""
    groups = 2 * k * LANES
    for group in range(0, groups, LANES):
        top = repeat(order.floor)
        at = group
        while at < count * LANES:
            top = maximum(top, load(slab, at))
            at += groups
        store(maxima, group, top)
    cut = repeat(order.ceiling)
    for group in range(0, groups, LANES):
        top, greater = load(maxima, group), repeat(np.int32(0))
        for other in range(0, groups, LANES):
            greater = tally_below(greater, top, load(maxima, other))
        cut = if_greater(greater, k - 1, cut, minimum(cut, top))
    return cut


@inlined
def _link(slab: Pointer, first: int, count: int, bar: Key, links: Pointer) -> Key:
    """Links each entry to its lane's next one above `bar`, or to `count`. Returns the heads."""
    following = repeat(np.int32(count))
    for at in range(count, first - 1, -1):
        store(links, at * LANES, following)
        following = if_greater(load(slab, at * LANES), bar, at, following)
    return following


@routine
def _take_in(
    slab: Pointer,
    start: int,
    count: int,
    k: int,
    order: Constants,
    keys: Pointer,
    positions: Pointer,
    maxima: Pointer,
    links: Pointer,
) -> None:
    """Updates the lists of one vector of columns with the `count` entries from `start` on."""
    first = 0 if start else k
    for at in range(first):
        store(keys, at * LANES, load(slab, at * LANES))
        store(positions, at * LANES, at)
        insert(keys, positions, at, load(slab, at * LANES), at)
    store(slab, count * LANES, order.floor)  # for the lanes that have run out of links

    heads, again = repeat(np.int32(first)), False
    while lanes_below(heads, count):
        bar = load(keys, (k - 1) * LANES)
        if (again or not start) and count > 4 * k:
            # The lists say little about this slab: it is the first, or the columns are rising.
            cut = _cut(slab, count, k, order, maxima)
            bar = if_greater(cut, bar, add(cut, -1), bar)
        linked = _link(slab, first, count, bar, links)
        heads, again = heads if again else linked, True
        for _ in range(2 * k + 8):
            if not lanes_below(heads, count):
                break
            insert(keys, positions, k - 1, pick(slab, heads), add(heads, start))
            heads = pick(links, heads)


@kernel
def _select(
    rows: Array,
    k: int,
    order: Constants,
    strip: int,
    depth: int,
    key_array: Array,
    index_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    slabs, lists = aligned(key_array), aligned(index_array)
    keys, links = advance(slabs, strip * depth), advance(lists, strip * k)
    maxima = advance(keys, strip * k)
    bits, positions = pointer_to(bits_array), pointer_to(position_array)
    outers, inners, n = rows.shape
    step = rows.strides[2] // rows.itemsize
    for outer in range(outers):
        plane = row_at(rows, outer, 0)
        for left in range(0, inners, strip):
            width = min(strip, inners - left)
            for start in range(0, n, SLAB):
                count = min(SLAB, n - start)
                for band in range(0, count, BAND):
                    for vector in range(0, width, LANES):
                        # The last vector overlaps the one before it.
                        columns = advance(plane, start * step + min(left + vector, inners - LANES))
                        for at in range(band, min(band + BAND, count)):
                            prefetch(columns, (at + BAND) * step)
                            new = clamp(to_keys(load(columns, at * step), order), order)
                            store(slabs, vector * depth + at * LANES, new)
                for vector in range(0, width, LANES):
                    slab = advance(slabs, vector * depth)
                    own_keys, own_lists = advance(keys, vector * k), advance(lists, vector * k)
                    _take_in(slab, start, count, k, order, own_keys, own_lists, maxima, links)

            for vector in range(0, width, LANES):
                for lane in range(LANES):
                    column = min(left + vector, inners - LANES) + lane
                    for place in range(k):
                        source = vector * k + place * LANES + lane
                        target = (outer * inners + column) * k + place
                        positions[target] = position = lists[source]
                        offset = position * step + column
                        bits[target] = bits_behind(keys[source], plane, offset, order)
