"""Chooses a kernel by the layout of the rows, runs it over tiles, and joins the parts of a row."""

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.cpu import columns, dealing, threads, tiles
from dtopk.cpu import rows as contiguous
from dtopk.cpu.keys import constants_of
from dtopk.order import Order
from dtopk.windows import Windows

WINDOWS_PER_TILE = 1 << 17  # bounds the memory for windows that are only there to be ranked


def select(rows: Array, k: int, order: Order, sorted: bool) -> Pair:
    rows, constants = _signed(rows), constants_of(order)
    thread_count = threads.count_for(rows.nbytes)
    by_column = rows.flags.aligned and not tiles.is_contiguous(rows) and columns.suits(rows, k)
    in_place = by_column or tiles.is_contiguous(rows)
    parts = tiles.count_parts(rows, k, thread_count, in_place)
    if by_column:
        parts = max(parts, -(-rows.shape[2] // tiles.LONGEST_PART))

    def work(tile: Array, start: int, out: Pair) -> None:
        if by_column and columns.suits(tile, k):
            columns.select(tile, k, constants, out)
        else:
            contiguous.select(tiles.packed(tile), k, constants, sorted and parts == 1, out)

    height = rows.size if in_place else tiles.packed_height(rows, parts)
    bits, positions = tiles.run(work, rows, k, parts, height, thread_count)
    if parts == 1:
        return bits[0].view(order.unsigned), positions[0]
    # Equal keys stand in the order of their positions within a part, and so in all the parts.
    bits, positions = (np.concatenate(array, axis=-1) for array in (bits, positions))
    bits, places = select(bits, k, order, sorted)
    return bits, np.take_along_axis(positions, places, -1)


def select_windows(rows: Array, k: int | None, order: Order, windows: Windows, start: int) -> Pair:
    rows, constants = _signed(rows), constants_of(order)
    thread_count, in_place = threads.count_for(rows.nbytes), tiles.is_contiguous(rows)
    parts = tiles.count_parts(rows, windows.count, thread_count, in_place)
    parts = max(parts, -(-rows.shape[2] // tiles.LONGEST_PART))
    height = rows.size if in_place else tiles.packed_height(rows, parts)

    def deal(tile: Array, offset: int, out: Pair) -> None:
        dealing.deal(tiles.packed(tile), constants, windows, start + offset, out)

    if k is not None and parts == 1:

        def deal_and_rank(tile: Array, offset: int, out: Pair) -> None:
            dealt = tiles.empty_pair((*tile.shape[:2], windows.count), tile)
            deal(tile, offset, dealt)
            dealing.best_of(dealt, k, constants, out)

        height = min(height, -(-WINDOWS_PER_TILE // windows.count))
        bits, positions = tiles.run(deal_and_rank, rows, k, 1, height, thread_count)
        return bits[0].view(order.unsigned), positions[0]

    bits, positions = _best_part(
        tiles.run(deal, rows, windows.count, parts, height, thread_count), order
    )
    if k is not None:
        dealt = bits, positions
        bits, positions = tiles.empty_pair((*rows.shape[:2], k), rows)
        dealing.best_of(dealt, k, constants, (bits, positions))
    return bits.view(order.unsigned), positions


def _best_part(dealt: Pair, order: Order) -> Pair:
    """For each window, the best of its entries in the parts, each of which fills every window."""
    bits, positions = dealt
    if len(bits) > 1:
        best = order.keys(bits.view(order.unsigned)).argmax(axis=0, keepdims=True)
        bits, positions = (np.take_along_axis(array, best, 0) for array in dealt)
    return bits[0], positions[0]


def _signed(rows: Array) -> Array:
    return np.asarray(rows).view(f"i{rows.itemsize}")
