"""Selection in a range of each row, or in consecutive segments of it.

Either way a range is a short row of its own, for which `rows.py` makes a plan on the spot.
"""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.core.query import clipped
from dtopk.cpu import ranking, short_rows, threads, tiles
from dtopk.cpu.compiling import Pointer, inlined, kernel
from dtopk.cpu.integers import Integers, integer_at
from dtopk.cpu.keys import Constants, bits_behind, constants_of
from dtopk.cpu.ranking import Space
from dtopk.cpu.rows import AHEAD, Flags, allocate_up_to, plan_in_kernel, select_in_row
from dtopk.cpu.tiles import TILES_PER_THREAD, Block, blocks_of
from dtopk.cpu.vectors import LANES, advance, pointer_at, pointer_to, prefetch, row_at


class Tile(NamedTuple):
    """What a kernel does with its piece of the rows, which begins at `origin` of the `n` in all."""

    origin: int
    n: int
    k: int
    settled: int
    pitch: int  # from one row's results to the next row's
    starts: Integers = Integers()  # one for each row of the piece
    lengths: Integers = Integers()
    offsets: Integers = Integers()  # if given, the bounds of `segments` ranges in every row
    segments: int = 1
    labels: Integers = Integers()


def within(
    rows: Array,
    k: int,
    order: Order,
    sorted: bool,
    starts: Array | None,
    lengths: Array | None,
    where: Array | None,
) -> Candidates:
    rows, constants = tiles.signed(rows), constants_of(order)
    flags = None if where is None else tiles.signed(where)
    outers, inners, n = rows.shape
    thread_count = threads.count_for(rows.nbytes)
    in_place = tiles.is_contiguous(rows) and (flags is None or tiles.is_contiguous(flags))
    parts = tiles.count_parts(rows, k, thread_count, in_place)
    height = outers * inners if in_place else tiles.packed_height(rows, parts)
    bits, positions = tiles.empty_pair((outers * inners, parts * k), rows)

    def work(item: tuple[Block, tuple[int, slice]]) -> None:
        (first, block), (part, along) = item
        piece = tiles.packed(rows[*block, along])
        kept = None if flags is None else tiles.packed(flags[*block, along])
        out = (array.reshape(-1)[(first * parts + part) * k :] for array in (bits, positions))
        if parts == 1 and short_rows.fits(piece, k):
            own = slice(first, first + piece.size // n)
            ranges = clipped(_entries(starts, own), _entries(lengths, own), n)
            short_rows.select_within(piece, k, constants, ranges, kept, *out)
            return
        bounds = Integers.of(starts, first), Integers.of(lengths, first)
        tile = Tile(along.start, n, k, 0 if sorted or parts > 1 else k, parts * k, *bounds)
        room = allocate_up_to(piece.shape[2], k, rows.dtype)
        if kept is None:
            _select(piece, tile, constants, *room, *out)
        else:
            _select_where(piece, (kept.ctypes.data, *kept.strides), tile, constants, *room, *out)

    items = list(product(blocks_of(rows, height, thread_count), enumerate(tiles.slices(n, parts))))
    threads.for_each(work, items, thread_count, long=rows.size > threads.LONG_ENTRIES)
    if parts == 1:
        return bits.view(order.unsigned), positions
    return best_of_parts(bits, positions, k, order)


def segments(
    rows: Array, k: int, order: Order, sorted: bool, offsets: Array, labels: Array | None
) -> Candidates:
    rows, constants = tiles.signed(rows), constants_of(order)
    outers, inners, n = rows.shape
    count, thread_count = len(offsets) - 1, threads.count_for(rows.nbytes)
    if tiles.is_contiguous(rows):
        parts, height = -(-TILES_PER_THREAD * thread_count // (outers * inners)), outers * inners
    else:
        parts = tiles.count_parts(rows, 1, thread_count, in_place=False)
        height = tiles.packed_height(rows, parts)
    bits, positions = tiles.empty_pair((outers * inners, count, k), rows)

    def work(item: tuple[Block, tuple[int, int]]) -> None:
        (first, block), (low, high) = item
        origin, end = (min(max(int(offsets[at]), 0), n) for at in (low, high))
        tile = Tile(origin, n, k, 0 if sorted else k, count * k)._replace(
            offsets=Integers.of(offsets, low), segments=high - low, labels=Integers.of(labels)
        )
        piece = tiles.packed(rows[*block, origin:end])
        out = (array.reshape(-1)[(first * count + low) * k :] for array in (bits, positions))
        _select(piece, tile, constants, *allocate_up_to(piece.shape[2], k, rows.dtype), *out)

    # Runs of segments that hold about as many entries each.
    even = np.linspace(offsets[0], offsets[-1], parts + 1)[1:-1].astype(offsets.dtype)
    cuts = np.unique([0, *np.searchsorted(offsets, even).clip(max=count), count]).tolist()
    items = list(product(blocks_of(rows, height, thread_count), pairwise(cuts)))
    threads.for_each(work, items, thread_count, long=rows.size > threads.LONG_ENTRIES)
    return bits.view(order.unsigned), positions


def best_of_parts(bits: Array, positions: Array, k: int, order: Order) -> Candidates:
    """Joins sorted, padded results that stand side by side in the order of their parts."""
    bits, places = within(bits[None], k, order, True, None, None, positions[None] >= 0)
    return bits, np.where(places < 0, -1, np.take_along_axis(positions, places, -1))


def _entries(array: Array | None, which: slice) -> Array | None:
    return None if array is None else array[which]


@inlined
def _range_of(tile: Tile, row: int, segment: int, width: int) -> tuple[int, int]:
    """Where a range begins and ends in the piece, which is `width` long."""
    if tile.offsets.itemsize:
        begin = min(max(integer_at(tile.offsets, segment, 0), 0), tile.n)
        end = min(max(integer_at(tile.offsets, segment + 1, 0), begin), tile.n)
    else:
        start = integer_at(tile.starts, row, 0)
        begin, end = min(max(start, 0), tile.n), tile.n
        if tile.lengths.itemsize:
            length = min(start, 0) + max(integer_at(tile.lengths, row, 0), 0)
            end = begin + min(max(length, 0), tile.n - begin)
    return min(max(begin - tile.origin, 0), width), min(max(end - tile.origin, 0), width)


@inlined
def _prefetch_next(rows: Array, outer: int, inner: int, tile: Tile) -> None:
    """A scan asks for memory ahead of itself, which does not help across a gap between ranges."""
    _, inners, width = rows.shape
    if inner + 1 < inners:
        begin, end = _range_of(tile, outer * inners + inner + 1, 0, width)
        for at in range(begin, min(end, begin + AHEAD), LANES):
            prefetch(row_at(rows, outer, inner + 1), at)


@inlined
def _select_in_range(
    row: Pointer,
    where: Flags,
    begin: int,
    n: int,
    tile: Tile,
    order: Constants,
    space: Space,
    peaks: Pointer,
    bits: Pointer,
    positions: Pointer,
) -> None:
    """`row` and `where` point to the range's `n` elements, at `begin` of the piece."""
    plan = plan_in_kernel(n, tile.k)
    count = select_in_row(row, where, n, tile.k, tile.settled, plan, order, space, peaks)
    for place in range(count):
        offset = space.ranked_positions[place]
        bits[place] = bits_behind(space.ranked_keys[place], row, offset, order)
        position = tile.origin + begin + offset
        positions[place] = integer_at(tile.labels, position, position)
    for place in range(count, tile.k):
        bits[place], positions[place] = order.padding, -1


@kernel
def _select(
    rows: Array,
    tile: Tile,
    order: Constants,
    arrays: tuple[Array, ...],
    peak_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    space, peaks = ranking.space_in(arrays), pointer_to(peak_array)
    outers, inners, width = rows.shape
    for outer in range(outers):
        for inner in range(inners):
            number = outer * inners + inner
            _prefetch_next(rows, outer, inner, tile)
            for segment in range(tile.segments):
                begin, end = _range_of(tile, number, segment, width)
                row = advance(row_at(rows, outer, inner), begin)
                target = number * tile.pitch + segment * tile.k
                bits = advance(pointer_to(bits_array), target)
                positions = advance(pointer_to(position_array), target)
                n = end - begin
                _select_in_range(row, None, begin, n, tile, order, space, peaks, bits, positions)


@kernel
def _select_where(
    rows: Array,
    flags: tuple[int, int, int, int],
    tile: Tile,
    order: Constants,
    arrays: tuple[Array, ...],
    peak_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    """`flags` is the address and the strides of a mask of the shape of `rows`."""
    space, peaks = ranking.space_in(arrays), pointer_to(peak_array)
    outers, inners, width = rows.shape
    for outer in range(outers):
        for inner in range(inners):
            number = outer * inners + inner
            _prefetch_next(rows, outer, inner, tile)
            begin, end = _range_of(tile, number, 0, width)
            row = advance(row_at(rows, outer, inner), begin)
            where = pointer_at(flags[0] + outer * flags[1] + inner * flags[2] + begin, np.int8(0))
            bits = advance(pointer_to(bits_array), number * tile.pitch)
            positions = advance(pointer_to(position_array), number * tile.pitch)
            n = end - begin
            _select_in_range(row, where, begin, n, tile, order, space, peaks, bits, positions)
