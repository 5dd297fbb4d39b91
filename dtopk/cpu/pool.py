"""Keeps the best entries of rows that arrive in pieces which are short beside k.

A piece costs one comparison an element, with a bar that k earlier entries have reached. What passes
is appended, and when about twice k have gathered, the worse half is dropped and the bar rises.
Entries stay in the order of their positions, so ties need no rule.
"""

import numpy as np

from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.cpu import tiles
from dtopk.cpu.compiling import Key, Pointer, inlined, kernel, routine
from dtopk.cpu.keys import Constants, clamp, constants_of
from dtopk.cpu.rows import AHEAD, WORD, reaching
from dtopk.cpu.vectors import LANES, advance, lowest_bit, pointer_to, prefetch, row_at, to_keys

LONGEST = 1 << 31  # positions are counted in 32 bits
_BUCKETS = 2048


class Pool:
    """The best `k` of each of `outer * inner` rows, of the `length` positions added so far."""

    def __init__(self, outer: int, inner: int, k: int, order: Order) -> None:
        self.length, self._k, self._order = 0, k, order
        shape = outer, inner, 2 * k + 2 * WORD
        self._bits = np.empty(shape, f"i{order.unsigned.itemsize}")
        self._positions = np.empty(shape, np.int32)
        # For each row: how many entries it holds, its bar, and whether nothing can beat that.
        self._marks = np.zeros((outer, inner, 3), np.int64)
        self._marks[..., 1] = constants_of(order).lowest
        self._counts = np.empty(_BUCKETS + 1, np.int64)

    def add(self, rows: Array, start: int) -> None:
        """`rows` is as for a back end, and begins at position `start`, past all earlier ones."""
        rows, options = tiles.signed(rows), (self._k, constants_of(self._order), self._counts)
        outers, inners, n = rows.shape
        height = inners if tiles.is_contiguous(rows) else tiles.packed_height(rows, 1)
        for outer in range(outers):
            for top in range(0, inners, height):
                own = outer, slice(top, top + height)
                held = self._bits[own], self._positions[own], self._marks[own]
                _add(tiles.packed(rows[outer : outer + 1, own[1]]), start, *options, *held)
        self.length += n

    def best(self) -> Candidates:
        """The winners in the order of their positions. The pool takes no more after this."""
        options = self._k, constants_of(self._order), self._counts
        _settle(self._bits, *options, self._positions, self._marks)
        kept = np.s_[..., : min(self._k, self.length)]
        return self._bits[kept].view(self._order.unsigned), self._positions[kept]


@inlined
def _key_at(bits: Pointer, entry: int, order: Constants) -> Key:
    return np.int64(clamp(to_keys(bits[entry], order), order))


@routine
def _drop_losers(
    bits: Pointer,
    positions: Pointer,
    mark: Pointer,
    k: int,
    spare: int,
    order: Constants,
    counts: Pointer,
) -> None:
    """Leaves a row's best entries, from `k` to `k + spare` of them, and raises its bar."""
    count, one = mark[0], np.uint64(1)
    top = bottom = _key_at(bits, 0, order)
    for entry in range(count):
        key = _key_at(bits, entry, order)
        top, bottom = max(top, key), min(bottom, key)

    # The k-th key is from `near` to `far` below the top. Each round counts a digit of that range.
    near, far, nearer, inside = np.uint64(0), np.uint64(top) - np.uint64(bottom), 0, count
    buckets = np.uint64(min(_BUCKETS, max(count // 4, 4)))
    while near < far and nearer + inside > k + spare:
        shift = np.uint64(0)
        while far - near >> shift >= buckets:
            shift += one
        for bucket in range(np.int64(buckets) + 1):
            counts[bucket] = 0
        for entry in range(count):
            offset = np.uint64(top) - np.uint64(_key_at(bits, entry, order)) - near
            counts[offset >> shift if offset <= far - near else buckets] += 1
        bucket = 0
        while nearer + counts[bucket] < k:
            nearer += counts[bucket]
            bucket += 1
        inside, near = counts[bucket], near + (np.uint64(bucket) << shift)
        far = near + min(far - near, (one << shift) - one)

    kept, room = 0, inside if near < far else k - nearer
    for entry in range(count):
        distance = np.uint64(top) - np.uint64(_key_at(bits, entry, order))
        is_inside = (distance - near <= far - near) & (room > 0)
        bits[kept], positions[kept] = bits[entry], positions[entry]
        kept += int((distance < near) | is_inside)
        room -= int(is_inside)
    worst = np.int64(np.uint64(top) - far)
    mark[0], mark[2] = kept, worst == order.ceiling
    mark[1] = worst if worst == order.ceiling else worst + 1  # a later tie loses


@kernel
def _add(
    rows: Array,
    start: int,
    k: int,
    order: Constants,
    counts: Array,
    all_bits: Array,
    all_positions: Array,
    marks: Array,
) -> None:
    _, inners, n = rows.shape
    capacity = all_bits.shape[1]
    for inner in range(inners):
        row, mark = row_at(rows, 0, inner), advance(pointer_to(marks), 3 * inner)
        bits = advance(pointer_to(all_bits), inner * capacity)
        positions = advance(pointer_to(all_positions), inner * capacity)
        for first in range(0, n, WORD):
            if mark[2]:
                break
            count, hits = mark[0], 0
            if n >= LANES:
                for lane in range(0, WORD, LANES):
                    prefetch(row, first + lane + AHEAD)
                hits = reaching(row, first, n, mark[1], order, None)
            else:
                for position in range(n):
                    hits |= int(to_keys(row[position], order) >= mark[1]) << position
            while hits:
                position = first + lowest_bit(hits)
                bits[count], positions[count] = row[position], start + position
                count += 1
                hits &= hits - 1
            mark[0] = count
            if count > capacity - WORD:
                _drop_losers(bits, positions, mark, k, k // 8, order, pointer_to(counts))


@kernel
def _settle(
    all_bits: Array, k: int, order: Constants, counts: Array, all_positions: Array, marks: Array
) -> None:
    outers, inners, capacity = all_bits.shape
    for row in range(outers * inners):
        mark = advance(pointer_to(marks), 3 * row)
        if mark[0] > k:
            bits = advance(pointer_to(all_bits), row * capacity)
            positions = advance(pointer_to(all_positions), row * capacity)
            _drop_losers(bits, positions, mark, k, 0, order, pointer_to(counts))
