"""Approximate top-k: deals rows into windows and ranks those, or thins out an exact ranking."""

import math

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.core.windows import Windows
from dtopk.cpu import ranking, threads, tiles
from dtopk.cpu.compiling import Pointer, inlined, kernel, scratch
from dtopk.cpu.keys import Constants, bits_behind, clamp
from dtopk.cpu.ranking import rank
from dtopk.cpu.rows import AHEAD
from dtopk.cpu.vectors import (
    CACHE_LINE,
    LANES,
    advance,
    aligned,
    count_from,
    if_greater,
    load,
    maximum,
    minimum,
    pointer_to,
    prefetch,
    repeat,
    row_at,
    store,
    to_keys,
)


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
    keys, leaders = scratch(count, rows.dtype), scratch(count, np.int32)
    _deal(rows, order, edges, first_windows, firsts, keys, leaders, *out)


def best_of(dealt: Pair, k: int, order: Constants, out: Pair) -> None:
    """The best `k` of the windows' entries, sorted, with ties to the lower position."""
    bits, positions = (array.reshape(-1, array.shape[-1]) for array in dealt)
    by_key, by_position = (ranking.allocate(bits.shape[-1], t) for t in (bits.dtype, np.int64))
    _best_of(bits, positions, k, order, by_key, by_position, *out)


def enough(k: int, count: int) -> int:
    """How many entries almost surely fall in `k` different windows of `count`."""
    repeats = -count * math.log1p(-k / count) - k
    return k + math.ceil(repeats + 5 * math.sqrt(repeats)) + 2


def first_of_each_window(ranked: Pair, k: int, windows: Windows, start: int, n: int) -> Pair:
    """The first `k` of sorted entries from rows of length `n`, counting one for each window.

    A row in which they fall in fewer windows ends in position -1, and holds nothing of use.
    """
    out = tiles.empty_pair((*ranked[0].shape[:-1], k), ranked[0])
    arrays = [array.reshape(-1, array.shape[-1]) for array in (*ranked, *out)]
    first_lap, offset = divmod(start, windows.count)
    shifts = windows.shifts(first_lap + np.arange((offset + n) // windows.count + 1))

    def thin_out(some: slice) -> None:
        taken = np.zeros(windows.count // 64 + 1, np.int64)
        ranked_bits, ranked_positions, bits, positions = (array[some] for array in arrays)
        layout = windows.count, offset, shifts
        _thin_out(ranked_bits, ranked_positions, bits, positions, *layout, taken)

    # An entry takes about as long as reading a cache line.
    thread_count = min(len(arrays[0]), threads.count_for(CACHE_LINE * arrays[0].size))
    threads.for_each(thin_out, tiles.slices(len(arrays[0]), thread_count), thread_count)
    return out


@kernel
def _thin_out(
    ranked_bits: Array,
    ranked_positions: Array,
    bits: Array,
    positions: Array,
    count: int,
    offset: int,
    shifts: Array,
    taken: Array,
) -> None:
    """`taken` has a bit for each window."""
    batch, k = bits.shape
    for row in range(batch):
        found = 0
        for entry in range(ranked_bits.shape[1]):
            position = ranked_positions[row, entry]
            lap = np.int64(np.uint64(position + offset) // np.uint64(count))
            window = position + offset - lap * count + shifts[lap]
            window -= count if window >= count else 0
            bits[row, found], positions[row, found] = ranked_bits[row, entry], position
            found += ~taken[window >> 6] >> (window & 63) & 1
            taken[window >> 6] |= 1 << (window & 63)
            if found == k:
                break
        if found < k:
            positions[row, k - 1] = -1
        for word in range(len(taken)):
            taken[word] = 0


@inlined
def _challenge_vector(
    run: Pointer, start: int, window: int, order: Constants, keys: Pointer, leaders: Pointer
) -> None:
    prefetch(run, window + AHEAD)
    new, old = minimum(to_keys(load(run, window), order), order.ceiling), load(keys, window)
    # Positions only grow. A plain choice would compile to a masked store, which is slow on AMD.
    challengers = if_greater(new, old, count_from(start + window), repeat(np.int32(0)))
    store(leaders, window, maximum(load(leaders, window), challengers))
    store(keys, window, maximum(new, old))


@inlined
def _challenge(
    run: Pointer,
    start: int,
    first: int,
    end: int,
    order: Constants,
    keys: Pointer,
    leaders: Pointer,
) -> None:
    """Lets `run[window]`, at position `start + window`, replace that window's leader."""
    if end - first < LANES:
        for window in range(first, end):
            key = minimum(to_keys(run[window], order), order.ceiling)
            if key > keys[window]:
                keys[window], leaders[window] = key, start + window
        return
    # To meet an entry twice changes nothing, so the ends overlap and the rest is stored aligned.
    _challenge_vector(run, start, first, order, keys, leaders)
    for window in range(first + LANES & -LANES, end - LANES, LANES):
        _challenge_vector(run, start, window, order, keys, leaders)
    _challenge_vector(run, start, end - LANES, order, keys, leaders)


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
    firsts, keys, leaders = pointer_to(first_array), aligned(key_array), aligned(leader_array)
    bits, positions = pointer_to(bits_array), pointer_to(position_array)
    count = len(first_array)
    for outer in range(rows.shape[0]):
        for inner in range(rows.shape[1]):
            row = row_at(rows, outer, inner)
            for window in range(count):
                keys[window], leaders[window] = order.floor, firsts[window]
            for run in range(len(edges) - 1):
                first = first_windows[run]
                start, end = edges[run] - first, first + edges[run + 1] - edges[run]
                _challenge(advance(row, start), start, first, end, order, keys, leaders)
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
        # Any cut that k windows reach will do, and that of a few groups' maxima is quick to find.
        groups = min(count, 3 * k // 2 + LANES)
        for lap in range(groups, count, groups):
            for group in range(min(groups, count - lap)):
                by_key.keys[group] = max(by_key.keys[group], by_key.keys[lap + group])
        cut = ranking.kth_key(by_key, groups, k)

        # Windows are not in the order of their positions, so sort by position before the keys.
        found = 0
        for window in range(count):
            if clamp(to_keys(row_bits[window], order), order) >= cut and row_positions[window] >= 0:
                by_position.keys[found] = -row_positions[window]
                by_position.positions[found] = window
                found += 1
        rank(by_position, found, found, 0)
        for entry in range(found):
            by_key.positions[entry] = window = by_position.ranked_positions[entry]
            by_key.keys[entry] = clamp(to_keys(row_bits[window], order), order)
        rank(by_key, found, k, 0)

        for place in range(k):
            window = by_key.ranked_positions[place]
            bits[place] = row_bits[window] if place < found else order.padding
            positions[place] = row_positions[window] if place < found else -1
        bits, positions = advance(bits, k), advance(positions, k)
