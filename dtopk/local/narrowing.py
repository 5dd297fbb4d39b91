"""Finds ranks in rows that are read in pieces, from nothing but counts.

Each pass counts the entries of an interval into bins, and the next one takes the bin that holds the
rank. Once the key is known, the same search finds the position among the entries that tie. These
are the steps between the passes. Only those that say so wait for a GPU.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array, is_cupy, namespace
from dtopk.core.order import Order
from dtopk.core.ranks import Intervals, Picked, Ranks, Tally, bits_of, empty_tally
from dtopk.local.backends import rank_backend_for
from dtopk.local.candidates import MASKED
from dtopk.local.ranks import Piece, among_masked

MOST_BINS, FEWEST_BINS = 1 << 16, 16
COUNTS_BYTES = 8 << 20  # of a pass, unless even the fewest bins take more
LONGEST_TALLY = 1 << 31  # the kernels count in 32 bits
_ONE = np.uint64(1)
_EMPTY = Intervals(_ONE, *[np.uint64(0)] * 4)


class Stretch(NamedTuple):
    """The ends of a piece of a row, and the bin into which a pass has counted most of it."""

    first: int
    last: int
    fullest: int
    size: int  # of that bin, in this piece


class Descent(NamedTuple):
    """What the passes so far have shown. Most arrays have the shape `(rows, intervals)`.

    Where no position is wanted, one interval serves both ranks of a pair.
    """

    intervals: Intervals  # of the next pass; empty where a rank has been found
    rank: Array  # within the interval
    has_next: Array  # the upper rank of the pair is not the lower one
    is_masked: Array  # the rank lies among the masked entries, which come after all others
    found: Array  # the depth, or the position if one is wanted
    other: Array  # the depth of the upper rank, or the bits if a position is wanted
    counts: Array  # with shape (rows,)
    sizes: Array = None  # how many entries the intervals hold

    def reach(self) -> range:
        """The positions that the next pass has to read. This does wait for a GPU."""
        first, last, _, tied, _ = self.intervals
        if not (is_live := first <= last).any():
            return range(0)
        if not tied[is_live].all():
            return range(MASKED)
        return range(int(first[is_live].min()), int(last[is_live].max()) + 1)


class Digits(NamedTuple):
    """The constants of a search."""

    order: Order
    ranks: Ranks
    bits: int  # of a pass, which has `2**bits` bins
    position_bits: int

    @classmethod
    def of(cls, order: Order, ranks: Ranks, rows: int, n: int) -> "Digits":
        """For so many `rows` of at most `n` entries."""
        digits = cls(order, ranks, 0, max(n - 1, 1).bit_length())
        bins = min(COUNTS_BYTES // (4 * max(rows * digits.interval_count, 1)), MOST_BINS)
        bins = min(bins, max(4 * n, 256))  # most would stay empty
        return digits._replace(bits=max(bins, FEWEST_BINS).bit_length() - 1)

    @property
    def passes(self) -> int:
        """How many are enough for any data. The last position gets its own, to read the value."""
        for_keys = -(-8 * self.order.unsigned.itemsize // self.bits)
        return for_keys + self.ranks.indexed * (-(-self.position_bits // self.bits) + 1)

    @property
    def interval_count(self) -> int:
        return self.ranks.length if self.ranks.indexed else len(self.ranks.shares)

    @property
    def deepest(self) -> int:
        return (1 << 8 * self.order.unsigned.itemsize) - 1

    def everything(self, like: Array, rows: int) -> Intervals:
        """What the first pass looks at, for all the ranks."""
        last = self.deepest - self.ranks.least_key(self.order)
        fields = 0, last, max(self.deepest.bit_length() - self.bits, 0), 0, 0
        return Intervals(*(namespace(like).full((rows, 1), np.uint64(f)) for f in fields))

    def start(self, tally: Tally, masked: Array | int) -> Descent:
        """The search after its first pass, which also counted the `masked` entries of each row."""
        xp, visible = namespace(tally.counts), tally.counts[:, 0].sum(-1, np.int64)
        counts = visible if self.ranks.skips_nan else visible + masked
        ranks = self.ranks.of(counts)
        each = 1 + (self.ranks.paired and not self.ranks.indexed)
        rank, upper = ranks[:, ::each], ranks[:, each - 1 :: each]
        is_visible, nothing = rank < visible[:, None], xp.zeros(rank.shape, np.uint64)
        is_masked = ~is_visible & (counts[:, None] > 0)
        intervals = _choose(is_visible, self.everything(rank, len(rank)), _EMPTY)
        search = Descent(intervals, rank, upper != rank, is_masked, nothing, nothing, counts)
        search = self.step(search, tally)
        if not self.ranks.indexed:
            return search
        depth = np.uint64(self.deepest - self.order.floor)
        intervals = _choose(is_masked, self._ties(depth), search.intervals)
        rank = xp.where(is_masked, rank - visible[:, None], search.rank)
        return search._replace(intervals=intervals, rank=rank)

    def step(self, search: Descent, tally: Tally) -> Descent:
        """The search after one more pass."""
        xp, (first, last, shift, tied, depth) = namespace(tally.counts), search.intervals
        is_live, rank = first <= last, search.rank
        least, greatest, beyond, bits = (tally.ends[..., i] for i in range(4))
        greatest = ~greatest
        through = tally.counts.cumsum(-1, tally.counts.dtype)
        number, before, after = _bin_of(through, rank)

        start = first + (number << shift)
        low = xp.maximum(start, least)
        high = start + xp.minimum((_ONE << shift) - _ONE, greatest - start)
        _, width = xp.frexp((high - low).astype(np.float64))  # which may round up
        narrower = xp.minimum(width, shift.astype(np.int64)) - self.bits
        following = Intervals(low, high, xp.maximum(narrower, 0).astype(np.uint64), tied, depth)
        is_exact = (least == greatest) | ((shift == 0) & (tied == 0))

        if self.ranks.indexed:
            following = _choose(is_exact, self._ties(low), following)
            is_found, other = is_live & is_exact & (tied != 0), bits
        else:
            upper = rank + search.has_next
            in_later_bin = first + _bin_of(through, upper)[0]
            other = xp.where(upper < through[..., -1].astype(np.int64), in_later_bin, beyond)
            is_found, other = is_live & is_exact, xp.where(upper < after, low, other)
        return search._replace(
            intervals=_choose(is_live & ~is_found, following, _EMPTY),
            rank=rank - before,
            sizes=(after - before) * (is_live & ~is_found),
            found=xp.where(is_found, low, search.found),
            other=xp.where(is_found, other, search.other),
        )

    def among_stretches(
        self, search: Descent, stretches: Sequence[Stretch], read: Intervals
    ) -> Descent:
        """Spares a search of one row its first pass over positions, if its ties are heavy.

        `stretches` come from the pass that has `read` those intervals. If they do not overlap, and
        the ties fill the fullest bin of each that has any, they say which one holds the answer.
        Otherwise the search stays as it is. This waits for a GPU.
        """
        firsts, lasts, bins, sizes = np.array(sorted(stretches)).T
        if not search.intervals.tied.item() or (firsts[1:] <= lasts[:-1]).any():
            return search
        counts = sizes * (bins == ((search.intervals.depth - read.first) >> read.shift).item())
        if counts.sum() != search.sizes.item():
            return search
        number = np.searchsorted(counts.cumsum(), search.rank.item(), "right")
        first, last = int(firsts[number]), int(lasts[number])
        shift = max((last - first).bit_length() - self.bits, 0)
        full = partial(namespace(search.rank).full, (1, 1), dtype=np.uint64)
        intervals = search.intervals._replace(first=full(first), last=full(last), shift=full(shift))
        return search._replace(intervals=intervals, rank=search.rank - int(counts[:number].sum()))

    def picked(self, search: Descent) -> Picked:
        """The answer of a finished search. Positions of masked entries have the flag `MASKED`."""
        xp, order, is_void = namespace(search.found), self.order, search.counts[:, None] == 0
        positions = None
        if self.ranks.indexed:
            bits = search.other.astype(order.unsigned)
            positions = search.found.astype(np.int64) + search.is_masked * MASKED
            positions = xp.where(is_void, -1, positions)
        else:
            depths = xp.stack([search.found, search.other][: 1 + self.ranks.paired], -1)
            keys = ~depths.reshape(len(depths), self.ranks.length).astype(order.unsigned)
            bits = bits_of(keys, order)
        bits = xp.where(is_void, order.unsigned.type(order.padding), bits)
        return Picked(bits, positions, search.counts)

    def _ties(self, depth: Array) -> Intervals:
        fields = 0, (1 << self.position_bits) - 1, max(self.position_bits - self.bits, 0), 1
        first, last, shift, tied = map(np.uint64, fields)
        return Intervals(first, last, shift, tied, depth)


class Counter:
    """One pass over pieces of the same rows. `search` is None in the first. An `idle` pass takes
    nothing but totals."""

    def __init__(
        self, digits: Digits, search: Descent | None, like: Piece, idle: bool = False
    ) -> None:
        self.digits, xp = digits, namespace(like.bits)
        intervals = search.intervals if search else digits.everything(like.bits, like.rows)
        if idle:
            intervals = _choose(xp.ones((like.rows, 1), bool), _EMPTY, intervals)
        self._intervals = Intervals(*map(xp.asarray, intervals))
        self._tally = empty_tally(like.bits, like.rows, intervals.first.shape[1], 1 << digits.bits)
        self._earlier: Array | int = 0  # the counts that 32 bits had no more room for
        self._length = 0  # that has been read since
        self.masked: Array | int = 0
        # No array on a GPU has a mask.
        has_masked = search and not is_cupy(like.bits) and search.is_masked.any()
        self._masked_rows = search.is_masked if search and has_masked else None

    def add(self, piece: Piece, positions: Array | int, totals: Array | None) -> None:
        """`positions` is that of the piece's first entry, or has one for each."""
        order = self.digits.order
        if piece.masked is not None:
            self.masked = self.masked + piece.masked.sum(-1, np.int64).reshape(-1)
        if self._masked_rows is not None:
            if totals is not None:
                totals[...] = totals_of(piece, self.digits)
            piece, totals = among_masked(piece, order, self._masked_rows), None
        for start in range(0, piece.n if piece.rows else 0, LONGEST_TALLY):
            along = slice(start, start + LONGEST_TALLY)
            bits = piece.bits[..., along]
            where = None if piece.where is None else piece.where[..., along]
            if self._length + bits.shape[-1] >= 2 * LONGEST_TALLY:
                self._earlier, self._length = self.tally().counts.astype(np.uint64), 0
                self._tally.counts[...] = 0
            self._length += bits.shape[-1]
            own = positions + start if isinstance(positions, int) else positions[along]
            into = self._tally._replace(totals=totals)
            rank_backend_for(bits).tally(bits, where, order, self._intervals, own, into)

    def tally(self) -> Tally:
        if isinstance(self._earlier, int):
            return self._tally
        return self._tally._replace(counts=self._earlier + self._tally.counts)


def totals_of(piece: Piece, digits: Digits) -> Array:
    """Those of a `Tally`."""
    totals = namespace(piece.bits).zeros((piece.rows, 2), np.uint64)
    Counter(digits._replace(bits=0), None, piece, idle=True).add(piece, 0, totals)
    return totals


def pick_in_pieces(pieces: Sequence[Piece], order: Order, ranks: Ranks) -> Picked:
    """The entries at `ranks` of the rows that `pieces`, all in memory, would make if joined."""
    *starts, n = accumulate((piece.n for piece in pieces), initial=0)
    digits, search, reach = Digits.of(order, ranks, pieces[0].rows, n), None, range(n)
    for _ in range(digits.passes):
        counter = Counter(digits, search, pieces[0])
        for piece, start in zip(pieces, starts, strict=True):
            if reach.start < start + piece.n and start < reach.stop:
                counter.add(piece, start, None)
        tally = counter.tally()
        search = digits.step(search, tally) if search else digits.start(tally, counter.masked)
        if not (is_cupy(tally.counts) or (reach := search.reach())):
            break
    assert search is not None
    return digits.picked(search)


def _bin_of(through: Array, rank: Array) -> tuple[Array, Array, Array]:
    """The bin that holds `rank`, and how many entries come before it and before the next one."""
    xp, bins = namespace(through), through.shape[-1]
    through = xp.broadcast_to(through, (*rank.shape, bins))
    number = (through <= rank[..., None].astype(through.dtype)).sum(-1).clip(0, bins - 1)
    edges = xp.stack([xp.maximum(number - 1, 0), number], -1)
    counts = xp.take_along_axis(through, edges, -1).astype(np.int64)
    return number.astype(np.uint64), counts[..., 0] * (number > 0), counts[..., 1]


def _choose(condition: Array, then: Intervals, otherwise: Intervals) -> Intervals:
    xp = namespace(condition)
    return Intervals(*(xp.where(condition, *pair) for pair in zip(then, otherwise, strict=True)))
