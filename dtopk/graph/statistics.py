"""`kth`, `topk_mask` and `quantile` of Dask arrays. The tree runs their passes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, islice, product
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task

from dtopk.arrays import Array, is_on_gpu, namespace
from dtopk.core.boxes import blocks_of
from dtopk.core.query import Query
from dtopk.graph import arrays, inlining, placement
from dtopk.graph.alignment import Operands
from dtopk.graph.capacity import LARGE_BYTES, Capacity
from dtopk.graph.leaves import ChunkList
from dtopk.graph.tasks import Graph
from dtopk.graph.tree import Tree
from dtopk.reductions.base import Region
from dtopk.reductions.statistics import Cut, Kth, Operand, Quantile, Statistic
from dtopk.reductions.tails import is_worth_keeping
from dtopk.reductions.topk import RowRanking


def kth(reduction: Kth, operands: Sequence[Operand]) -> list[Array]:
    reduction, (x, where) = _joined(reduction, operands)
    batch = [size for axis, size in enumerate(x.shape) if axis not in reduction.axes]
    k, is_split = reduction.k, any(len(_chunks_of(x)[axis]) > 1 for axis in reduction.axes)
    if not (is_split and is_worth_keeping(k, math.prod(batch))):
        return arrays.reduce(reduction, [(x, where)], len(batch), None)
    query = Query(reduction.order, k, padded=reduction.padded)
    ranking = RowRanking(reduction.axes, query, fill_value=reduction.fill_value)
    limits = () if where is None else (None, None, where)
    lasts = (best[..., -1:] for best in arrays.reduce(ranking, [(x, *limits)], len(batch), None))
    # An index of -1 would turn a single masked entry into NumPy's constant, which is a float.
    return [a.map_blocks(_squeezed, drop_axis=len(batch), meta=a._meta) for a in lasts]


def quantile(reduction: Quantile, operands: Sequence[Operand], shape: tuple[int, ...]) -> Array:
    """`shape` is that of `q`."""
    reduction, operand = _joined(reduction, operands)
    (values,) = arrays.reduce(reduction, [operand], 0, None)
    if len(shape) == 1:
        return values
    # Dask's own `reshape` refuses unknown chunks.
    index, values = range(len(shape) + values.ndim), values.rechunk({0: -1})
    new, rest = index[: len(shape)], index[len(shape) + 1 :]
    axes = (*new, *rest), values, (len(shape), *rest), shape, None
    sizes, meta = dict(zip(new, shape, strict=True)), values._meta
    return da.blockwise(_unflattened, *axes, new_axes=sizes, concatenate=True, meta=meta)


def masks(reduction: Cut, operands: Sequence[Operand]) -> list[Array]:
    reduction, operand = _joined(reduction, operands)
    mask = _mask(reduction, operand)
    if len(operands) == 1:
        return [_chunked_like(mask, operand.x)]
    ends = list(accumulate((x.size for x, _ in operands), initial=0))
    return [
        _chunked_like(mask[start:stop].reshape(x.shape) if x.size else _none(x), x)
        for (x, _), start, stop in zip(operands, ends, ends[1:], strict=False)
    ]


def _mask(reduction: Cut, operand: Operand) -> Array:
    """A task for each chunk compares it with its rows' cuts, and computes it again to do so."""
    if not reduction.k or 0 in operand.x.shape:
        return _none(operand.x)
    inputs = Operands(reduction, operand, {})
    device = "gpu" if is_on_gpu(operand.x) else "cpu"
    capacity, held = Capacity.current(device, LARGE_BYTES), placement.holders(*inputs.lazy)
    graph = Graph(tokenize(reduction, inputs.values, str(sorted(held.items(), key=str))))
    leaves = ChunkList(graph, reduction, reduction, inputs, held)
    bands = blocks_of(list(inputs.batch.values()))
    sources = [source for band in bands for source in leaves.sources(band)]
    if len(leaves.alongs) > 1:
        sources = list(inlining.inlined(sources, inputs.unshared, held, capacity.threads))
        graph.depends_on(inlining.layout_of(sources))

    tree, pending = Tree(graph, reduction, capacity, 0, len(bands), False), iter(sources)
    name, meta = f"topk-mask-{graph.token}", _none(inputs.values[0])._meta
    tasks, places = {}, np.argsort([*inputs.batch, *reduction.axes])
    for band in bands:
        own = list(islice(pending, len(leaves.alongs)))
        cut = tree.concluded(own, own[0].at.rows)
        for along, source in zip(leaves.alongs, own, strict=True):
            key = (name, *((*band, *along)[place] for place in places))
            tasks[key] = Task(key, mark, cut, source.at, source.load, *source.arguments)
    for block in product(*(range(len(sizes)) for sizes in inputs.chunks)):
        if (key := (name, *block)) not in tasks:  # the tree leaves out chunks without entries
            shape = [inputs.chunks[axis][number] for axis, number in enumerate(block)]
            tasks[key] = Task(key, _empty, meta, [0 if math.isnan(n) else n for n in shape])
    layers = HighLevelGraph.from_collections(name, graph.tasks | tasks, inputs.lazy)
    return da.Array(layers, name, tuple(inputs.chunks), meta=meta)


def mark(cut: Any, at: Region, load: Callable[..., Any] | None, *arguments: Any) -> Array:
    return cut.marks(load(*arguments) if load else arguments, at)


def _joined(reduction: Statistic, operands: Sequence[Operand]) -> tuple[Any, Operand]:
    """The arrays of a mapping as one lazy row, which has their own chunks where those allow it."""
    if len(operands) == 1:
        return reduction, operands[0]
    if math.isnan(reduction.n):
        raise ValueError("an array of the mapping has unknown chunks; call compute_chunk_sizes()")
    kept = [operand for operand in operands if operand.x.size] or operands[:1]
    x, where = da.concatenate([_flat(own, own.shape) for own, _ in kept]), None
    if any(operand.where is not None for operand in kept):
        where = da.concatenate(
            [_flat(~_none(o.x) if o.where is None else o.where, o.x.shape) for o in kept]
        )
    return replace(reduction, axes=(0,)), Operand(x, where)


def _flat(x: Array, shape: tuple[int, ...]) -> Array:
    x = x if isinstance(x, da.Array) else da.from_array(x, asarray=False)
    if 0 in shape:
        return da.from_array(x._meta.reshape(-1)[:0], asarray=False)
    return da.broadcast_to(_without_empty_chunks(x), shape).ravel()


def _without_empty_chunks(x: Array) -> Array:
    """Dask's `broadcast_to` and `ravel` trip over them."""
    for axis, sizes in enumerate(x.chunks):
        if 0 in sizes:
            x = x.blocks[*[slice(None)] * axis, [i for i, size in enumerate(sizes) if size]]
    return x


def _chunks_of(x: Array) -> Sequence[tuple[int, ...]]:
    return x.chunks if isinstance(x, da.Array) else [(size,) for size in x.shape]


def _chunked_like(mask: Array, x: Array) -> Array:
    is_same = not isinstance(x, da.Array) or str(mask.chunks) == str(x.chunks)  # sizes may be NaN
    return mask if is_same else mask.rechunk(x.chunks)


def _none(x: Array) -> Array:
    """A lazy mask for `x` in which nothing is true."""
    x = x if isinstance(x, da.Array) else da.from_array(x, asarray=False)
    meta = namespace(x._meta).empty((0,) * x.ndim, bool)
    if math.isnan(x.size):
        return x.map_blocks(_all_false, meta=meta)
    return da.zeros_like(da.Array(x.dask, x.name, x.chunks, meta=meta))


def _all_false(chunk: Array) -> Array:
    return namespace(chunk).zeros(chunk.shape, bool)


def _empty(like: Array, shape: Sequence[int]) -> Array:
    return namespace(like).empty(shape, bool)


def _squeezed(chunk: Array) -> Array:
    return chunk.reshape(chunk.shape[:-1])


def _unflattened(values: Array, shape: tuple[int, ...]) -> Array:
    return values.reshape((*shape, *values.shape[1:]))
