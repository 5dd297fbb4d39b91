"""Selection in groups that come in any order: one pass, with a heap of the best k for each group.

Most entries lose to their group's bar, which is all that they touch. The others are listed a batch
at a time, without a branch, so that their heaps can be fetched before they are needed.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.cpu import threads, tiles
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel, routine
from dtopk.cpu.integers import Integers, integer_at
from dtopk.cpu.keys import Constants, bits_behind, clamp, constants_of
from dtopk.cpu.ranges import best_of_parts
from dtopk.cpu.tiles import Block, blocks_of
from dtopk.cpu.vectors import LANES, advance, pointer_to, prefetch, row_at, to_keys

BATCH = 256
MOST_PACKED_BYTES = 16 << 20  # longer rows are read where they lie, whatever their stride


class Tile(NamedTuple):
    """What the kernel does with its piece of the rows, which begins at `origin`."""

    origin: int
    k: int
    pitch: int  # from one group's results to the next group's
    num_groups: int
    groups: Integers  # from `origin` on
    labels: Integers


def select(
    rows: Array, k: int, order: Order, groups: Array, num_groups: int, labels: Array | None
) -> Candidates:
    rows, constants = tiles.signed(rows), constants_of(order)
    if not rows.flags.aligned:
        rows = rows.copy()
    outers, inners, n = rows.shape
    thread_count = threads.count_for(rows.nbytes)
    # Each part fills its heaps anew, which pays only where the groups are much longer than k.
    parts = tiles.count_parts(rows, 8 * num_groups * k, thread_count, in_place=True)
    packs = not tiles.is_contiguous(rows) and n * LANES * rows.itemsize <= MOST_PACKED_BYTES
    height = tiles.packed_height(rows, parts) if packs else outers * inners
    bits, positions = tiles.empty_pair((outers * inners * num_groups, parts * k), rows)

    def work(item: tuple[Block, tuple[int, slice]]) -> None:
        (first, block), (part, along) = item
        piece = rows[*block, along]
        integers = Integers.of(groups, along.start), Integers.of(labels)
        tile = Tile(along.start, k, parts * k, num_groups, *integers)
        bars, sizes = np.empty(num_groups + 1, rows.dtype), np.empty(num_groups + BATCH, np.int64)
        target = (first * num_groups * parts + part) * k
        out = (array.reshape(-1)[target:] for array in (bits, positions))
        _select(tiles.packed(piece) if packs else piece, tile, constants, bars, sizes, *out)

    items = list(product(blocks_of(rows, height, thread_count), enumerate(tiles.slices(n, parts))))
    threads.for_each(work, items, thread_count, long=rows.size > threads.LONG_ENTRIES)
    if parts > 1:
        bits, positions = best_of_parts(bits, positions, k, order)
    shape = -1, num_groups, k
    return bits.view(order.unsigned).reshape(shape), positions.reshape(shape)


@inlined
def is_worse(key: Key, position: int, other_key: Key, other_position: int) -> bool:
    return (key < other_key) | (key == other_key) & (position > other_position)  # type: ignore[no-any-return]


@inlined
def sink(keys: Pointer, positions: Pointer, size: int, place: int, key: Key, at: int) -> None:
    """Puts an entry into a heap whose root is its worst, at the free `place` or below it."""
    while 2 * place + 1 < size:
        left, right = 2 * place + 1, min(2 * place + 2, size - 1)
        child = left + is_worse(keys[right], positions[right], keys[left], positions[left])
        if is_worse(key, at, keys[child], positions[child]):
            break
        keys[place], positions[place] = keys[child], positions[child]
        place = child
    keys[place], positions[place] = key, at


@routine
def make_heap(keys: Pointer, positions: Pointer, size: int) -> None:
    for place in range(size // 2 - 1, -1, -1):
        sink(keys, positions, size, place, keys[place], positions[place])


@routine
def _fill_heaps(
    row: Pointer,
    step: int,
    n: int,
    tile: Tile,
    order: Constants,
    bars: Pointer,
    sizes: Pointer,
    all_keys: Pointer,
    all_positions: Pointer,
) -> None:
    """A heap is a plain list until it is full. From then on its bar is just above its root."""
    k, listed, outside = tile.k, advance(sizes, tile.num_groups), np.uint64(tile.num_groups)
    for start in range(0, n, BATCH):
        count = 0
        for at in range(start, min(start + BATCH, n)):
            number = min(np.uint64(integer_at(tile.groups, at, 0)), outside)
            listed[count] = at
            reaches = clamp(to_keys(row[at * step], order), order) >= bars[number]
            count += reaches & (number != outside)
        for entry in range(count):
            group = integer_at(tile.groups, listed[entry], 0)
            prefetch(all_keys, group * tile.pitch)
            prefetch(all_positions, group * tile.pitch)
        for entry in range(count):
            at = listed[entry]
            group, key = (
                integer_at(tile.groups, at, 0),
                clamp(to_keys(row[at * step], order), order),
            )
            keys = advance(all_keys, group * tile.pitch)
            positions, size = advance(all_positions, group * tile.pitch), sizes[group]
            if size < k:
                keys[size], positions[size], sizes[group] = key, at, size + 1
                if size + 1 < k:
                    continue
                make_heap(keys, positions, k)
            elif key > keys[0]:
                sink(keys, positions, k, 0, key, at)
            bars[group] = keys[0] + (keys[0] < order.ceiling)


@routine
def _sort(keys: Pointer, positions: Pointer, size: int) -> None:
    """Turns a heap into a list with the best first."""
    for last in range(size - 1, 0, -1):
        key, at = keys[last], positions[last]
        keys[last], positions[last] = keys[0], positions[0]
        sink(keys, positions, last, 0, key, at)


@kernel
def _select(
    rows: Array,
    tile: Tile,
    order: Constants,
    bar_array: Array,
    size_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    """The heaps lie where the results will be."""
    bars, sizes = pointer_to(bar_array), pointer_to(size_array)
    keys, positions = pointer_to(bits_array), pointer_to(position_array)
    outers, inners, n = rows.shape
    step = rows.strides[2] // rows.itemsize
    for outer in range(outers):
        for inner in range(inners):
            for group in range(tile.num_groups):
                bars[group], sizes[group] = order.floor, 0
            row = row_at(rows, outer, inner)
            _fill_heaps(row, step, n, tile, order, bars, sizes, keys, positions)
            for group in range(tile.num_groups):
                size = sizes[group]
                if size < tile.k:
                    make_heap(keys, positions, size)
                _sort(keys, positions, size)
                for place in range(size):
                    keys[place] = bits_behind(keys[place], row, positions[place] * step, order)
                    position = tile.origin + positions[place]
                    positions[place] = integer_at(tile.labels, position, position)
                for place in range(size, tile.k):
                    keys[place], positions[place] = order.padding, -1
                keys, positions = advance(keys, tile.pitch), advance(positions, tile.pitch)
