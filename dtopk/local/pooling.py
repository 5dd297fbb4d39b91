"""The best entries of consecutive pieces of the same rows, on the CPU."""

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.core.query import Query
from dtopk.cpu.loading import load
from dtopk.local.merging import merge
from dtopk.local.rows import as_rows

# A piece of more than this many times k is quicker to select in than to compare with a bar.
LONGEST_PIECE = 64
PACKED_FROM = 1 << 20  # entries of a row; fewer take little memory to sort in any way


def suits(x: Array, n: int, query: Query) -> bool:
    """Whether a piece `x`, whose rows have length `n`, is best added to a pool."""
    is_plain = type(x) is np.ndarray and x.size > cpu.SMALL and not cpu.avoids_compiler()
    return is_plain and n < min(LONGEST_PIECE * query.length, load("dtopk.cpu.pool").LONGEST)


class Pooling:
    """Takes the pieces that begin at `start` of the row or later, in order."""

    def __init__(self, x: Array, axes: tuple[int, ...], query: Query, start: int) -> None:
        self._axes, self._query, self._start, self._stop = axes, query, start, start
        rows, self._batch = as_rows(x, axes)
        self._shape = rows.shape[:2]
        self._pool = load("dtopk.cpu.pool").Pool(*self._shape, query.length, query.order)

    def has_room(self, stop: int) -> bool:
        return bool(stop - self._start <= load("dtopk.cpu.pool").LONGEST)

    def add(self, x: Array, start: int) -> None:
        rows, _ = as_rows(self._query.order.bits(x), self._axes)
        self._pool.add(rows.reshape(*self._shape, -1), start - self._start)
        self._stop = start + rows.shape[-1]

    def candidates(self) -> Candidates:
        """They have indices as narrow as their positions allow. This ends the pooling."""
        bits, positions = (x.reshape(*self._batch, -1).copy() for x in self._pool.best())
        self._pool = None  # sorting needs the memory
        if self._stop > np.iinfo(positions.dtype).max:
            positions = positions.astype(np.int64)
        positions += self._start
        if not self._query.sorted:
            return bits, positions
        if bits.itemsize <= 4 and bits.shape[-1] >= PACKED_FROM:
            return _sorted_packed(bits, positions, self._query.order)
        return merge([(bits, positions)], self._query._replace(k=bits.shape[-1]), in_order=True)


def _sorted_packed(bits: Array, positions: Array, order: Order) -> Candidates:
    """Sorts each key with its place as one integer, in a third of the memory that a merge takes."""
    packed = (~order.keys(bits)).astype(np.uint64)
    packed <<= np.uint64(32)
    packed |= np.arange(bits.shape[-1], dtype=np.uint32)
    packed.sort()
    packed &= np.uint64((1 << 32) - 1)
    places = packed.view(np.int64)
    return np.take_along_axis(bits, places, -1), np.take_along_axis(positions, places, -1)
