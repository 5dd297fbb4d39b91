"""The leaves of a job to a store, which go on from kept states and save their own now and then."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from dtopk.core.boxes import Box, extent
from dtopk.cpu.loading import load
from dtopk.graph.tasks import ChunkRef
from dtopk.jobs.stores.checkpoints import Checkpoint, Shelf
from dtopk.reductions.base import Chunk, Reduction, Region, State

WORK_PER_SAVE = 20  # a process works this many times as long as it spends on checkpoints
LEAST_SECONDS = 0.25  # less work than this is not worth a checkpoint
# What a checkpoint is taken to cost until one has been timed.
_SECONDS_PER_SAVE, _SECONDS_PER_BYTE = 3e-3, 8e-9
# Small states share a leaf, and so a checkpoint, as long as all threads still end together.
_LEAVES_PER_THREAD, _MOST_SOURCES = 16, 32


@dataclass(frozen=True)
class Load:
    """The `load` of a source: one or more parts of some rows, or only a piece of one."""

    read: Callable[[], Sequence[Any]]
    at: Region | None  # None if `read` gives a state, on the host
    first: int | None = None  # the part with which it begins, unless it begins inside one
    stop: int | None = None  # likewise, the part before which it ends

    def __call__(self) -> Sequence[Any]:
        return self.read()


class JobLeaves(NamedTuple):
    """Gives the tree its leaves. Without a `shelf` they save nothing."""

    shelf: Shelf | None
    device: str
    threads_per_band: float

    def lane_count(self, sources: Sequence[ChunkRef]) -> int:
        if not self.shelf:
            return len(sources)
        balanced = round(_LEAVES_PER_THREAD * self.threads_per_band)
        return max(balanced, -(-len(sources) // _MOST_SOURCES))

    def folding(self, sources: Sequence[ChunkRef], lane: Sequence[ChunkRef]) -> "Stretch":
        pieces: list[Any] = [source.load for source in sources]
        head: Any = lane[0].load if lane else None
        if not (self.shelf and head and head.first is not None):
            return Stretch(pieces, self.device)
        saving = Saving(self.shelf, lane[0].at.rows, head.first, sources[-1] is lane[-1])
        return Stretch(pieces, self.device, saving)


class Saving(NamedTuple):
    """Where a stretch saves the state of its lane, which begins with the part `first` of `rows`."""

    shelf: Shelf
    rows: Box
    first: int
    ends_lane: bool


@dataclass(frozen=True)
class Stretch:
    """One task of a lane."""

    pieces: Sequence[Load]
    device: str
    saving: Saving | None = None

    def __call__(self, reduction: Reduction, in_order: bool, room: int, *earlier: State) -> State:
        left, held = deque(self.pieces), list(earlier)
        timer = self.saving and _Timer(self.saving, reduction)
        while left:
            if left[0].at is None:
                # Even alone it is merged, since the run that saved it may have left it unsorted.
                held = [reduction.combine([*held, _on(self.device, left.popleft()())], in_order)]
                continue
            chunks = _chunks(left, timer)
            if len(self.pieces) == 1 and not held:
                held = [reduction.chunk(*chunk) for chunk in chunks]
            else:
                held = [reduction.fold(chunks, held, in_order, room)]
            if timer:
                timer.save_if_due(held[0], is_last=not left)
        return held[0]


def _chunks(left: deque[Load], timer: "_Timer | None") -> Iterator[Chunk]:
    """Takes from `left` until it comes to a state, or a checkpoint is due."""
    while left and (at := left[0].at):
        piece, began = left.popleft(), time.perf_counter()
        yield piece(), at
        if timer and timer.interrupts(time.perf_counter() - began, piece.stop):
            return


def _on(device: str, state: Sequence[Any]) -> State:
    return tuple(map(load("cupy").asarray, state) if device == "gpu" else state)


@dataclass
class _Lane:
    unsaved: float = 0  # seconds of work
    saved: Checkpoint | None = None


@dataclass
class _Budget:
    """One process's account of a run. Work pays into it, and checkpoints are paid from it."""

    seconds: float
    price: float | None = None  # of the last checkpoint
    lanes: dict[str, _Lane] = field(default_factory=dict)


@lru_cache(maxsize=8)
def _budget_of(run: bytes) -> _Budget:
    return _Budget(-LEAST_SECONDS)


class _Timer:
    """Decides when a stretch saves."""

    def __init__(self, saving: Saving, reduction: Reduction) -> None:
        self._saving, self._budget = saving, _budget_of(saving.shelf.draft.owner)
        self._key = str((saving.rows, saving.first))
        self._lane = self._budget.lanes.setdefault(self._key, _Lane())
        size = reduction.state_bytes(math.prod(extent(saving.rows)))
        self._guess = WORK_PER_SAVE * (_SECONDS_PER_SAVE + _SECONDS_PER_BYTE * size)
        self._stop: int | None = None
        self._interrupted: float | None = None

    def interrupts(self, seconds: float, stop: int | None) -> bool:
        """Notes that a piece has been ranked, and says whether to save before the next."""
        self._stop = stop
        self._budget.seconds += seconds
        self._lane.unsaved += seconds
        if self._can_save() and self._lane.unsaved >= max(LEAST_SECONDS, self._price):
            self._interrupted = time.perf_counter()  # gathering the state is part of the price
        return self._interrupted is not None

    def save_if_due(self, state: State, is_last: bool) -> None:
        """`is_last` says that the stretch has no pieces left."""
        (shelf, rows, first, ends_lane), lane = self._saving, self._lane
        is_end, began = is_last and ends_lane, self._interrupted or time.perf_counter()
        if self._stop is not None and (self._interrupted or (is_end and self._can_save())):
            checkpoint = Checkpoint(rows, range(first, self._stop))
            # A task that runs a second time may come to the same checkpoint again.
            shelf.save(checkpoint, state, None if lane.saved == checkpoint else lane.saved)
            self._budget.price = WORK_PER_SAVE * (time.perf_counter() - began)
            self._budget.seconds -= self._budget.price
            lane.unsaved, lane.saved, self._interrupted = 0, checkpoint, None
        if is_end:
            self._budget.lanes.pop(self._key, None)

    @property
    def _price(self) -> float:
        return self._guess if self._budget.price is None else self._budget.price

    def _can_save(self) -> bool:
        return self._stop is not None and self._budget.seconds >= self._price
