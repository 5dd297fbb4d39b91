"""Runs a reduction on Dask arrays: the tree's leaves take their chunks, and its roots make more."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dtopk.arrays import Array, is_dask, is_on_gpu, is_sparse
from dtopk.core import boxes, config
from dtopk.core.boxes import Block, Box
from dtopk.graph import placement
from dtopk.graph.alignment import Operands
from dtopk.graph.tasks import Graph
from dtopk.graph.tree import Source, Tree
from dtopk.local.positions import ravel
from dtopk.local.rows import with_answer_at
from dtopk.reductions.base import Output, Reduction, Region
from dtopk.reductions.ranking import Ranking
from dtopk.reductions.stacked import Stacked
from dtopk.reductions.unsized import Unsized

# Persisted blocks of rows share one chunk of the result while that has at most this many entries.
STACKED_ENTRIES = 1 << 20


def reduce(
    reduction: Reduction, parts: Sequence[Sequence[Any]], axis: int, split_every: int | None
) -> list[Array]:
    """The lazy outputs of `reduction`, with each row's answer at `axis`.

    `parts` has the operands of each part of the rows. Only `merge` has more than one.
    """
    inputs = _aligned(reduction, parts)
    batch = [sizes for a, sizes in enumerate(inputs[0].chunks) if a not in reduction.axes]
    lazy, held = [x for part in inputs for x in part.lazy], [_holders(reduction, p) for p in inputs]
    model = inputs[0].values[0]
    # The same keys must not name other tasks once chunks have moved, or the config has changed.
    layout = [str(sorted(workers.items())) for workers in held], config.get("split-every")
    token = tokenize(reduction, [p.values for p in inputs], is_on_gpu(model), split_every, layout)
    graph = Graph(token)

    rooted, runs = reduction, [[range(i, i + 1) for i in range(len(sizes))] for sizes in batch]
    if any(math.isnan(sum(part.chunks[a])) for part in inputs for a in reduction.axes):
        shifts = reduction.is_shiftable and len(reduction.axes) == 1
        rooted = Unsized(reduction, shifts, *inputs[0].spanning(reduction.axes))
    elif any(held) and isinstance(reduction, Ranking) and len(reduction.answer) == 1:
        runs = _stacked_runs(batch, reduction.answer[0])
        if any(len(run) > 1 for along in runs for run in along):
            rooted = Stacked(reduction)
    device = "gpu" if is_on_gpu(model) else "cpu"
    tree = Tree(graph, rooted, device, device == "cpu", split_every)
    leaves = [_Leaves(graph, reduction, rooted, *pair) for pair in zip(inputs, held, strict=True)]
    is_contiguous = boxes.are_contiguous([inputs[0].chunks[a] for a in reduction.axes])

    edges, roots = boxes.grid_of(batch), {}
    for block in product(*(range(len(along)) for along in runs)):
        band = [along[i] for along, i in zip(runs, block, strict=True)]
        sources = [s for part in leaves for rows in product(*band) for s in part.sources(rows)]
        rows = tuple(slice(e[run.start], e[run.stop]) for e, run in zip(edges, band, strict=True))
        roots[*block, *[0] * len(reduction.answer)] = tree.root(sources, rows, is_contiguous)
    chunks = [
        tuple(sum(sizes[run.start : run.stop]) for run in along)
        for sizes, along in zip(batch, runs, strict=True)
    ]
    chunks += [(size,) for size in reduction.answer]
    return _outputs(reduction, graph, lazy, roots, chunks, axis, model)


def _aligned(reduction: Reduction, parts: Sequence[Sequence[Any]]) -> list[Operands]:
    """The batch of all parts is chunked as that of the first lazy one."""
    first = next(part for part in parts if any(map(is_dask, part)))
    model = Operands(reduction, first, {})
    batch = {axis: sizes for axis, sizes in enumerate(model.chunks) if axis not in reduction.axes}
    return [model if part is first else Operands(reduction, part, batch) for part in parts]


def _holders(reduction: Reduction, operands: Operands) -> dict[Block, str]:
    """The worker that holds each chunk of the input, as far as one does."""
    number, _ = operands.spanning(reduction.axes)
    x, axes = operands.values[number], operands.axes[number]
    if reduction.needs_order or not is_dask(x) or math.isnan(sum(map(sum, operands.chunks))):
        return {}
    held = placement.holders(x)
    keys = (
        (block, tuple(0 if a is None else block[a] for a in axes))
        for block in boxes.blocks_of(operands.chunks if held else [()])
    )
    return {block: held[key] for block, key in keys if key in held}


def _stacked_runs(batch: Sequence[Sequence[int]], length: int) -> list[list[range]]:
    """For each axis of the batch, the runs of its chunks that become one chunk of the result."""
    entries, found = length * math.prod(map(max, batch)), []
    for sizes in reversed(batch):
        # Empty blocks would share their corner with a neighbour.
        run = min(len(sizes), max(1, STACKED_ENTRIES // max(1, entries))) if all(sizes) else 1
        entries *= run
        found.append([range(at, min(at + run, len(sizes))) for at in range(0, len(sizes), run)])
    return found[::-1]


class _Leaves:
    """Lists the chunks of each block of rows."""

    def __init__(
        self,
        graph: Graph,
        reduction: Reduction,
        rooted: Reduction,
        operands: Operands,
        held: dict[Block, str],
    ) -> None:
        self.graph, self.axes, self.operands, self.held = graph, reduction.axes, operands, held
        self.kept = [axis for axis in range(len(operands.chunks)) if axis not in self.axes]
        self.edges = boxes.grid_of(operands.chunks)
        self.shifts = isinstance(rooted, Unsized) and rooted.shifts
        self.alongs = _wanted([operands.chunks[axis] for axis in self.axes], reduction.reach)
        self.number, self.own_axes = operands.spanning(self.axes)
        x = operands.values[self.number]
        size = math.prod(x.chunksize if is_dask(x) else x.shape) * x.dtype.itemsize
        self.nbytes = 0 if math.isnan(size) else size

    def sources(self, row_block: Block) -> Iterator[Source]:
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
            key = tuple(block)
            yield Source(at, self.operands.at(key), self.nbytes, None, self.held.get(key))

    def _edges_along(self, block: Sequence[int], axis: int) -> list[Any]:
        """Where the chunks in line with `block` begin along `axis`, and where the last ends.

        Unknown ones are tasks. Each waits only for the chunks before it, so none is kept for long.
        """
        count = len(self.operands.chunks[axis])
        if not math.isnan(self.edges[axis][-1]):
            return self.edges[axis]
        if self.shifts:
            return [0] * count + [-1]
        edges: list[Any] = [0]
        for number in range(count):
            chunk = self.operands.at((*block[:axis], number, *block[axis + 1 :]))[self.number]
            edges.append(
                self.graph.add(measure, edges[-1], chunk, self.own_axes[self.axes.index(axis)])
            )
        return edges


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


def _outputs(
    reduction: Reduction,
    graph: Graph,
    inputs: Sequence[Array],
    roots: dict[Block, TaskRef],
    chunks: Sequence[tuple[int, ...]],
    axis: int,
    model: Array,
) -> list[Array]:
    """An array for each output. `roots` and `chunks` have the answer's axes last."""
    count, layer, arrays = len(reduction.answer), f"topk-{graph.token}", []
    tree = HighLevelGraph.from_collections(layer, graph.tasks, inputs)
    batch = len(chunks) - count
    order = boxes.spliced(range(batch), axis, range(batch, len(chunks)))
    for number, output in enumerate(reduction.outputs):
        name = f"topk-{output.name}-{axis}-{graph.token}"
        keys = {(name, *(block[a] for a in order)): root for block, root in roots.items()}
        last: Any = {
            key: Task(key, unpack, root, number, count, axis) for key, root in keys.items()
        }
        whole = HighLevelGraph({**tree.layers, name: last}, {**tree.dependencies, name: {layer}})
        meta = _meta_for(output, model, len(chunks))
        arrays.append(da.Array(whole, name, tuple(chunks[a] for a in order), meta=meta))
    return arrays


def _meta_for(output: Output, model: Array, ndim: int) -> Array:
    meta = model._meta if is_dask(model) else model
    if is_on_gpu(meta):
        return np.empty_like(
            meta.data if is_sparse(meta) else meta, output.dtype, shape=(0,) * ndim
        )
    return (np.ma if output.is_masked else np).empty((0,) * ndim, output.dtype)


def measure(edge: int, chunk: Array, axis: int) -> int:
    return edge + int(chunk.shape[axis])


def unpack(outputs: Sequence[Array], number: int, count: int, axis: int) -> Array:
    return with_answer_at(outputs[number], count, axis)
