"""Marks the entries that rank at or before a given one."""

import numpy as np

from dtopk.arrays import Array
from dtopk.core.order import Order
from dtopk.cpu import threads, tiles
from dtopk.cpu.compiling import kernel
from dtopk.cpu.keys import Constants, clamp, constants_of
from dtopk.cpu.ranks import reading
from dtopk.cpu.vectors import row_at, to_keys


def mark(rows: Array, order: Order, bits: Array, positions: Array, out: Array) -> None:
    rows, constants = tiles.signed(rows), constants_of(order)
    cuts = tiles.signed(order.keys(bits)) ^ constants.lowest
    cuts, positions, out = cuts[..., 0].copy(), positions[..., 0].copy(), out.view(np.int8)
    if rows.shape[1] > 1 and all(tiles.is_contiguous(a.swapaxes(1, 2)) for a in (rows, out)):

        def across(along: slice) -> None:
            target = reading.describe(out[..., along].swapaxes(1, 2))
            tile = rows[..., along].swapaxes(1, 2)
            _mark_across(tile, constants, cuts, positions - along.start, target)

        thread_count = threads.count_for(rows.nbytes)
        threads.for_each(across, tiles.slices(rows.shape[2], thread_count), thread_count)
        return

    def work(block: tuple[slice, slice]) -> None:
        in_place = tiles.is_contiguous(out)
        marks = out[block] if in_place else np.empty(out[block].shape, np.int8)
        cut = cuts[block].copy(), positions[block].copy()
        _mark_along(tiles.packed(rows[block]), constants, *cut, reading.describe(marks))
        if not in_place:
            out[block] = marks

    reading.for_each_tile(work, rows)


@kernel
def _mark_along(rows: Array, order: Constants, cuts: Array, positions: Array, out: Array) -> None:
    outers, inners, n = rows.shape
    for outer in range(outers):
        for inner in range(inners):
            row, marks = row_at(rows, outer, inner), reading.flags_at(out, outer, inner)
            cut, split = cuts[outer, inner], min(max(positions[outer, inner] + 1, 0), n)
            for at in range(split):
                marks[at] = clamp(to_keys(row[at], order), order) >= cut
            for at in range(split, n):
                marks[at] = clamp(to_keys(row[at], order), order) > cut


@kernel
def _mark_across(lines: Array, order: Constants, cuts: Array, positions: Array, out: Array) -> None:
    """For rows that lie side by side. `lines` has their positions on its middle axis."""
    outers, n, inners = lines.shape
    for outer in range(outers):
        cut, position = row_at(cuts, outer, 0), row_at(positions, outer, 0)
        for at in range(n):
            line, marks = row_at(lines, outer, at), reading.flags_at(out, outer, at)
            for inner in range(inners):
                key = clamp(to_keys(line[inner], order), order)
                marks[inner] = (key > cut[inner]) | ((key == cut[inner]) & (at <= position[inner]))
