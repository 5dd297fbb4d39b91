"""Shares out the chunks of a block of rows among the leaves of its tree.

Where states are large, a leaf is a *lane*: a chain of tasks that folds many chunks into one state
on one worker.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

from dask.task_spec import List, Task

from dtopk.graph.capacity import Capacity
from dtopk.graph.exchange import Run
from dtopk.graph.steps import fold, select
from dtopk.graph.tasks import ChunkRef, Graph, Node, Step
from dtopk.reductions.base import Reduction, State

# Past these sizes a task's own cost is lost in its work. Larger tasks would only leave a worker's
# other threads idle, and call more spilled chunks back into memory at once.
LEAF_BYTES = {"cpu": 256 << 20, "gpu": 8 << 30}
# Data that is this many times the size of a state hides the cost of sorting that state once more.
READ_PER_STATE = 32
SPARE_LANES = 16  # that a cluster gets if the data allows, for workers that join or are quicker


class Keeper(Protocol):
    """Makes the leaves of a job that keeps their states, or goes on from kept ones."""

    def lane_count(self, sources: Sequence[ChunkRef]) -> int:
        """Into how many leaves they go where states are small."""

    def folding(
        self, sources: Sequence[ChunkRef], lane: Sequence[ChunkRef]
    ) -> Callable[..., State]:
        """`fold` for these sources of `lane`, which takes none of the arguments that list them."""


@dataclass(frozen=True)
class Lanes:
    """Adds to `graph` the leaves that read the `sources` of one of `blocks` blocks of rows."""

    graph: Graph
    capacity: Capacity
    blocks: int
    keeper: Keeper | None
    room: int  # for the states that a task holds before it merges them
    sources: Sequence[ChunkRef]
    is_contiguous: bool
    state_bytes: int

    def divided(self, is_large: bool) -> Iterator[Sequence[ChunkRef]]:
        """The chunks of each leaf.

        To select in a chunk that a worker holds is often quicker than to schedule a task, so a leaf
        takes many of those. A chunk that another task computes gets its own, which Dask fuses.
        """
        for own in self._by_holder():
            if own[0].holder and not is_large:
                yield from _in_parts(own, -(-_bytes_of(own) // LEAF_BYTES[self.capacity.device]))
            elif len(own) > 1 and is_large:
                yield from _in_parts(own, self._count_for(own))
            elif self.keeper:
                yield from _in_parts(own, self.keeper.lane_count(own))
            else:
                yield from ([source] for source in own)

    def leaf(self, sources: Sequence[ChunkRef], reduction: Reduction | Step) -> Node:
        add = self.graph.add
        if len(sources) == 1 and not (source := sources[0]).load:
            return Node(add(select, reduction, source.at, *source.arguments), source.length)
        step_bytes = LEAF_BYTES[self.capacity.device]
        earlier: list[Step] = []
        if not sources[0].holder:
            step_bytes = max(step_bytes, READ_PER_STATE * self.state_bytes)
        for own in _in_parts(sources, -(-_bytes_of(sources) // step_bytes)):
            earlier = [add(*self._call(own, reduction, sources), *earlier, label="fold")]
        return Node(earlier[0], sum(source.length for source in sources))

    def short_runs(self, reduction: Reduction) -> Iterator[Run]:
        """Where no task can hold a full state, runs of so few chunks that theirs is small.

        Together they are larger than the answer, so they are read twice rather than held.
        """
        for own in self._by_holder():
            size = self.state_bytes * sum(s.length for s in own) // math.prod(reduction.answer)
            for sources in _in_parts(own, -(-size // self.capacity.chunk_bytes) or len(own)):
                if len(reduction.answer) == 1 and (sources[0].load or sources[0].holder):
                    yield Run(None, partial(self._task, sources))
                else:
                    yield Run(self.graph.add(*self._call(sources, reduction), label="fold"))

    def _by_holder(self) -> list[list[ChunkRef]]:
        found: dict[Any, list[ChunkRef]] = defaultdict(list)
        for number, source in enumerate(self.sources):
            found[source.holder or (None if source.load else number)].append(source)
        return list(found.values())

    def _count_for(self, sources: Sequence[ChunkRef]) -> int:
        """Just enough lanes that all threads have as much to do, since each lane holds a state."""
        (_, workers, threads, _), blocks = self.capacity, self.blocks
        if sources[0].holder:
            threads = -(-threads // workers)
        count = min(threads // math.gcd(threads, blocks), -(-4 * threads // blocks))
        if sources[0].holder and self._is_dear_to_merge:
            count = max(count, -(-_bytes_of(sources) // LEAF_BYTES["gpu"]))
        if workers > 1 and not sources[0].holder:
            worthwhile = _bytes_of(sources) // (2 * READ_PER_STATE * max(1, self.state_bytes))
            count = max(count, min(worthwhile, SPARE_LANES // blocks))
        return count

    @property
    def _is_dear_to_merge(self) -> bool:
        """States out of order are first sorted by position, in many times their memory. A GPU's
        tasks are so large that each had better keep its own state for the exchange."""
        is_large = self.state_bytes > self.capacity.chunk_bytes
        return self.capacity.device == "gpu" and is_large and not self.is_contiguous

    def _call(
        self, sources: Sequence[ChunkRef], reduction: Any, lane: Sequence[ChunkRef] = ()
    ) -> tuple[Any, ...]:
        """The function and the arguments of a task that reads `sources`."""
        options = reduction, self.is_contiguous, self.room
        if self.keeper:
            return self.keeper.folding(sources, lane), *options
        # Each nested task takes as long to pickle and to schedule as a small chunk to read.
        places: Any = [source.at for source in sources]
        places = List(*places) if any(isinstance(at, Task) for at in places) else places
        loads = [(source.load, len(source.arguments)) for source in sources]
        return fold, *options, loads, places, *(x for source in sources for x in source.arguments)

    def _task(self, sources: Sequence[ChunkRef], reduction: Any) -> Task:
        return Task(None, *self._call(sources, reduction))


def _bytes_of(sources: Sequence[ChunkRef]) -> int:
    return sum(source.nbytes for source in sources)


def _in_parts(sources: Sequence[ChunkRef], count: int) -> list[Sequence[ChunkRef]]:
    count = max(1, min(count, len(sources)))
    return [sources[a:b] for a, b in pairwise(len(sources) * i // count for i in range(count + 1))]
