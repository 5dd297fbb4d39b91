"""The tree that runs every reduction, for Dask arrays and for jobs.

Leaves read chunks, merges combine a few states at a time, and a root makes the outputs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dask.task_spec import List, TaskRef

from dtopk.arrays import Array, on_device_of
from dtopk.core import checks, config
from dtopk.core.boxes import Box, extent
from dtopk.graph.tasks import Graph
from dtopk.local.transport import sendable
from dtopk.reductions.base import Reduction, Region, State

# Past these sizes a task's own cost is lost in its work. Larger leaves would only leave a worker's
# other threads idle, and call more spilled chunks back into memory at once.
LEAF_BYTES = {"cpu": 256 << 20, "gpu": 4 << 30}


class Source(NamedTuple):
    """How a task comes by one chunk."""

    at: Region
    arguments: Sequence[Any]  # the operands or those of `load`, as values or as tasks
    nbytes: int
    load: Callable[..., Sequence[Any]] | None = None
    holder: str | None = None  # the worker that has the arguments; only a hint, as they may move


class Tree:
    """`on_host` has the outputs of a GPU delivered as NumPy arrays."""

    def __init__(
        self, graph: Graph, reduction: Reduction, device: str, on_host: bool, width: int | None
    ) -> None:
        self.graph, self.reduction, self.device, self.on_host = graph, reduction, device, on_host
        self.width = width

    def root(self, sources: Sequence[Source], rows: Box, is_contiguous: bool) -> TaskRef:
        """The outputs for `rows`, from `sources` in the order of the row."""
        reduction, width, add = self.reduction, self._width_for(rows), self.graph.add
        level = []
        for group in self._groups(sources):
            loads, places = (
                [source.load for source in group],
                List(*(source.at for source in group)),
            )
            arguments = List(*(List(*source.arguments) for source in group))
            level.append(add(select, reduction, is_contiguous, width, loads, places, arguments))
        in_order = is_contiguous and not any(source.holder for source in sources)
        while len(level) > width:
            groups = [level[first : first + width] for first in range(0, len(level), width)]
            level = [add(merge, reduction, in_order, *g) if g[1:] else g[0] for g in groups]
        return add(finalize, reduction, in_order, rows, self.on_host, *level)

    def _width_for(self, rows: Box) -> int:
        """A merge holds all its inputs, which are large where rows are many or k is large."""
        if self.width:
            return self.width
        widest = checks.integer("split_every", config.get("split-every"), minimum=2)
        size = self.reduction.state_bytes(math.prod(size for size in extent(rows) if size > 0))
        return max(2, min(widest, config.chunk_bytes(self.device) // max(1, size)))

    def _groups(self, sources: Sequence[Source]) -> list[list[Source]]:
        """The sources of each leaf. To select in a chunk that a worker holds is often quicker than
        to schedule a task, so one leaf takes many of those."""
        by_holder: dict[str | int, list[Source]] = defaultdict(list)
        for number, source in enumerate(sources):
            by_holder[source.holder or number].append(source)
        most = max(1, LEAF_BYTES[self.device] // max(1, *(source.nbytes for source in sources)))
        return [own[i : i + most] for own in by_holder.values() for i in range(0, len(own), most)]


def select(
    reduction: Reduction,
    in_order: bool,
    width: int,
    loads: Sequence[Any],
    places: Sequence[Region],
    arguments: Sequence[Sequence[Any]],
) -> State:
    chunks = (
        (load(*own) if load else own, at)
        for load, at, own in zip(loads, places, arguments, strict=True)
    )
    # Dask's threads start on GPU 0, wherever the chunks are.
    with on_device_of(arguments[0][0] if arguments[0] else None):
        return reduction.fold(chunks, [], in_order, width)


def merge(reduction: Reduction, in_order: bool, *states: State) -> State:
    with on_device_of(states[0][0]):
        return reduction.combine(states, in_order)


def finalize(
    reduction: Reduction, in_order: bool, rows: Box, on_host: bool, *states: State
) -> tuple[Array, ...]:
    with on_device_of(states[0][0]):
        state = reduction.combine(states, in_order) if len(states) > 1 else states[0]
        return tuple(sendable(x, on_host) for x in reduction.finalize(state, rows))
