"""Approximate top-k: deals contiguous rows into windows, and ranks the windows' best entries."""

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.cpu import ranking
from dtopk.cpu.compiling import Pointer, inlined, kernel
from dtopk.cpu.keys import Constants, bits_behind, clamp
from dtopk.cpu.ranking import rank
from dtopk.cpu.rows import AHEAD
from dtopk.cpu.vectors import (
    LANES,
    advance,
    count_from,
    if_greater,
    load,
    maximum,
    minimum,
    pointer_to,
    prefetch,
    store,
    to_keys,
)
from dtopk.windows import Windows


def deal(rows: Array, order: Constants, windows: Windows, start: int, out: Pair) -> None:
    """The best entry of each window, for rows of fewer than 2^31 elements."""
    n, count = rows.shape[-1], windows.count
    # A lap wraps around once, so it is two runs of neighbouring positions in neighbouring windows.
    laps = np.arange(start // count, (start + n - 1) // count + 1)
    wraps = (laps + 1) * count - windows.shifts(laps)
    edges = np.append(np.stack([laps * count, wraps], axis=1) - start, n).clip(0, n)
    first_windows = windows.of(edges + start)
    # A window keeps its first entry unless a later one beats it. Two laps reach every window.
    firsts = np.full(count, -1, np.int32)
    for run in reversed(range(min(4, len(edges) - 1))):
        positions = np.arange(edges[run], edges[run + 1])
        firsts[first_windows[run] :][: len(positions)] = positions
    keys, leaders = np.empty(count, rows.dtype), np.empty_like(firsts)
    _deal(rows, order, edges, first_windows, firsts, keys, leaders, *out)


def best_of(dealt: Pair, k: int, order: Constants, out: Pair) -> None:
    """The best `k` of the windows' entries, sorted, with ties to the lower position."""
    bits, positions = (array.reshape(-1, array.shape[-1]) for array in dealt)
    by_key, by_position = (ranking.allocate(bits.shape[-1], t) for t in (bits.dtype, np.int64))
    _best_of(bits, positions, k, order, by_key, by_position, *out)


@inlined
def _challenge(
    row: Pointer, start: int, stop: int, order: Constants, keys: Pointer, leaders: Pointer
) -> None:
    """Lets each position of a run replace its window's leader. Both pointers go by position."""
    if stop - start < LANES:
        for at in range(start, stop):
            key = minimum(to_keys(row[at], order), order.ceiling)
            if key > keys[at]:
                keys[at], leaders[at] = key, at
        return
    for next_at in range(start, stop, LANES):
        at = min(next_at, stop - LANES)  # to meet a position twice changes nothing
        prefetch(row, at + AHEAD)
        new, old = minimum(to_keys(load(row, at), order), order.ceiling), load(keys, at)
        store(leaders, at, if_greater(new, old, count_from(at), load(leaders, at)))
        store(keys, at, maximum(new, old))


@kernel
def _deal(
    rows: Array,
    order: Constants,
    edges: Array,
    first_windows: Array,
    first_array: Array,
    key_array: Array,
    leader_array: Array,
    bits_array: Array,
    position_array: Array,
) -> None:
    firsts, keys, leaders = pointer_to(first_array), pointer_to(key_array), pointer_to(leader_array)
    bits, positions = pointer_to(bits_array), pointer_to(position_array)
    count = len(key_array)
    outer_step, inner_step = rows.strides[0] // rows.itemsize, rows.strides[1] // rows.itemsize
    for outer in range(rows.shape[0]):
        for inner in range(rows.shape[1]):
            row = advance(pointer_to(rows), outer * outer_step + inner * inner_step)
            for window in range(count):
                keys[window], leaders[window] = order.floor, firsts[window]
            for run in range(len(edges) - 1):
                start, stop = edges[run], edges[run + 1]
                lead = first_windows[run] - start
                _challenge(row, start, stop, order, advance(keys, lead), advance(leaders, lead))
            for window in range(count):
                positions[window] = leader = leaders[window]
                bits[window] = (
                    order.padding if leader < 0 else bits_behind(keys[window], row, leader, order)
                )
            bits, positions = advance(bits, count), advance(positions, count)


@kernel
def _best_of(
    dealt_bits: Array,
    dealt_positions: Array,
    k: int,
    order: Constants,
    key_arrays: tuple[Array, ...],
    position_arrays: tuple[Array, ...],
    bits_array: Array,
    position_array: Array,
) -> None:
    by_key, by_position = ranking.space_in(key_arrays), ranking.space_in(position_arrays)
    bits, positions = pointer_to(bits_array), pointer_to(position_array)
    batch, count = dealt_bits.shape
    for row in range(batch):
        row_bits = advance(pointer_to(dealt_bits), row * count)
        row_positions = advance(pointer_to(dealt_positions), row * count)
        for window in range(count):
            key = clamp(to_keys(row_bits[window], order), order)
            by_key.keys[window] = order.floor if row_positions[window] < 0 else key
        cut = ranking.kth_key(by_key, count, k)

        # Windows are not in the order of their positions, so sort by position before the keys.
        found = 0
        for window in range(count):
            if clamp(to_keys(row_bits[window], order), order) >= cut and row_positions[window] >= 0:
                by_position.keys[found] = -row_positions[window]
                by_position.positions[found] = window
                found += 1
        rank(by_position, found, found, np.int64(0))
        for entry in range(found):
            by_key.positions[entry] = window = by_position.ranked_positions[entry]
            by_key.keys[entry] = clamp(to_keys(row_bits[window], order), order)
        rank(by_key, found, k, np.int64(0))

        for place in range(k):
            window = by_key.ranked_positions[place]
            bits[place] = row_bits[window] if place < found else order.padding
            positions[place] = row_positions[window] if place < found else -1
        bits, positions = advance(bits, k), advance(positions, k)
