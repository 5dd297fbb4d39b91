"""The tree that runs every reduction, for Dask arrays and for jobs.

Leaves read chunks, merges combine a few states at a time, and a root makes the outputs. Where
states are large, an `Exchange` takes the place of the merges, and moves only what can win.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, cast

from dtopk.core import checks, config
from dtopk.core.boxes import Box, counted_from, extent, whole
from dtopk.core.query import Query
from dtopk.graph import capacity as limits
from dtopk.graph.capacity import Capacity
from dtopk.graph.exchange import Exchange, Run, entries_wanted
from dtopk.graph.lanes import Keeper, Lanes
from dtopk.graph.steps import conclude, cut, finalize, merge
from dtopk.graph.tasks import ChunkRef, Graph, Node, Step
from dtopk.local.ladders import Spacing
from dtopk.reductions.base import Reduction
from dtopk.reductions.ranking import Ranked, Ranking, is_ranked

MOST_RUNS = 256  # beyond one for each thread; each costs an exchange two tasks and a ladder

Leaves: TypeAlias = Sequence[ChunkRef] | Sequence[Node]  # the chunks, or else the state of each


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
        self.on_host = on_host
        self.is_large = reduction.state_bytes(rows) >= limits.LARGE_BYTES
        self.width = width or checks.integer("split_every", config.get("split-every"), minimum=2)
        size = config.chunk_bytes(capacity.device)
        self.lanes_for = partial(Lanes, graph, capacity, blocks, keeper, size // 4)
        self.merge_room = math.inf if width else min(size, capacity.state_bytes)
        graph.depends_on(capacity, self.width, self.merge_room, size)

    def roots(
        self, leaves: Leaves, rows: Box, is_contiguous: bool, wanted: Sequence[Box]
    ) -> list[Step]:
        """The outputs for the `wanted` boxes of the result, which lie in `rows`, in C order.

        `leaves` come in the order of the row. The boxes have the answer's axes last.
        """
        return _Block(self, leaves, rows, is_contiguous, wanted).roots()

    def concluded(self, sources: Sequence[ChunkRef], rows: Box) -> Any:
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
        self.sources = [leaf for leaf in leaves if isinstance(leaf, ChunkRef)]
        self.given = [leaf for leaf in leaves if isinstance(leaf, Node)]
        self.in_order = is_contiguous and not any(source.holder for source in self.sources)
        reduction, self.passes, self.is_large = tree.reduction, 1, tree.is_large
        if reduction.rereads and len(self.sources) > 1:
            (reduction, self.passes), self.is_large = reduction.passes(rows), True
        self.reduction: Any = reduction  # after a first pass, the step that gives the next one's
        count = math.prod(size if size >= 0 else 1 for size in extent(rows))  # NaN is unknown
        self.state_bytes = size = reduction.state_bytes(count)
        self.lanes = tree.lanes_for(self.sources, is_contiguous, size)
        self.fits = size <= self.capacity.state_bytes
        self.query = None  # that of a ranking with a k, whose winners can be exchanged
        if is_ranked(reduction) and reduction.ranking.query.k and reduction.result_bytes(count):
            self.query = reduction.ranking.query
        self.cuts_ranks = bool(self.query) and extent(wanted[0])[-1] < reduction.answer[-1]

    def roots(self) -> list[Step]:
        ranking = self._exchanged()
        if ranking is None:
            self.read(self.passes - 1)
            return self._merged(self._leaves(is_merged=True))
        self.reduction = ranking
        exchange = Exchange(self.tree.graph, ranking, self.rows, self.in_order, self.tree.on_host)
        if not (self.fits or ranking.ranking.query.windows):
            runs = [*(Run(node.step) for node in self.given), *self.lanes.short_runs(ranking)]
            return exchange.roots(runs, self.wanted)
        nodes = self._leaves()
        held = self.capacity.threads * self.capacity.state_bytes
        while len(nodes) > self.capacity.threads and (
            len(nodes) > MOST_RUNS or sum(map(self._bytes_of, nodes)) > held
        ):
            nodes = self._merged_once(nodes)
        if len(nodes) == 1 or not self._ladders_pay(nodes, ranking.ranking.query):
            return self._merged(nodes)
        is_persisted = not self.given and all(s.holder and not s.load for s in self.sources)
        return exchange.roots([Run(node.step, None, is_persisted) for node in nodes], self.wanted)

    def read(self, passes: int) -> None:
        """Adds passes that come before the one that is finalized."""
        for _ in range(passes):
            nodes = self._mergeable(self._leaves())
            self.reduction = self.add(conclude, self.reduction, *(node.step for node in nodes))

    def _exchanged(self) -> Ranked | None:
        """The reduction, with sorted states, if an exchange may be better than merges."""
        if (query := self.query) is None:
            return None
        if len(self.given) == 1 and not query.sorted:
            return None  # a chunk that is a whole row has not been sorted
        is_sent = self.tree.is_large and self.capacity.workers > 1
        if self.fits and (len(self.sources or self.given) == 1 or not (is_sent or self.cuts_ranks)):
            return None
        return cast(Ranked, self.reduction.with_k(query.length))

    def _ladders_pay(self, nodes: Sequence[Node], query: Query) -> bool:
        if self.cuts_ranks and not query.windows:
            return True
        k, groups = query.length, math.prod(self.reduction.answer[:-1])
        lengths = [min(k, -(-node.length // groups) or k) for node in nodes]
        spacing = Spacing.of(k, len(nodes), 1)
        return spacing.entries_sent(entries_wanted(query), lengths) < sum(lengths)

    def _leaves(self, is_merged: bool = False) -> Sequence[Node]:
        """`is_merged` says that no exchange follows. Then a merge sorts, and lanes need not."""
        if self.given:
            return self.given
        lanes, reduction = list(self.lanes.divided(self.is_large)), self.reduction
        is_exact = self.query and isinstance(reduction, Ranking) and not self.query.windows
        if is_merged and is_exact and len(lanes) > 1:
            reduction = replace(reduction, query=reduction.query._replace(sorted=False))
        return [self.lanes.leaf(own, reduction) for own in lanes]

    def _bytes_of(self, node: Node) -> int:
        if self.query and 0 < node.length < (full := math.prod(self.reduction.answer)):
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
