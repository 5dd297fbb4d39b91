"""The tree that runs every reduction, for Dask arrays and for jobs.

Leaves read chunks, merges combine a few states at a time, and a root makes the outputs. Where
states are large, a leaf is a *lane*: a chain of tasks that folds many chunks into one state on one
worker. And in place of the merges, an `Exchange` moves only what can win.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, Protocol, TypeAlias

from dask.task_spec import List, Task

from dtopk.arrays import Array, on_device_of
from dtopk.core import checks, config
from dtopk.core.boxes import Box, counted_from, extent, whole
from dtopk.graph import capacity as limits
from dtopk.graph.capacity import Capacity
from dtopk.graph.exchange import Exchange, Run
from dtopk.graph.tasks import Graph, Node, Source, Step
from dtopk.local.ladders import Spacing
from dtopk.local.transport import sendable
from dtopk.reductions.base import Reduction, Region, State
from dtopk.reductions.ranking import Ranking

# Past these sizes a task's own cost is lost in its work. Larger tasks would only leave a worker's
# other threads idle, and call more spilled chunks back into memory at once.
LEAF_BYTES = {"cpu": 256 << 20, "gpu": 8 << 30}
# Data that is this many times the size of a state hides the cost of sorting that state once more.
READ_PER_STATE = 32
SPARE_LANES = 16  # that a cluster gets if the data allows, for workers that join or are quicker
MOST_RUNS = 256  # beyond one for each thread; each costs an exchange two tasks and a ladder


Leaves: TypeAlias = Sequence[Source] | Sequence[Node]  # the chunks, or else the state of each


class Keeper(Protocol):
    """Makes the leaves of a job that keeps their states, or goes on from kept ones."""

    def lane_count(self, sources: Sequence[Source]) -> int:
        """Into how many leaves they go where states are small."""

    def folding(self, sources: Sequence[Source], lane: Sequence[Source]) -> Callable[..., State]:
        """`fold` for these sources of `lane`, which takes none of the arguments that list them."""


class Tree:
    """Adds to `graph` the tasks for each of `blocks` blocks of rows, which have `rows` in all.

    `on_host` has the outputs of a GPU delivered as NumPy arrays. `width` is how many states a merge
    takes, and by default follows from their size.
    """

    def __init__(
        self,
        graph: Graph,
        reduction: Reduction,
        capacity: Capacity,
        rows: int,
        blocks: int,
        on_host: bool,
        width: int | None = None,
        keeper: Keeper | None = None,
    ) -> None:
        self.graph, self.reduction, self.capacity = graph, reduction, capacity
        self.blocks, self.on_host, self.keeper = blocks, on_host, keeper
        self.is_large = reduction.state_bytes(rows) >= limits.LARGE_BYTES
        self.width = width or checks.integer("split_every", config.get("split-every"), minimum=2)
        self.fold_room = (size := config.chunk_bytes(capacity.device)) // 4
        self.merge_room = math.inf if width else min(size, capacity.state_bytes)
        graph.depends_on(capacity, self.width, self.merge_room, size)

    def roots(
        self, leaves: Leaves, rows: Box, is_contiguous: bool, wanted: Sequence[Box]
    ) -> list[Step]:
        """The outputs for the `wanted` boxes of the result, which lie in `rows`, in C order.

        `leaves` come in the order of the row. The boxes have the answer's axes last.
        """
        return _Block(self, leaves, rows, is_contiguous, wanted).roots()

    def concluded(self, sources: Sequence[Source], rows: Box) -> Any:
        """What follows the last pass of a reduction that `rereads`: a step, or with one chunk the
        reduction itself."""
        block = _Block(self, sources, rows, False, [])
        if len(sources) > 1:
            block.read(block.passes)
        return block.reduction


class _Block:
    """Plans one block of rows."""

    def __init__(
        self,
        tree: Tree,
        leaves: Leaves,
        rows: Box,
        is_contiguous: bool,
        wanted: Sequence[Box],
    ) -> None:
        self.tree, self.add, self.capacity = tree, tree.graph.add, tree.capacity
        self.rows, self.wanted = rows, wanted
        self.sources = [leaf for leaf in leaves if isinstance(leaf, Source)]
        self.given = [leaf for leaf in leaves if isinstance(leaf, Node)]
        self.is_contiguous = is_contiguous
        self.in_order = is_contiguous and not any(source.holder for source in self.sources)
        reduction, self.passes, self.is_large = tree.reduction, 1, tree.is_large
        if reduction.rereads and len(self.sources) > 1:
            (reduction, self.passes), self.is_large = reduction.passes(rows), True
        self.reduction: Any = reduction  # after a first pass, the step that gives the next one's
        count = math.prod(size if size >= 0 else 1 for size in extent(rows))  # NaN is unknown
        self.state_bytes = size = reduction.state_bytes(count)
        self.fits = size <= self.capacity.state_bytes
        self.ranking = None
        if isinstance(reduction, Ranking) and not reduction.query.windows and size:
            self.ranking = reduction
        self.cuts_ranks = bool(self.ranking) and extent(wanted[0])[-1] < reduction.answer[-1]

    def roots(self) -> list[Step]:
        ranking = self._exchanged()
        if ranking is None:
            self.read(self.passes - 1)
            return self._merged(self._leaves(is_merged=True))
        self.reduction = ranking
        exchange = Exchange(self.tree.graph, ranking, self.rows, self.in_order, self.tree.on_host)
        if not self.fits:
            runs = [*(Run(node.step) for node in self.given), *map(self._run, self._short_runs())]
            return exchange.roots(runs, self.wanted)
        nodes = self._leaves()
        held = self.capacity.threads * self.capacity.state_bytes
        while len(nodes) > self.capacity.threads and (
            len(nodes) > MOST_RUNS or sum(map(self._bytes_of, nodes)) > held
        ):
            nodes = self._merged_once(nodes)
        if len(nodes) == 1 or not (self.cuts_ranks or self._ladders_pay(nodes)):
            return self._merged(nodes)
        return exchange.roots([Run(node.step) for node in nodes], self.wanted)

    def read(self, passes: int) -> None:
        """Adds passes that come before the one that is finalized."""
        for _ in range(passes):
            nodes = self._mergeable(self._leaves())
            self.reduction = self.add(conclude, self.reduction, *(node.step for node in nodes))

    def _exchanged(self) -> Ranking | None:
        """The ranking, with sorted states, if an exchange may be better than merges."""
        if (ranking := self.ranking) is None or math.isnan(sum(extent(self.rows))):
            return None
        if self.cuts_ranks and ranking.query.length != ranking.answer[-1]:
            return None  # which entry a search drops is known only from the whole row
        if len(self.given) == 1 and not ranking.query.sorted:
            return None  # a chunk that is a whole row has not been sorted
        is_sent = self.tree.is_large and self.capacity.workers > 1
        if self.fits and (len(self.sources or self.given) == 1 or not (is_sent or self.cuts_ranks)):
            return None
        return ranking.with_k(ranking.query.length)

    def _ladders_pay(self, nodes: Sequence[Node]) -> bool:
        *groups, k = self.reduction.answer
        lengths = [min(k, -(-node.length // math.prod(groups))) for node in nodes]
        return Spacing.of(k, len(nodes), 1).entries_sent(lengths) < sum(lengths)

    def _leaves(self, is_merged: bool = False) -> Sequence[Node]:
        """`is_merged` says that no exchange follows. Then a merge sorts, and lanes need not."""
        if self.given:
            return self.given
        lanes, reduction = list(self._lanes()), self.reduction
        if is_merged and self.ranking and len(lanes) > 1:
            reduction = replace(reduction, query=reduction.query._replace(sorted=False))
        return [self._lane(own, reduction) for own in lanes]

    def _lanes(self) -> Iterator[Sequence[Source]]:
        """The chunks of each leaf.

        To select in a chunk that a worker holds is often quicker than to schedule a task, so a leaf
        takes many of those. A chunk that another task computes gets its own, which Dask fuses.
        """
        is_large = self.is_large
        for own in self._by_holder():
            if own[0].holder and not is_large:
                yield from _in_parts(own, -(-_bytes_of(own) // LEAF_BYTES[self.capacity.device]))
            elif len(own) > 1 and is_large:
                yield from _in_parts(own, self._lane_count(own))
            elif self.tree.keeper:
                yield from _in_parts(own, self.tree.keeper.lane_count(own))
            else:
                yield from ([source] for source in own)

    def _by_holder(self) -> list[list[Source]]:
        found: dict[Any, list[Source]] = defaultdict(list)
        for number, source in enumerate(self.sources):
            found[source.holder or (None if source.load else number)].append(source)
        return list(found.values())

    def _lane_count(self, sources: Sequence[Source]) -> int:
        """Just enough that all threads have as much to do, since each lane holds a state."""
        (_, workers, threads, _), blocks = self.capacity, self.tree.blocks
        if sources[0].holder:
            threads = -(-threads // workers)
        count = min(threads // math.gcd(threads, blocks), -(-4 * threads // blocks))
        if workers > 1 and not sources[0].holder:
            worthwhile = _bytes_of(sources) // (2 * READ_PER_STATE * max(1, self.state_bytes))
            count = max(count, min(worthwhile, SPARE_LANES // blocks))
        return count

    def _lane(self, sources: Sequence[Source], reduction: Any) -> Node:
        if len(sources) == 1 and not (source := sources[0]).load:
            return Node(self.add(select, reduction, source.at, *source.arguments), source.length)
        step_bytes = LEAF_BYTES[self.capacity.device]
        earlier: list[Step] = []
        if not sources[0].holder:
            step_bytes = max(step_bytes, READ_PER_STATE * self.state_bytes)
        for own in _in_parts(sources, -(-_bytes_of(sources) // step_bytes)):
            earlier = [self.add(*self._leaf(own, reduction, sources), *earlier, label="fold")]
        return Node(earlier[0], sum(source.length for source in sources))

    def _leaf(
        self, sources: Sequence[Source], reduction: Any, lane: Sequence[Source] = ()
    ) -> tuple[Any, ...]:
        """The function and the arguments of a task that reads `sources`."""
        if keeper := self.tree.keeper:
            return keeper.folding(sources, lane), reduction, self.is_contiguous, self.tree.fold_room
        loads, places = [source.load for source in sources], List(*(s.at for s in sources))
        arguments = List(*(List(*source.arguments) for source in sources))
        return fold, reduction, self.is_contiguous, self.tree.fold_room, loads, places, arguments

    def _short_runs(self) -> Iterator[Sequence[Source]]:
        """Where no task can hold a full state, groups of so few chunks that theirs is small."""
        for own in self._by_holder():
            size = self.state_bytes * sum(s.length for s in own) // math.prod(self.reduction.answer)
            yield from _in_parts(own, -(-size // self.capacity.chunk_bytes))

    def _run(self, sources: Sequence[Source]) -> Run:
        """Runs together are larger than the answer, so they are read twice rather than held."""
        if len(self.reduction.answer) == 1 and (sources[0].load or sources[0].holder):
            return Run(None, lambda reduction: Task(None, *self._leaf(sources, reduction)))
        return Run(self.add(*self._leaf(sources, self.reduction), label="fold"))

    def _bytes_of(self, node: Node) -> int:
        if self.ranking and 0 < node.length < (full := math.prod(self.reduction.answer)):
            return self.state_bytes * node.length // full
        return self.state_bytes

    def _merges(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Neighbours that one task can merge. It holds them all."""
        room, width = max(self.tree.merge_room, 2 * self.state_bytes), self.tree.width
        if width * self.state_bytes <= room:
            return [list(nodes[first : first + width]) for first in range(0, len(nodes), width)]
        groups: list[list[Node]] = [[]]
        size = 0
        for node in nodes:
            size += (own := self._bytes_of(node))
            if len(groups[-1]) == width or size > room:
                groups.append([])
                size = own
            groups[-1].append(node)
        return groups

    def _merged_once(self, nodes: Sequence[Node]) -> list[Node]:
        merged = []
        for group in self._merges(nodes):
            steps, lengths = zip(*group, strict=True)
            step = self.add(merge, self.reduction, self.in_order, *steps) if steps[1:] else steps[0]
            merged.append(Node(step, sum(lengths)))
        return merged

    def _mergeable(self, nodes: Sequence[Node]) -> Sequence[Node]:
        while len(nodes) > self.tree.width or len(self._merges(nodes)) > 1:
            nodes = self._merged_once(nodes)
        return nodes

    def _merged(self, nodes: Sequence[Node]) -> list[Step]:
        nodes = self._mergeable(nodes)
        options = self.reduction, self.in_order, self.rows, self.tree.on_host
        root = self.add(finalize, *options, *(node.step for node in nodes))
        everything = (*self.rows, *whole(self.tree.reduction.answer))
        if len(self.wanted) == 1 and str(self.wanted[0]) == str(everything):  # sizes may be NaN
            return [root]
        return [self.add(cut, root, counted_from(everything, box)) for box in self.wanted]


def _bytes_of(sources: Sequence[Source]) -> int:
    return sum(source.nbytes for source in sources)


def _in_parts(sources: Sequence[Source], count: int) -> list[Sequence[Source]]:
    count = max(1, min(count, len(sources)))
    return [sources[a:b] for a, b in pairwise(len(sources) * i // count for i in range(count + 1))]


def select(reduction: Reduction, at: Region, *arrays: Any) -> State:
    with on_device_of(arrays[0]):  # Dask's threads start on GPU 0, wherever the chunks are
        return reduction.chunk(arrays, at)


def fold(
    reduction: Reduction,
    in_order: bool,
    room: int,
    loads: Sequence[Callable[..., Sequence[Any]] | None],
    places: Sequence[Region],
    arguments: Sequence[Sequence[Any]],
    *earlier: State,
) -> State:
    chunks = (
        (load(*own) if load else own, at)
        for load, at, own in zip(loads, places, arguments, strict=True)
        if reduction.reads(at)
    )
    with on_device_of(next(chain(*arguments, *earlier), None)):
        if len(places) == 1 and not earlier and reduction.reads(places[0]):
            return reduction.chunk(*next(chunks))
        return reduction.fold(chunks if any(loads) else list(chunks), earlier, in_order, room)


def merge(reduction: Reduction, in_order: bool, *states: State) -> State:
    with on_device_of(states[0][0]):
        return reduction.combine(states, in_order)


def conclude(reduction: Reduction, *states: State) -> Reduction:
    return reduction.following(merge(reduction, False, *states))


def finalize(
    reduction: Reduction, in_order: bool, rows: Box, on_host: bool, *states: State
) -> tuple[Array, ...]:
    with on_device_of(states[0][0]):
        state = reduction.combine(states, in_order) if len(states) > 1 else states[0]
        return tuple(sendable(x, on_host) for x in reduction.finalize(state, rows))


def cut(outputs: Sequence[Array], box: Box) -> tuple[Array, ...]:
    return tuple(x[box].copy() for x in outputs)  # a view would keep the whole result alive
