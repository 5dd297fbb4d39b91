"""Selection along an axis that is not the contiguous one, for small k.

Each lane follows one column, and keeps its best `k` so far in order. The data is read once, where
it lies, and a vector in which no lane beats its k-th costs one comparison.
"""

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel
from dtopk.cpu.keys import Constants, bits_behind, clamp
from dtopk.cpu.vectors import (
    LANES,
    advance,
    if_greater,
    lanes_below,
    load,
    maximum,
    minimum,
    pointer_to,
    prefetch,
    store,
    to_keys,
)

MOST_K = 32  # an insertion takes k steps
STRIP = 64 * LANES  # columns that advance together: long reads, with lists that stay in cache
BAND = 16  # positions that one vector of columns takes in before the next has its turn


def suits(rows: Array, k: int) -> bool:
    return bool(k <= MOST_K and rows.shape[1] >= LANES and rows.strides[1] == rows.itemsize)


def select(rows: Array, k: int, order: Constants, out: Pair) -> None:
    """For rows of fewer than 2^31 elements."""
    _select(rows, k, order, np.empty(STRIP * k, rows.dtype), np.empty(STRIP * k, np.int32), *out)


@inlined
def _insert(keys: Pointer, positions: Pointer, last: int, new: Key, position: int) -> None:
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
def _take_in(
    columns: Pointer,
    step: int,
    start: int,
    stop: int,
    k: int,
    order: Constants,
    keys: Pointer,
    positions: Pointer,
) -> None:
    for position in range(start, stop):
        prefetch(columns, position * step + 4 * LANES)
        new = clamp(to_keys(load(columns, position * step), order), order)
        if position < k:
            store(keys, position * LANES, new)
            store(positions, position * LANES, position)
        elif not lanes_below(load(keys, (k - 1) * LANES), new):
            continue
        _insert(keys, positions, min(position, k - 1), new, position)


@kernel
def _select(
    rows: Array,
    k: int,
    order: Constants,
    key_array: Array,
    list_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    keys, lists = pointer_to(key_array), pointer_to(list_array)
    bits, positions = pointer_to(bits_array), pointer_to(position_array)
    outers, inners, n = rows.shape
    outer_step, step = rows.strides[0] // rows.itemsize, rows.strides[2] // rows.itemsize
    for outer in range(outers):
        plane = advance(pointer_to(rows), outer * outer_step)
        for strip in range(0, inners, STRIP):
            width = min(STRIP, inners - strip)
            for start in range(0, n, BAND):
                for vector in range(0, width, LANES):
                    # The last vector overlaps the one before it.
                    columns = advance(plane, min(strip + vector, inners - LANES))
                    own_keys, own_lists = advance(keys, vector * k), advance(lists, vector * k)
                    stop = min(start + BAND, n)
                    _take_in(columns, step, start, stop, k, order, own_keys, own_lists)
            for vector in range(0, width, LANES):
                for lane in range(LANES):
                    column = min(strip + vector, inners - LANES) + lane
                    for place in range(k):
                        source = vector * k + place * LANES + lane
                        target = (outer * inners + column) * k + place
                        positions[target] = position = lists[source]
                        offset = position * step + column
                        bits[target] = bits_behind(keys[source], plane, offset, order)
