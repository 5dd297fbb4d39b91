"""What a job to a store need not read: the result that it appends to, and a draft's checkpoints."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from dtopk.core import boxes
from dtopk.core.boxes import Box, Grid, extent, whole
from dtopk.graph.capacity import Capacity
from dtopk.graph.tasks import ChunkRef
from dtopk.jobs.appending import Earlier
from dtopk.jobs.leaves import JobLeaves, Load
from dtopk.jobs.spec import Spec
from dtopk.jobs.stores.checkpoints import Checkpoint, Shelf
from dtopk.reductions.base import Region, State
from dtopk.reductions.logprobs import Logprobs
from dtopk.reductions.ranking import Ranking

if TYPE_CHECKING:
    from dtopk.jobs.stores.draft import Draft

_MOST_BANDS_PER_THREAD = 8  # with more, finished blocks alone keep most of what a job has done


class Progress:
    """Cuts the input into sources that leave out what is known already.

    A part is a box of the row in the grid of the first run that saved a checkpoint. Where rows have
    an `earlier` result, that is their part 0, and takes the place of the boxes that it covers.
    `size` is how many bytes this run would read at once, and `limit` how many it may.
    """

    def __init__(
        self,
        spec: Spec,
        capacity: Capacity,
        size: int,
        limit: int,
        draft: "Draft | None" = None,
        earlier: Earlier | None = None,
    ) -> None:
        self._spec, self._capacity, self._earlier = spec, capacity, earlier
        self._draft = draft if isinstance(spec.reduction, Ranking | Logprobs) else None
        self._shelf: Shelf | None = None
        self._checkpoints: list[Checkpoint] = []
        self.read_entries = self.resumed_entries = 0

        grid = spec.grid(size, capacity.device)
        self.grid = numbered = _joined(grid, earlier.cuts()) if earlier else grid
        corner = earlier and list(earlier.shape)
        self._record = {"grid": numbered, "size": size, "earlier": corner}
        if self._draft and (found := Shelf.found(self._draft)):
            shelf, record, checkpoints = found
            if checkpoints and record["earlier"] == corner:
                self._shelf, self._checkpoints, numbered = shelf, checkpoints, record["grid"]
                finer = [self.grid] if record["size"] > limit else []
                self.grid = _joined(numbered, *finer, self._edges_of(checkpoints))
        self._numbered, self._along = (
            tuple(own[axis] for axis in spec.reduction.axes) for own in (numbered, self.grid)
        )

    @property
    def is_contiguous(self) -> bool:
        """Whether the sources of a band come in the order of the flattened row."""
        grids = self._numbered, self._along
        return all(boxes.are_contiguous(boxes.chunks_of(grid)) for grid in grids) and (
            not self._earlier or self._earlier.begins_rows
        )

    def keeper(self, bands: int) -> JobLeaves | None:
        """What makes the leaves for so many bands, unless they have no use for kept states."""
        threads, shelf = self._capacity.threads, None
        has_parts = any(len(cuts) > 2 for cuts in self._numbered)
        if self._draft and has_parts and bands <= _MOST_BANDS_PER_THREAD * threads:
            shelf = self._shelf or Shelf.new(self._draft, self._record)
        if shelf or self._checkpoints or self._earlier:
            return JobLeaves(shelf, self._capacity.device, threads / bands)
        return None

    def sources(self, rows: Box) -> list[ChunkRef]:
        spec, sources = self._spec, list[ChunkRef]()
        parts: list[Box] = boxes.cut(whole(self._row_shape), self._numbered)
        if earlier := self._earlier if self._earlier and self._earlier.has_rows(rows) else None:
            parts = [whole(earlier.row_shape), *(p for p in parts if not earlier.has_part(p))]
        chosen, number = self._chosen(rows), 0
        while number < len(parts):
            stop = number + 1
            if checkpoint := chosen.get(number):
                stop = checkpoint.parts.stop
                length = sum(math.prod(extent(part)) for part in parts[number:stop])
                self.resumed_entries += length * math.prod(extent(rows))
                own = [self._kept(partial(_load, self._shelf, checkpoint, rows), rows, length)]
            elif earlier and number == 0:
                most = None
                if self._state_bytes(rows) > self._capacity.state_bytes:
                    most = self._capacity.result_shape(spec.reduction, extent(rows))[len(rows) :]
                own = [self._kept(load, rows, n) for load, n in earlier.states(rows, most)]
            else:
                own = [self._read(rows, box) for box in boxes.cut(parts[number], self._along)]
            sources += _numbered(own, number, stop)
            number = stop
        return sources

    def _chosen(self, rows: Box) -> dict[int, Checkpoint]:
        """Checkpoints that hold `rows` and do not overlap, by their first parts."""
        chosen, taken = {}, set[int]()
        for checkpoint in sorted(self._checkpoints, key=lambda own: -len(own.parts)):
            sides = zip(checkpoint.rows, rows, strict=True)
            has_rows = all(a.start <= b.start and b.stop <= a.stop for a, b in sides)
            if has_rows and taken.isdisjoint(checkpoint.parts):
                chosen[checkpoint.parts.start] = checkpoint
                taken.update(checkpoint.parts)
        return chosen

    def _read(self, rows: Box, part: Box) -> ChunkRef:
        spec = self._spec
        sides = dict(zip((*spec.kept, *spec.reduction.axes), (*rows, *part), strict=True))
        box = tuple(sides[axis] for axis in sorted(sides))
        at = Region(rows, [side.start for side in part], self._row_shape)
        self.read_entries += (entries := math.prod(extent(box)))
        size = round(spec.input_bytes * entries / max(1, math.prod(spec.shape)))
        piece = Load(spec.reader(box, self._capacity.device), at)
        return ChunkRef(at, (), size, math.prod(extent(part)), piece)

    def _kept(self, load: "partial[State]", rows: Box, length: int) -> ChunkRef:
        at = Region(rows, [0] * len(self._along), self._row_shape)
        return ChunkRef(at, (), self._state_bytes(rows), length, Load(load, None))

    def _state_bytes(self, rows: Box) -> int:
        return self._spec.reduction.state_bytes(math.prod(extent(rows)))

    def _edges_of(self, checkpoints: Iterable[Checkpoint]) -> Grid:
        """Cuts that keep each band inside or outside the rows of each checkpoint."""
        cuts: Grid = tuple([] for _ in self._spec.shape)
        for checkpoint in checkpoints:
            for axis, side in zip(self._spec.kept, checkpoint.rows, strict=True):
                cuts[axis].extend((side.start, side.stop))
        return cuts

    @property
    def _row_shape(self) -> list[int]:
        return [self._spec.shape[axis] for axis in self._spec.reduction.axes]


def _joined(*grids: Grid) -> Grid:
    return tuple(sorted(set().union(*cuts)) for cuts in zip(*grids, strict=True))


def _numbered(sources: Sequence[ChunkRef], first: int, stop: int) -> Iterator[ChunkRef]:
    """`sources`, which together are the parts from `first` up to `stop`."""
    for source in sources:
        assert isinstance(source.load, Load)
        ends = first if source is sources[0] else None, stop if source is sources[-1] else None
        yield source._replace(load=Load(source.load.read, source.load.at, *ends))


def _load(shelf: Shelf | None, checkpoint: Checkpoint, rows: Box) -> State:
    """Those arrays of a state that have more axes than the batch begin with its axes."""
    assert shelf
    box = boxes.counted_from(checkpoint.rows, rows)
    return tuple(x[box].copy() if x.ndim > len(box) else x for x in shelf.load(checkpoint))
