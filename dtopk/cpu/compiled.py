"""Chooses a kernel by the layout of the rows, runs it over tiles, and joins the parts of a row."""

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.core.order import Order
from dtopk.core.windows import Windows
from dtopk.cpu import approximate, columns, short_rows, threads, tiles
from dtopk.cpu import rows as contiguous
from dtopk.cpu.keys import constants_of
from dtopk.cpu.vectors import LANES

TINY_ROW = 48  # rows up to this long are turned into columns, so that each takes one lane
WINDOWS_PER_WINNER = 3  # with fewer, so many winners share one that dealing the row is quicker
WINDOWS_PER_TILE = 1 << 17  # bounds the memory for windows that are only there to be ranked


def select(rows: Array, k: int, order: Order, sorted: bool) -> Pair:
    rows, constants = tiles.signed(rows), constants_of(order)
    thread_count = threads.count_for(rows.nbytes)
    outers, inners, n = rows.shape
    lanes_fit = k <= columns.MOST_K and inners >= LANES
    side_by_side = tiles.is_contiguous(rows.swapaxes(1, 2))
    by_column = lanes_fit and (side_by_side or (n <= TINY_ROW and not short_rows.fits(rows, k)))
    in_place = side_by_side if by_column else tiles.is_contiguous(rows)
    parts = tiles.count_parts(rows, k, thread_count, in_place)
    if by_column:
        parts = max(parts, -(-n // tiles.LONGEST_PART))

    def work(tile: Array, start: int, out: Pair) -> None:
        if by_column and tile.shape[1] >= LANES:
            columns.select(tiles.packed(tile.swapaxes(1, 2)).swapaxes(1, 2), k, constants, out)
        elif short_rows.fits(tile, k):
            short_rows.select(tiles.packed(tile), k, constants, out)
        else:
            contiguous.select(tiles.packed(tile), k, constants, sorted and parts == 1, out)

    height = outers * inners if in_place else tiles.packed_height(rows, parts)
    bits, positions = tiles.run(work, rows, k, parts, height, thread_count)
    if parts == 1:
        return bits[0].view(order.unsigned), positions[0]
    # Equal keys stand in the order of their positions within a part, and so in all the parts.
    bits, positions = (np.concatenate(array, axis=-1) for array in (bits, positions))
    bits, places = select(bits, k, order, sorted)
    return bits, np.take_along_axis(positions, places, -1)


def select_windows(rows: Array, k: int | None, order: Order, windows: Windows, start: int) -> Pair:
    n = rows.shape[2]
    if k is None or not WINDOWS_PER_WINNER * k <= windows.count <= n:
        return _deal(rows, k, order, windows, start)
    # The answer is the exact ranking without the entries whose window holds a better one.
    ranked = select(rows, min(n, approximate.enough(k, windows.count)), order, True)
    bits, positions = approximate.first_of_each_window(ranked, k, windows, start, n)
    for outer, inner in np.argwhere(positions[..., -1] < 0):  # too few were left
        row = np.s_[outer : outer + 1, inner : inner + 1]
        bits[row], positions[row] = _deal(rows[row], k, order, windows, start)
    return bits, positions


def _deal(rows: Array, k: int | None, order: Order, windows: Windows, start: int) -> Pair:
    rows, constants = tiles.signed(rows), constants_of(order)
    thread_count, in_place = threads.count_for(rows.nbytes), tiles.is_contiguous(rows)
    parts = tiles.count_parts(rows, windows.count, thread_count, in_place)
    parts = max(parts, -(-rows.shape[2] // tiles.LONGEST_PART))
    height = rows.shape[0] * rows.shape[1] if in_place else tiles.packed_height(rows, parts)

    def deal(tile: Array, offset: int, out: Pair) -> None:
        approximate.deal(tiles.packed(tile), constants, windows, start + offset, out)

    if k is not None and parts == 1:

        def deal_and_rank(tile: Array, offset: int, out: Pair) -> None:
            dealt = tiles.empty_pair((*tile.shape[:2], windows.count), tile)
            deal(tile, offset, dealt)
            approximate.best_of(dealt, k, constants, out)

        height = min(height, -(-WINDOWS_PER_TILE // windows.count))
        bits, positions = tiles.run(deal_and_rank, rows, k, 1, height, thread_count)
        return bits[0].view(order.unsigned), positions[0]

    bits, positions = _best_part(
        tiles.run(deal, rows, windows.count, parts, height, thread_count), order
    )
    if k is not None:
        dealt = bits, positions
        bits, positions = tiles.empty_pair((*rows.shape[:2], k), rows)
        approximate.best_of(dealt, k, constants, (bits, positions))
    return bits.view(order.unsigned), positions


def _best_part(dealt: Pair, order: Order) -> Pair:
    """For each window, the best of its entries in the parts."""
    (bits, *later_bits), (positions, *later_positions) = dealt
    for rivals, rival_positions in zip(later_bits, later_positions, strict=True):
        beaten = order.keys(rivals.view(order.unsigned)) > order.keys(bits.view(order.unsigned))
        wins = (rival_positions >= 0) & (beaten | (positions < 0))
        bits, positions = np.where(wins, rivals, bits), np.where(wins, rival_positions, positions)
    return bits, positions
