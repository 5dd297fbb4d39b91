"""Runs a reduction on Dask arrays: the tree's leaves take their chunks, and its roots make more."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise, product
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from dtopk.arrays import Array, is_dask, is_on_gpu, is_sparse
from dtopk.core import boxes, config
from dtopk.core.boxes import Block
from dtopk.graph import capacity as limits
from dtopk.graph import inlining, placement
from dtopk.graph.alignment import Operands
from dtopk.graph.capacity import Capacity
from dtopk.graph.leaves import Leaves
from dtopk.graph.tasks import Graph
from dtopk.graph.tree import Tree
from dtopk.local.rows import with_answer_at
from dtopk.reductions.base import Output, Reduction
from dtopk.reductions.ranking import Ranking
from dtopk.reductions.stacked import Stacked
from dtopk.reductions.unsized import Unsized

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
    first = Operands(reduction, next(part for part in parts if any(map(is_dask, part))), {})
    device, batch = "gpu" if is_on_gpu(first.values[0]) else "cpu", first.batch
    rows = math.prod(1 if math.isnan(sum(sizes)) else sum(sizes) for sizes in batch.values())
    # Later passes compute lazy chunks again, rather than have them kept from the first.
    recompute = reduction.rereads and any(len(first.chunks[a]) > 1 for a in reduction.axes)
    size = reduction.state_bytes(rows)
    capacity = Capacity.current(device, max(size, recompute * limits.LARGE_BYTES))
    batch = dict(
        zip(batch, _refined(batch.values(), partial(capacity.band_shape, reduction)), strict=True)
    )
    reused = len(parts) == 1 and batch == first.batch
    inputs = [first] if reused else [Operands(reduction, part, batch) for part in parts]
    lazy, is_large = [x for part in inputs for x in part.lazy], size >= limits.LARGE_BYTES
    is_sized = not any(math.isnan(sum(sizes)) for part in inputs for sizes in part.chunks)
    wants_inlining = recompute or (is_large and _is_short(reduction, inputs[0]))
    persisted = [x for x in lazy if wants_inlining or len(x.dask.layers) == 1]
    held = placement.holders(*persisted) if is_sized and not reduction.needs_order else {}

    # The same keys must not name other tasks once chunks have moved, or the config has changed.
    layout = str(sorted(held.items(), key=str)), capacity, config.get("split-every"), recompute
    graph = Graph(tokenize(reduction, [part.values for part in inputs], split_every, layout))
    rooted, runs = _rooted(reduction, inputs, bool(held) and not wants_inlining, is_large)
    leaves = [Leaves(graph, reduction, rooted, part, held) for part in inputs]
    bands = list(product(*runs))
    sources = [
        [source for part in leaves for block in product(*band) for source in part.sources(block)]
        for band in bands
    ]
    if wants_inlining and all(part.can_inline for part in leaves):
        own = [x for part in inputs for x in part.unshared]
        flat = iter(inlining.inlined([s for band in sources for s in band], own, held))
        sources = [list(islice(flat, len(band))) for band in sources]

    tree = Tree(graph, rooted, capacity, rows, len(bands), device == "cpu", split_every)
    edges = boxes.grid_of(batch.values())
    joined = [
        tuple(sum(sizes[run.start : run.stop]) for run in along)
        for sizes, along in zip(batch.values(), runs, strict=True)
    ]
    answer = [(length,) for length in reduction.answer]
    chunks = _refined(
        [*joined, *answer], lambda widest: capacity.result_shape(reduction, widest[: len(joined)])
    )
    numbers = _numbers([*joined, *answer], chunks)
    roots: dict[Block, TaskRef] = {}
    grid = boxes.grid_of(chunks)
    is_contiguous = boxes.are_contiguous([inputs[0].chunks[a] for a in reduction.axes])
    for band, own_sources, along in zip(bands, sources, product(*numbers), strict=True):
        box = tuple(slice(e[run.start], e[run.stop]) for e, run in zip(edges, band, strict=True))
        blocks = list(product(*along))
        wanted = [tuple(slice(*e[i : i + 2]) for e, i in zip(grid, b, strict=True)) for b in blocks]
        roots |= zip(blocks, tree.roots(own_sources, box, is_contiguous, wanted), strict=True)
    return _outputs(reduction, graph, lazy, roots, chunks, axis, first.values[0])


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


def unpack(outputs: Sequence[Array], number: int, count: int, axis: int) -> Array:
    return with_answer_at(outputs[number], count, axis)
