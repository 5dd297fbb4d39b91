"""Cuts rows into tiles that a kernel can take, and shares those out among threads."""

from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import TypeAlias

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.cpu import threads
from dtopk.cpu.compiling import kernel
from dtopk.cpu.vectors import LANES, prefetch, row_at

# Fills a contiguous pair of results from a tile, which begins at the given position of its rows.
Work: TypeAlias = Callable[[Array, int, Pair], None]
Block: TypeAlias = tuple[int, tuple[slice, slice]]  # the number of its first row, and where it lies

LONGEST_PART = 1 << 30  # some kernels count positions in 32 bits
PACKED_BYTES = 1 << 19  # a copy of this size is still in cache when the kernel reads it
REDUCTION = 32  # a part is worth its merge if it is this many times as long as its result
TILES_PER_THREAD = 8  # rows differ in length, so threads need several to finish together
BAND = 8  # cache lines that are read side by side


def is_contiguous(rows: Array) -> bool:
    return bool(rows.flags.aligned and rows.strides[2] == rows.itemsize)


def signed(array: Array) -> Array:
    return np.asarray(array).view(f"i{array.itemsize}")


def empty_pair(shape: tuple[int, ...], like: Array) -> Pair:
    return np.empty(shape, like.dtype), np.empty(shape, np.int64)


def count_parts(rows: Array, length: int, thread_count: int, in_place: bool) -> int:
    """Into how many parts to cut each row, where every part gives `length` results."""
    outers, inners, n = rows.shape
    wanted = 1
    if not in_place:
        wanted = -(-n * min(inners, LANES) * rows.itemsize // PACKED_BYTES)
    if outers * inners < 4 * thread_count * (1 if is_contiguous(rows) else LANES):
        wanted = max(wanted, thread_count)
    return int(max(1, min(wanted, n // (REDUCTION * length))))


def run(work: Work, rows: Array, length: int, parts: int, height: int, thread_count: int) -> Pair:
    """Results of shape `(parts, outer, inner, length)`, from tiles of about `height` rows."""
    outers, inners, n = rows.shape
    bits, positions = empty_pair((parts, outers, inners, length), rows)
    long = rows.size > threads.LONG_ENTRIES
    if parts == thread_count == 1 and height >= outers * inners and not long:
        work(rows, 0, (bits[0], positions[0]))
        return bits, positions

    height = min(height, max(1, outers * inners * parts // thread_count))
    if long and is_contiguous(rows):  # after Ctrl-C, a thread should soon run out of work
        height = min(height, max(1, threads.LONG_ENTRIES * parts // n))
    # A tile is whole planes or some rows of one, so that its results are contiguous.
    blocks = product(
        slices(outers, -(-outers // max(1, height // inners))),
        slices(inners, max(1, inners // height)),
    )

    def run_tile(tile: tuple[tuple[slice, slice], tuple[int, slice]]) -> None:
        block, (part, along) = tile
        out = bits[part][block], positions[part][block]
        work(rows[*block, along], along.start, out)
        if along.start:
            np.add(out[1], along.start, out=out[1], where=out[1] >= 0)

    every_tile = list(product(blocks, enumerate(slices(n, parts))))
    threads.for_each(run_tile, every_tile, thread_count, long=long)
    return bits, positions


def blocks_of(rows: Array, height: int, thread_count: int) -> Iterator[Block]:
    """Runs of at most about `height` rows: whole planes, or some rows of one."""
    outers, inners, _ = rows.shape
    if thread_count > 1 and height >= outers * inners:
        height = -(-outers * inners // (TILES_PER_THREAD * thread_count))
    planes = max(1, height // inners)
    for outer, inner in product(range(0, outers, planes), range(0, inners, height)):
        yield outer * inners + inner, (slice(outer, outer + planes), slice(inner, inner + height))


def slices(size: int, count: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(size * i // count for i in range(count + 1))]


def packed_height(rows: Array, parts: int) -> int:
    """How many rows to copy at a time: enough to use whole cache lines of a transposed array."""
    fitting = PACKED_BYTES * parts // (rows.shape[2] * rows.itemsize)
    return int(max(fitting, LANES if _lie_side_by_side(rows) else 1))


def packed(tile: Array) -> Array:
    """`tile`, or a copy of it if its rows are not contiguous."""
    if is_contiguous(tile):
        return tile
    if not (tile.flags.aligned and _lie_side_by_side(tile)):
        return tile.copy()
    # Rows a power of two apart would compete for the same few places in the cache.
    outers, inners, n = tile.shape
    copy = np.empty((outers, inners, n + LANES), tile.dtype)
    _transpose(tile, copy)
    copy[..., n - n % BAND : n] = tile[..., n - n % BAND :]
    return copy[..., :n]


def _lie_side_by_side(rows: Array) -> bool:
    return bool(rows.shape[1] > 1 and abs(rows.strides[1]) < abs(rows.strides[2]))


@kernel
def _transpose(tile: Array, copy: Array) -> None:
    """NumPy would copy row by row, and fetch each cache line once for every element in it."""
    outers, inners, n = tile.shape
    step = tile.strides[2] // tile.itemsize
    for outer in range(outers):
        for start in range(0, n - BAND + 1, BAND):
            for inner in range(inners):
                source, target = row_at(tile, outer, inner), row_at(copy, outer, inner)
                prefetch(source, (start + 4 * BAND + inner % BAND) * step)
                for ahead in range(BAND):
                    target[start + ahead] = source[(start + ahead) * step]
