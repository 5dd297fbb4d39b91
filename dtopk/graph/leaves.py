"""Lists the chunks of Dask arrays as the sources of a tree, with their places in the row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any

from dask.blockwise import BlockwiseDep, blockwise
from dask.highlevelgraph import Layer
from dask.task_spec import DataNode, List, Task, TaskRef

from dtopk.arrays import Array, is_dask
from dtopk.core import boxes
from dtopk.core.boxes import Block, Box, Grid
from dtopk.graph.alignment import Operands
from dtopk.graph.steps import select
from dtopk.graph.tasks import ChunkRef, Graph, Node
from dtopk.local.positions import ravel
from dtopk.reductions.base import UNKNOWN_LENGTH, Reduction, Region, State
from dtopk.reductions.unsized import Unsized


class ChunkList:
    """Lists the chunks of each block of rows."""

    def __init__(
        self,
        graph: Graph,
        reduction: Reduction,
        rooted: Reduction,
        operands: Operands,
        held: Mapping[Any, str],
    ) -> None:
        self.graph, self.axes, self.operands, self.held = graph, reduction.axes, operands, held
        self.kept = [axis for axis in range(len(operands.chunks)) if axis not in self.axes]
        self.edges = boxes.grid_of(operands.chunks)
        self.shifts = isinstance(rooted, Unsized) and rooted.shifts
        self.rereads = reduction.rereads
        self.alongs = _wanted([operands.chunks[axis] for axis in self.axes], reduction.reach)
        self.number, self.own_axes = operands.spanning(self.axes)
        x = operands.values[self.number]
        size = math.prod(x.chunksize if is_dask(x) else x.shape) * x.dtype.itemsize
        length = math.prod(max(operands.chunks[axis]) for axis in self.axes)
        self.sizes = [0 if math.isnan(amount) else amount for amount in (size, length)]
        # Tasks that measure a chunk need it as Dask computes it.
        self.can_inline = self.shifts or not isinstance(rooted, Unsized)
        # Every lazy operand has a chunk of its own for each chunk of the input.
        self.is_blockwise = (
            self.can_inline
            and 0 < len(operands.unshared) == len(operands.lazy)
            and all(
                None not in operands.axes[n] for n, x in enumerate(operands.values) if is_dask(x)
            )
            and bool(self.edges)
            and not self.rereads
        )

    def layer(self, reduction: Reduction, name: str) -> Layer:
        """The state of every chunk, as a layer that Dask fuses with those that compute the chunks.

        No operand may be shared by chunks, as Dask would then compute it for each of them.
        """
        operands, labels = self.operands, [f"axis {axis}" for axis in range(len(self.edges))]
        pairs: list[Any] = [_Regions(self.edges, self.axes, self.shifts), labels]
        for number, x in enumerate(operands.values):
            if is_dask(x):
                pairs += [x.name, [f"axis {axis}" for axis in operands.axes[number]]]
        numblocks = {x.name: x.numblocks for x in operands.lazy}
        constants = {n: x for n, x in enumerate(operands.values) if not is_dask(x)}
        function = partial(_select, reduction, constants)
        layer: Layer = blockwise(function, name, labels, *pairs, numblocks=numblocks)
        return layer

    def nodes(self, row_block: Block, name: str) -> list[Node]:
        """Those of the layer `name`."""
        axes, length = (*self.kept, *self.axes), self.sizes[1]
        key_of = itemgetter(0, *(1 + axes.index(axis) for axis in range(len(axes))))
        front = name, *row_block
        return [Node(TaskRef(key_of(front + along)), length) for along in self.alongs]

    def sources(self, row_block: Block) -> Iterator[ChunkRef]:
        block = [0] * len(self.edges)
        for axis, number in zip(self.kept, row_block, strict=True):
            block[axis] = number
        rows: Box = tuple(slice(*self.edges[a][block[a] : block[a] + 2]) for a in self.kept)
        edges = [self._edges_along(block, axis) for axis in self.axes]
        shape = [along[-1] for along in edges]
        if shape and isinstance(shape[0], TaskRef):
            shape[0] = -1  # to wait for it would keep every chunk in memory
        is_lazy = any(isinstance(along[-1], TaskRef) for along in edges)
        for along in self.alongs:
            origin = []
            for axis, starts, number in zip(self.axes, edges, along, strict=True):
                block[axis] = number
                origin.append(starts[number])
            at: Any = Region(rows, origin, shape)
            if is_lazy:
                at = Task(None, Region, rows, List(*origin), List(*shape))
            arguments = self.operands.at(block)
            holder = self.held.get(getattr(arguments[self.number], "key", None))
            yield ChunkRef(at, arguments, self.sizes[0], self.sizes[1], None, holder)

    def _edges_along(self, block: Sequence[int], axis: int) -> list[Any]:
        """Where the chunks in line with `block` begin along `axis`, and where the last ends.

        Unknown ones are tasks. Each waits only for the chunks before it, so none is kept for long.
        """
        count = len(self.operands.chunks[axis])
        if not math.isnan(self.edges[axis][-1]):
            return self.edges[axis]
        if self.shifts:
            return [0] * count + [-1]
        if self.rereads:
            gap = _gap_for([self.operands.chunks[a] for a in self.axes])
            return list(range(0, gap * count + 1, gap))
        edges: list[Any] = [0]
        for number in range(count):
            chunk = self.operands.at((*block[:axis], number, *block[axis + 1 :]))[self.number]
            edges.append(
                self.graph.add(measure, edges[-1], chunk, self.own_axes[self.axes.index(axis)])
            )
        return edges


def _gap_for(row_chunks: Sequence[Sequence[float]]) -> int:
    """A length for the chunks along unknown axes, with which the row's is within its bound."""
    unknown = [math.isnan(sum(sizes)) for sizes in row_chunks]
    lengths = (len(s) if u else max(sum(s), 1) for s, u in zip(row_chunks, unknown, strict=True))
    return int((UNKNOWN_LENGTH / 2 / math.prod(lengths)) ** (1 / sum(unknown)))


class _Regions(BlockwiseDep):
    """The place of each chunk, made only when Dask makes its task."""

    produces_tasks = False

    def __init__(self, edges: Grid, axes: tuple[int, ...], shifts: bool) -> None:
        self.edges, self.axes, self.shifts = edges, axes, shifts
        self.numblocks = tuple(len(along) - 1 for along in edges)

    def __getitem__(self, block: Block) -> DataNode:
        sides = [slice(*along[i : i + 2]) for along, i in zip(self.edges, block, strict=True)]
        rows = tuple(side for axis, side in enumerate(sides) if axis not in self.axes)
        if self.shifts:
            return DataNode(None, Region(rows, [0], [-1]))
        origin = [sides[axis].start for axis in self.axes]
        return DataNode(None, Region(rows, origin, [self.edges[axis][-1] for axis in self.axes]))


def _select(reduction: Reduction, constants: Mapping[int, Any], at: Region, *chunks: Any) -> State:
    lazy, count = iter(chunks), len(constants) + len(chunks)
    return select(
        reduction, at, *(constants[n] if n in constants else next(lazy) for n in range(count))
    )


def _wanted(row_chunks: Sequence[Sequence[int]], reach: range | None) -> list[Block]:
    """The chunks along a row that can matter. One always stays, to give the shape of the batch."""
    occupied = [[i for i, size in enumerate(sizes) if size] or [0] for sizes in row_chunks]
    alongs = list(product(*occupied))
    if reach is None:
        return alongs
    edges, shape = boxes.grid_of(row_chunks), list(map(sum, row_chunks))

    def is_reached(along: Block) -> bool:
        first = ravel([e[i] for e, i in zip(edges, along, strict=True)], shape)
        last = ravel([e[i + 1] - 1 for e, i in zip(edges, along, strict=True)], shape)
        return bool(first < reach.stop and last >= reach.start)

    return list(filter(is_reached, alongs)) or alongs[-1:]


def measure(edge: int, chunk: Array, axis: int) -> int:
    return edge + int(chunk.shape[axis])
