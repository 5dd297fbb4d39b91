"""The passes that find a statistic's ranks in rows that come in several chunks.

Only counts travel. `dtopk.local.narrowing` has the search itself.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from dtopk.arrays import Array, namespace, on_device_of
from dtopk.core.boxes import Box, extent
from dtopk.core.order import Order
from dtopk.core.ranks import Picked, Ranks, Tally
from dtopk.local import listing
from dtopk.local.candidates import MASKED
from dtopk.local.narrowing import LONGEST_TALLY, Counter, Descent, Digits, Stretch, totals_of
from dtopk.local.positions import ravel, unravel
from dtopk.local.ranks import mark, piece_of
from dtopk.reductions.base import UNKNOWN_LENGTH, Chunk, Output, Reduction, Region, State

UNKNOWN_ROWS = 4096  # that are planned for where Dask does not know
_NOTHING: State = None, {}
_CHANGED = (
    "a chunk of the array changed between two passes over it; if the array is random or its files "
    "are being written, persist it first"
)


class Settled(NamedTuple):
    """The fields of `Picked` for a batch that is flattened, and then two more."""

    bits: Array
    positions: Array | None
    counts: Array
    competing: Array | int  # how many entries of each row would count if NaN did
    batch: tuple[int, ...]


class Seen(NamedTuple):
    """What a pass saw of one chunk."""

    box: tuple[int, ...]  # its shape along the row
    row_shape: tuple[int, ...]
    first: int  # the positions of its first and last entries
    last: int
    checksum: int

    @property
    def length(self) -> int:
        return math.prod(self.box)


Chunks: TypeAlias = Mapping[tuple[int, ...], Seen]  # by their origins, without the empty ones


@dataclass(frozen=True, eq=False)
class Narrowing(Reduction):
    """One pass for `goal`. Its state is `_NOTHING` if it has read no chunk.

    Otherwise that has a tally's counts and ends, how many entries of each row compete and how many
    are masked, the shape of the batch, the entries or stretches that it has listed, and the
    `Chunks`.
    """

    goal: Reduction
    axes: tuple[int, ...]
    digits: Digits
    is_sized: bool  # otherwise the origins of the chunks are not their true ones
    # What earlier passes have shown.
    search: Descent | None = None
    unsettled: range = range(MASKED)  # the positions that still matter
    lists: bool = False  # so few entries are left that this pass lists them
    competing: Array | int = 0
    batch: tuple[int, ...] = ()
    seen: Chunks = field(default_factory=dict)

    @classmethod
    def of(cls, goal: Reduction, order: Order, ranks: Ranks, rows: Box, n: float) -> Self:
        count, is_sized = math.prod(extent(rows)), not math.isnan(n)
        sizes = count if count >= 0 else UNKNOWN_ROWS, int(n) if is_sized else UNKNOWN_LENGTH
        return cls(goal, goal.axes, Digits.of(order, ranks, *sizes), is_sized)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self.goal.outputs

    @property
    def answer(self) -> tuple[int, ...]:
        return self.goal.answer

    def state_bytes(self, rows: int) -> int:
        return rows * self.digits.interval_count * ((4 << self.digits.bits) + 48)

    def reads(self, at: Region) -> bool:
        seen = self.seen.get(tuple(at.origin))
        return self.search is None or (seen is not None and self._wants(seen))

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        return next(self.scan([(arrays, at)], [], True))

    def scan(
        self, chunks: Iterable[Chunk], earlier: Sequence[State], in_order: bool
    ) -> Iterator[State]:
        """All the chunks go into one tally."""
        yield from earlier
        order, counter, competing = self.digits.order, None, 0
        seen: dict[tuple[int, ...], Seen] = {}
        listed: list[Any] = []
        notes_stretches = self._notes_stretches()
        for (x, where), at in chunks:
            if not self.reads(at):
                continue
            with on_device_of(x):
                piece = piece_of(x, where, self.axes, order)
                counter, batch = counter or Counter(self.digits, self.search, piece), piece.batch
                totals = namespace(piece.bits).zeros((piece.rows, 2), np.uint64)
                may_be_tied = self.search and self.digits.ranks.indexed
                positions = _positions(x, self.axes, at) if may_be_tied else 0
                before = counter.tally().counts.copy() if notes_stretches else None
                counter.add(piece, positions, totals)
                if self.lists:
                    listed += listing.inside(piece, order, self._search, positions)
                competing = competing + totals[:, 0].astype(np.int64)
                seen |= (own := _seen(totals, x.shape, self.axes, at, order))
                if before is not None:
                    added = (counter.tally().counts - before).reshape(-1)
                    fullest = int(added.argmax()), int(added.max())
                    listed += [Stretch(s.first, s.last, *fullest) for s in own.values()]
            del x, where, piece  # before the next chunk is computed
        if counter is None:
            yield _NOTHING
        else:
            yield *counter.tally()[:2], competing, counter.masked, batch, listed, seen

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        states = [state for state in states if state[0] is not None]
        if len(states) < 2:
            return states[0] if states else _NOTHING
        counts, ends, competing, masked, batches, lists, chunks = zip(*states, strict=True)
        seen = {origin: own for some in chunks for origin, own in some.items()}
        is_long = sum(own.length for own in seen.values()) >= 2 * LONGEST_TALLY
        with on_device_of(counts[0]):
            total = counts[0].astype(np.uint64 if is_long else np.uint32)
            for more in counts[1:]:
                total += more
            least = reduce(namespace(total).minimum, ends)
            return total, least, sum(competing), sum(masked), batches[0], [*chain(*lists)], seen

    def following(self, state: State) -> Self:
        wanted = {origin: own for origin, own in self.seen.items() if self._wants(own)}
        if self.search and state[-1] != wanted:
            raise RuntimeError(_CHANGED)
        if state[0] is None:
            return self
        counts, ends, competing, masked, batch, listed, seen = state
        tally, known = Tally(counts, ends, None), self
        with on_device_of(counts):
            if self.lists:
                search = listing.finished(self._search, self.digits.order, listed)
            elif self.search:
                search = self.digits.step(self.search, tally)
                if listed:
                    search = self.digits.among_stretches(search, listed, self.search.intervals)
            else:
                self.goal.check_length((), sum(own.length for own in seen.values()))
                search = self.digits.start(tally, masked)
                known = replace(self, competing=competing, batch=batch, seen=seen)
            lists = self.digits.ranks.indexed and listing.suits(search)
            return replace(known, search=search, unsettled=search.reach(), lists=lists)

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        last = self.following(state)
        with on_device_of(last._search.counts):
            picked = self.digits.picked(last._search)
            if picked.positions is not None and last.seen and not self.is_sized:
                picked = picked._replace(positions=_without_gaps(picked.positions, last.seen))
        return self.goal.finalize(Settled(*picked, last.competing, last.batch), rows)

    def marks(self, arrays: Sequence[Any], at: Region) -> Array:
        """After the last pass: where a chunk's entries are no worse than the one that was found."""
        x, order = arrays[0], self.digits.order
        with on_device_of(x):
            piece = piece_of(x, arrays[1], self.axes, order)
            seen = _seen(totals_of(piece, self.digits), x.shape, self.axes, at, order)
            if not seen.items() <= self.seen.items():
                raise RuntimeError(_CHANGED)
            xp, positions = namespace(piece.bits), _positions(x, self.axes, at)
            bits, cuts, counts = map(xp.asarray, self.digits.picked(self._search))
            if isinstance(positions, int):
                cuts = cuts - positions
            else:
                flags = (cuts >= MASKED) * MASKED
                cuts = xp.searchsorted(positions, cuts - flags, "right") - 1 + flags
            out = xp.empty(x.shape, bool)
            mark(piece, order, Picked(bits, cuts, counts), self.axes, out)
        return out

    @property
    def _search(self) -> Descent:
        assert self.search is not None
        return self.search

    def _notes_stretches(self) -> bool:
        """Whether one row has too many entries near its answer to list, as with heavy ties."""
        if not (self.search and self.digits.ranks.indexed) or self.lists:
            return False
        return self.search.rank.size == 1 and not self.search.intervals.tied.item()

    def _wants(self, seen: Seen) -> bool:
        return seen.first < self.unsettled.stop and seen.last >= self.unsettled.start


def _seen(
    totals: Array, shape: Sequence[int], axes: Sequence[int], at: Region, order: Order
) -> Chunks:
    box = [shape[axis] for axis in axes]
    last = ravel(
        [start + size - 1 for start, size in zip(at.origin, box, strict=True)], at.row_shape
    )
    checksum = int(totals[:, 1].sum()) % (1 << 8 * max(order.unsigned.itemsize, 4))  # no carries
    own = Seen(tuple(box), tuple(at.row_shape), at.start, int(last), checksum)
    return {tuple(at.origin): own} if own.length else {}


def _without_gaps(positions: Array, chunks: Chunks) -> Array:
    """The true positions, from those in a row whose chunks were set far apart."""
    xp, flags = namespace(positions), positions & MASKED
    spaced = unravel(positions - flags, next(iter(chunks.values())).row_shape)
    coordinates, shape = [], []
    for axis, coordinate in enumerate(spaced):
        starts, sizes = np.array(sorted({(at[axis], c.box[axis]) for at, c in chunks.items()})).T
        number = xp.searchsorted(xp.asarray(starts), coordinate, "right") - 1
        coordinates.append(coordinate - xp.asarray(starts + sizes - sizes.cumsum())[number])
        shape.append(int(sizes.sum()))
    return xp.where(positions < 0, -1, ravel(coordinates, shape) + flags)


def _positions(x: Array, axes: Sequence[int], at: Region) -> Array | int:
    """The position in the row of each entry of a chunk, or only the first if the rest follow it."""
    box, xp = [x.shape[axis] for axis in axes], namespace(x)
    if box[1:] == list(at.row_shape[1:]):
        return at.start
    sides = [xp.arange(start, start + size) for start, size in zip(at.origin, box, strict=True)]
    return ravel(xp.ix_(*sides), at.row_shape).reshape(-1)
