"""Runs a reduction on Dask arrays: the tree's leaves take their chunks, and its roots make more."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, chain, islice, pairwise, product
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from dtopk.arrays import Array, chunk_of, is_dask, is_on_gpu, is_sparse
from dtopk.core import boxes
from dtopk.core.boxes import Block
from dtopk.graph import capacity as limits
from dtopk.graph import inlining, placement
from dtopk.graph.alignment import Operands
from dtopk.graph.capacity import Capacity
from dtopk.graph.leaves import ChunkList
from dtopk.graph.tasks import Graph
from dtopk.graph.tree import Leaves, Tree
from dtopk.local.rows import with_answer_at
from dtopk.reductions.base import Output, Reduction
from dtopk.reductions.ranking import Ranking
from dtopk.reductions.stacked import Stacked
from dtopk.reductions.unsized import Unsized

Band: TypeAlias = Sequence[range]  # along each axis of the batch, the numbers of its chunks

# Persisted blocks of rows share one chunk of the result while that has at most this many entries.
STACKED_ENTRIES = 1 << 20
# A chunk of more than this many times its state is left to Dask, which can share it with others.
INLINED_BELOW = 16


def reduce(
    reduction: Reduction,
    parts: Sequence[Sequence[Any]],
    axis: int,
    split_every: int | None,
) -> list[Array]:
    """The lazy outputs of `reduction`, with each row's answer at `axis`.

    `parts` has the operands of each part of the rows. Only `merge` has more than one.
    """
    plan = _Plan(reduction, parts, split_every)
    return [plan.output(number, axis) for number in range(len(reduction.outputs))]


class _Plan:
    """The graph of a reduction up to its `roots`, and the `chunks` of its outputs.

    Both have the answer's axes last. A *band* is the blocks of rows that share one tree.
    """

    def __init__(
        self,
        reduction: Reduction,
        parts: Sequence[Sequence[Any]],
        split_every: int | None,
    ) -> None:
        first = Operands(reduction, next(part for part in parts if any(map(is_dask, part))), {})
        self.reduction, self.model, batch = reduction, first.values[0], first.batch
        device = "gpu" if is_on_gpu(self.model) else "cpu"
        rows = math.prod(1 if math.isnan(sum(sizes)) else sum(sizes) for sizes in batch.values())
        # Later passes compute lazy chunks again, rather than have them kept from the first.
        recompute = reduction.rereads and any(len(first.chunks[a]) > 1 for a in reduction.axes)
        size = reduction.state_bytes(rows)
        self.capacity = capacity = Capacity.current(
            device, max(size, recompute * limits.LARGE_BYTES)
        )
        narrower = _refined(batch.values(), partial(capacity.band_shape, reduction))
        batch = dict(zip(batch, narrower, strict=True))
        reused = len(parts) == 1 and batch == first.batch
        self.inputs = inputs = [first] if reused else [Operands(reduction, p, batch) for p in parts]

        is_large = size >= limits.LARGE_BYTES
        self.inlines = recompute or (is_large and _is_short(reduction, inputs[0]))
        self.lazy, self.held = [x for part in inputs for x in part.lazy], {}
        if not (reduction.needs_order or any(math.isnan(x.size) for x in self.lazy)):
            asked = [x for x in self.lazy if self.inlines or len(x.dask.layers) == 1]
            self.held = placement.holders(*asked)

        operands = [part.values for part in inputs]
        self.graph = Graph(tokenize(reduction, operands, str(sorted(self.held.items(), key=str))))
        self.rooted, self.runs = _rooted(
            reduction, inputs, bool(self.held) and not self.inlines, is_large
        )
        bands = list(product(*self.runs))
        self.tree = Tree(
            self.graph, self.rooted, capacity, rows, len(bands), device == "cpu", split_every
        )
        self.chunks, self.roots = self._roots(bands, self._leaves(bands))
        self.layer = f"topk-{self.graph.token}"

    def _leaves(self, bands: Sequence[Band]) -> Sequence[Leaves]:
        """Those of each band. It also gathers the layers that they stand on."""
        lists = [
            ChunkList(self.graph, self.reduction, self.rooted, p, self.held) for p in self.inputs
        ]
        if len(lists) == 1 and lists[0].is_blockwise and not (self.held or self.inlines):
            name = f"select-{self.graph.token}"
            layer = lists[0].layer(self.rooted, name)
            self.layers = HighLevelGraph.from_collections(name, layer, self.lazy)
            self.needs = {name}
            return [lists[0].nodes(tuple(run.start for run in band), name) for band in bands]

        self.layers = HighLevelGraph.merge(*(x.dask for x in self.lazy))
        # A task that is inlined may need any layer behind it.
        self.needs = (
            set(self.layers.layers)
            if self.inlines
            else {n for x in self.lazy for n in x.__dask_layers__()}
        )
        sources = [
            [source for own in lists for block in product(*band) for source in own.sources(block)]
            for band in bands
        ]
        if not (self.inlines and all(own.can_inline for own in lists)):
            return sources
        unshared = [x for part in self.inputs for x in part.unshared]
        inlined = inlining.inlined(
            list(chain(*sources)), unshared, self.held, self.capacity.threads
        )
        self.graph.depends_on(inlining.layout_of(inlined))
        pending = iter(inlined)
        return [list(islice(pending, len(own))) for own in sources]

    def _roots(
        self, bands: Sequence[Band], leaves: Sequence[Leaves]
    ) -> tuple[list[tuple[int, ...]], dict[Block, TaskRef]]:
        reduction, batch = self.reduction, list(self.inputs[0].batch.values())
        coarse = [
            tuple(sum(sizes[run.start : run.stop]) for run in along)
            for sizes, along in zip(batch, self.runs, strict=True)
        ] + [(length,) for length in reduction.answer]
        chunks = _refined(
            coarse, lambda widest: self.capacity.result_shape(reduction, widest[: len(batch)])
        )
        edges, grid = boxes.grid_of(batch), boxes.grid_of(chunks)
        is_contiguous = boxes.are_contiguous([self.inputs[0].chunks[a] for a in reduction.axes])
        roots: dict[Block, TaskRef] = {}
        for band, own, numbers in zip(
            bands, leaves, product(*_numbers(coarse, chunks)), strict=True
        ):
            rows = tuple(
                slice(e[run.start], e[run.stop]) for e, run in zip(edges, band, strict=True)
            )
            blocks = list(product(*numbers))
            wanted = [
                tuple(slice(*e[i : i + 2]) for e, i in zip(grid, b, strict=True)) for b in blocks
            ]
            roots |= zip(blocks, self.tree.roots(own, rows, is_contiguous, wanted), strict=True)
        return chunks, roots

    def output(self, number: int, axis: int) -> Array:
        output, count = self.reduction.outputs[number], len(self.reduction.answer)
        name, ndim = f"topk-{output.name}-{axis}-{self.graph.token}", len(self.chunks)
        order = boxes.spliced(range(ndim - count), axis, range(ndim - count, ndim))
        last = {}
        for block, root in self.roots.items():
            key = name, *(block[a] for a in order)
            # To finish a small result once for each output is quicker than another round of tasks.
            is_repeated = self.held and len(self.roots) == 1 and not self.tree.is_large
            last[key] = Task(
                key,
                unpack,
                self.graph.tasks[root.key] if is_repeated else root,
                number,
                count,
                axis,
            )
        layers = {**self.layers.layers, self.layer: self.graph.tasks, name: last}
        needs = {**self.layers.dependencies, self.layer: self.needs, name: {self.layer}}
        chunks, meta = tuple(self.chunks[a] for a in order), _meta_for(output, self.model, ndim)
        return da.Array(HighLevelGraph(layers, needs), name, chunks, meta=meta)


def _refined(
    chunks: Iterable[tuple[int, ...]], shape_for: Callable[[list[int]], list[int]]
) -> list[tuple[int, ...]]:
    """`chunks`, each cut to the shape that `shape_for` gives for the widest. Unknown ones stay."""
    widest = list(map(max, chunks := list(chunks)))
    if math.isnan(sum(map(sum, chunks))) or (shape := shape_for(widest)) == widest:
        return chunks
    return [
        tuple(min(step, size - at) for size in sizes for at in range(0, size or 1, step))
        for sizes, step in zip(chunks, shape, strict=True)
    ]


def _numbers(
    coarse: Sequence[tuple[int, ...]], fine: Sequence[tuple[int, ...]]
) -> list[list[range]]:
    """Along each axis, the numbers of the `fine` chunks that make up each `coarse` one."""
    found = []
    for sizes, parts in zip(coarse, fine, strict=True):
        step = max(parts)
        counts = [1 if len(parts) == len(sizes) else -(-size // step) or 1 for size in sizes]
        found.append([range(*ends) for ends in pairwise(accumulate(counts, initial=0))])
    return found


def _is_short(reduction: Reduction, operands: Operands) -> bool:
    """Whether a chunk's state is no sliver of it, or may not be."""
    length = math.prod(max(operands.chunks[axis]) for axis in reduction.axes)
    return not length * operands.values[0].dtype.itemsize > INLINED_BELOW * reduction.state_bytes(1)


def _rooted(
    reduction: Reduction, inputs: Sequence[Operands], is_persisted: bool, is_large: bool
) -> tuple[Reduction, list[list[range]]]:
    """What the tree runs, and along each axis of the batch the chunks that share a root."""
    batch = list(inputs[0].batch.values())
    runs = [[range(i, i + 1) for i in range(len(sizes))] for sizes in batch]
    if reduction.rereads:
        return reduction, runs
    if any(math.isnan(sum(part.chunks[a])) for part in inputs for a in reduction.axes):
        shifts = reduction.is_shiftable and len(reduction.axes) == 1
        return Unsized(reduction, shifts, *inputs[0].spanning(reduction.axes)), runs
    is_split = len(inputs) > 1 or any(len(inputs[0].chunks[a]) > 1 for a in reduction.axes)
    if is_persisted and isinstance(reduction, Ranking) and len(reduction.answer) == 1:
        stacked = _stacked_runs(batch, reduction.answer[0])
        if stacked != runs and not (is_large and is_split):  # which an exchange serves better
            return Stacked(reduction), stacked
    return reduction, runs


def _stacked_runs(batch: Sequence[Sequence[int]], length: int) -> list[list[range]]:
    """For each axis of the batch, the runs of its chunks that become one chunk of the result."""
    entries, found = length * math.prod(map(max, batch)), []
    for sizes in reversed(batch):
        # Empty blocks would share their corner with a neighbour.
        run = min(len(sizes), max(1, STACKED_ENTRIES // max(1, entries))) if all(sizes) else 1
        entries *= run
        found.append([range(at, min(at + run, len(sizes))) for at in range(0, len(sizes), run)])
    return found[::-1]


def _meta_for(output: Output, model: Array, ndim: int) -> Array:
    meta = chunk_of(model)
    if is_on_gpu(meta):
        return np.empty_like(
            meta.data if is_sparse(meta) else meta, output.dtype, shape=(0,) * ndim
        )
    return (np.ma if output.is_masked else np).empty((0,) * ndim, output.dtype)


def unpack(outputs: Sequence[Array], number: int, count: int, axis: int) -> Array:
    return with_answer_at(outputs[number], count, axis)
