"""Selects among logits and sums their exponentials, tile by tile, so that memory is read once."""

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array
from dtopk.core import softmax
from dtopk.core.order import Order
from dtopk.cpu import small, threads
from dtopk.cpu.loading import load

TILE_BYTES = 4 << 20  # stays in the last cache, and is worth the calls from Python


def select_and_sum(rows: Array, k: int, order: Order, temperature: float) -> tuple[Array, ...]:
    if rows.size <= cpu.SMALL or cpu.avoids_compiler():
        bits, positions = cpu.select(rows, k, order, True)
        peaks = softmax.widened(bits[..., :1], order)
        return bits, positions, _sums_in_numpy(rows, peaks, order, temperature)

    compiled, tiles = load("dtopk.cpu.compiled"), load("dtopk.cpu.tiles")
    summed = _sums_in_numpy if rows.itemsize == 8 else load("dtopk.cpu.exponentials").sums
    *batch, n = rows.shape
    (bits, positions), sums = tiles.empty_pair((*batch, k), rows), np.empty(batch)
    height = max(TILE_BYTES // (n * rows.itemsize), tiles.packed_height(rows, 1))
    # Threads share the tiles, or else the parts of each if those are long.
    parts = tiles.slices(n, -(-min(height * n, rows.size) * rows.itemsize // (2 * TILE_BYTES)))
    thread_count = threads.count_for(rows.nbytes) if len(parts) == 1 else 1

    def work(block: tuple[slice, slice]) -> None:
        tile, found = rows[block], []
        bits[block], positions[block] = compiled.select(tile, k, order, True)
        peaks = softmax.widened(bits[block][..., :1], order)

        def add(part: slice) -> None:
            found.append((part.start, summed(tile[..., part], peaks, order, temperature)))

        threads.for_each(add, parts, threads.count_for(tile.nbytes) if len(parts) > 1 else 1)
        sums[block] = sum(part for _, part in sorted(found))

    blocks = [block for _, block in tiles.blocks_of(rows, height, thread_count)]
    threads.for_each(work, blocks, thread_count)
    return bits, positions, sums


def _sums_in_numpy(rows: Array, peaks: Array, order: Order, temperature: float) -> Array:
    *batch, n = rows.shape
    flat, peaks, sums = rows.reshape(-1, n), peaks.reshape(-1, 1), np.zeros(rows.size // n)
    height = max(1, small.TILE // n)
    for top in range(0, len(flat), height):
        some = slice(top, top + height)
        for start in range(0, n, small.TILE):
            logits = softmax.widened(flat[some, start : start + small.TILE], order)
            sums[some] += softmax.weights(logits, peaks[some], temperature).sum(-1)
    return sums.reshape(batch)
