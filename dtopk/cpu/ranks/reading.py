"""Reads rows as keys, in groups of 64, so that one word has a bit for each entry of a group."""

from collections.abc import Callable
from itertools import product

import numpy as np

from dtopk.arrays import Array
from dtopk.cpu import threads, tiles
from dtopk.cpu.compiling import Key, Pointer, inlined
from dtopk.cpu.keys import Constants, clamp
from dtopk.cpu.vectors import (
    LANES,
    if_set,
    lanes_below,
    lanes_clear,
    load,
    pointer_at,
    prefetch,
    repeat,
    store,
    to_keys,
)

GROUP = 64
AHEAD = 512  # elements between a prefetch and its use
WIDER = 4  # whole rows are long, so a tile of the usual size would read too little of each line
NO_FLAGS = np.ones((1, 1, 0), np.int8)  # stands for no `where`


def for_each_tile(work: Callable[[tuple[slice, slice]], None], rows: Array) -> None:
    """Shares out blocks of whole rows, each of which is small enough to copy if it must be."""
    outers, inners, n = rows.shape
    thread_count = threads.count_for(rows.nbytes)
    height = max(1, min(tiles.packed_height(rows, WIDER), outers * inners // thread_count))
    if tiles.is_contiguous(rows):
        height = max(height, min(outers * inners // thread_count, threads.LONG_ENTRIES // n))
    blocks = product(
        tiles.slices(outers, -(-outers // max(1, height // inners))),
        tiles.slices(inners, max(1, inners // height)),
    )
    threads.for_each(work, list(blocks), thread_count, long=rows.size > threads.LONG_ENTRIES)


def tile_of(rows: Array, where: Array | None, block: tuple[slice, slice]) -> tuple[Array, Array]:
    """A block of the rows and its flags, both contiguous along the row."""
    flags = NO_FLAGS if where is None else tiles.packed(tiles.signed(where[block]))
    return tiles.packed(tiles.signed(rows[block])), flags


def describe(flags: Array) -> Array:
    """The address and the strides of the flags, so that one compiled kernel takes any."""
    return np.array([flags.ctypes.data if flags.size else 0, *flags.strides[:2]], np.int64)


@inlined
def flags_address(described: Array, outer: int, inner: int) -> int:
    """Where the flags of a row are, or 0 if there are none."""
    address: int = described[0]
    return address + outer * described[1] + inner * described[2] if address else 0


@inlined
def flags_at(described: Array, outer: int, inner: int) -> Pointer:
    return pointer_at(flags_address(described, outer, inner), np.int8(0))


@inlined
def read_group(
    row: Pointer, flags: Pointer, has_flags: bool, at: int, n: int, order: Constants, keys: Pointer
) -> int:
    """Writes the keys from `at` on. Returns which compete; the others get the lowest key."""
    if at + GROUP > n:
        competing = 0
        for lane in range(0, GROUP, LANES):
            store(keys, lane, order.lowest)
        for lane in range(n - at):
            if not has_flags or flags[at + lane]:
                keys[lane] = clamp(to_keys(row[at + lane], order), order)
                competing |= 1 << lane
        return competing
    hidden = 0
    for lane in range(0, GROUP, LANES):
        prefetch(row, at + lane + AHEAD)
        vector = clamp(to_keys(load(row, at + lane), order), order)
        if has_flags:
            shown = load(flags, at + lane)
            vector = if_set(shown, vector, order.lowest)
            hidden |= lanes_clear(shown) << lane
        store(keys, lane, vector)
    return ~hidden


@inlined
def below(keys: Pointer, limit: Key) -> int:
    mask = 0
    for lane in range(0, GROUP, LANES):
        mask |= lanes_below(load(keys, lane), limit) << lane
    return mask


@inlined
def above(keys: Pointer, limit: Key) -> int:
    mask = 0
    for lane in range(0, GROUP, LANES):
        mask |= lanes_below(repeat(limit), load(keys, lane)) << lane
    return mask
