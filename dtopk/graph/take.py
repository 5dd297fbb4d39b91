"""Lazy `take_along_axis`: each chunk gives up the entries that lie in it, and one task joins them.

The pieces of a result are together no larger than it is, so they need no tree.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, product
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dtopk.arrays import Array, Pair, is_cupy, is_dask
from dtopk.eager.take import assemble, take, take_piece
from dtopk.gpu.transfer import keep_bfloat16_between_processes
from dtopk.graph.blocks import without_spare_chunks


def lazy_take(x: Array, indices: Array, axes: tuple[int, ...], result_axis: int) -> Array:
    """The entries of `x` at `indices`, whose axis `result_axis` holds positions along `axes`."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    index_kept = [axis for axis in range(indices.ndim) if axis != result_axis]
    x, indices = _align(x, indices, dict(zip(kept, index_kept, strict=True)))
    indices = _coarsen(indices, result_axis, math.prod(x.chunksize[axis] for axis in axes))
    chunks = list(indices.chunks)
    for axis, index_axis in zip(kept, index_kept, strict=True):
        if indices.shape[index_axis] == 1:
            chunks[index_axis] = x.chunks[axis]

    name = f"take-along-axis-{tokenize(x.name, is_cupy(x._meta), indices.name, axes, result_axis)}"
    tasks: dict[Any, Task] = {}

    def add(function: Callable[..., Any], *arguments: Any) -> TaskRef:
        key = (f"{function.__name__.strip('_')}-{name}", len(tasks))
        tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    row_chunks = [x.chunks[axis] for axis in axes]
    alongs = list(product(*(range(len(sizes)) for sizes in row_chunks)))
    edges = _edges(row_chunks)
    layout, declared = ((*kept, *axes), result_axis), (x.dtype, is_cupy(x._meta))
    for block in product(*(range(len(sizes)) for sizes in chunks)):
        index_chunk = _chunk(indices, dict(enumerate(block)))
        batch = {axis: block[index_axis] for axis, index_axis in zip(kept, index_kept, strict=True)}
        row = [_chunk(x, batch | dict(zip(axes, along, strict=True))) for along in alongs]
        key = (name, *block)
        if len(row) == 1:
            tasks[key] = Task(key, _take_whole, row[0], index_chunk, *layout, *declared)
            continue
        if any(math.isnan(x.shape[axis]) for axis in axes):
            shapes = List(*(add(np.shape, chunk) for chunk in row))
            measured = add(_measure_edges, shapes, alongs, axes)
            places: list[Any] = [Task(None, _place, measured, along) for along in alongs]
        else:
            places = [_place(edges, along) for along in alongs]
        pieces = [
            add(_take_piece, chunk, index_chunk, *layout, place)
            for chunk, place in zip(row, places, strict=True)
        ]
        tasks[key] = Task(key, _join, List(*pieces), result_axis, *declared)

    graph = HighLevelGraph.from_collections(name, tasks, [x, indices])
    return da.Array(graph, name, tuple(chunks), meta=meta_from_array(x._meta, len(chunks)))


def _align(x: Array, indices: Array, batch: dict[int, int]) -> Pair:
    """Dask arrays chunked alike along the `batch` axes. A lazy `x`, the larger, stays as it is."""
    x, indices = (without_spare_chunks(a) if is_dask(a) else a for a in (x, indices))
    shared = [(a, b) for a, b in batch.items() if x.shape[a] != 1 and indices.shape[b] != 1]
    if not is_dask(x):
        return _chunk_like(x, indices, dict(shared)), indices
    return x, _chunk_like(indices, x, {b: a for a, b in shared})


def _chunk_like(x: Array, model: Array, axes: dict[int, int]) -> Array:
    if not is_dask(x):
        x = da.from_array(x, chunks=-1, asarray=False)
    chunks = {}
    for axis, model_axis in axes.items():
        sizes, wanted = x.chunks[axis], model.chunks[model_axis]
        if not math.isnan(sum(sizes) + sum(wanted)):
            chunks[axis] = wanted
        elif len(sizes) != len(wanted):
            raise ValueError(
                f"x and indices are chunked differently, as {sizes} and {wanted}, along an axis "
                "of unknown length; call compute_chunk_sizes() on them first"
            )
    return x.rechunk(chunks)


def _coarsen(indices: Array, axis: int, length: float) -> Array:
    """Joins small chunks of `indices`, since each costs a task for every chunk of the row."""
    return indices.rechunk({axis: length}) if indices.chunksize[axis] < length else indices


def _chunk(x: Array, block: dict[int, int]) -> TaskRef:
    """The chunk at `block`, where an axis of one chunk broadcasts."""
    return TaskRef((x.name, *(block[axis] % count for axis, count in enumerate(x.numblocks))))


def _edges(row_chunks: Sequence[Sequence[int]]) -> list[list[int]]:
    return [list(accumulate(sizes, initial=0)) for sizes in row_chunks]


def _measure_edges(
    shapes: Sequence[tuple[int, ...]], alongs: Sequence[tuple[int, ...]], axes: tuple[int, ...]
) -> list[list[int]]:
    sizes = [
        {along[dimension]: shape[axis] for shape, along in zip(shapes, alongs, strict=True)}
        for dimension, axis in enumerate(axes)
    ]
    return _edges([list(by_number.values()) for by_number in sizes])


def _place(edges: Sequence[Sequence[int]], along: tuple[int, ...]) -> Pair:
    """Where chunk number `along` begins, and the shape of the whole row."""
    return tuple(e[i] for e, i in zip(edges, along, strict=True)), tuple(e[-1] for e in edges)


def _take_whole(
    chunk: Array,
    indices: Array,
    order: tuple[int, ...],
    axis: int,
    dtype: np.dtype[Any],
    on_gpu: bool,
) -> Array:
    values = take(chunk.transpose(order), np.moveaxis(indices, axis, -1))
    return _deliver(values, axis, dtype, on_gpu)


def _take_piece(
    chunk: Array, indices: Array, order: tuple[int, ...], axis: int, place: Pair
) -> tuple[Array, Array, tuple[int, ...]]:
    chunk, indices = chunk.transpose(order), np.moveaxis(indices, axis, -1)
    shape = np.broadcast_shapes((*chunk.shape[: indices.ndim - 1], 1), indices.shape)
    return *take_piece(chunk, indices, *place), shape


def _join(
    pieces: Sequence[tuple[Array, Array, tuple[int, ...]]],
    axis: int,
    dtype: np.dtype[Any],
    on_gpu: bool,
) -> Array:
    values = assemble([piece[:2] for piece in pieces], pieces[0][2], dtype)
    return _deliver(values, axis, dtype, on_gpu)


def _deliver(values: Array, axis: int, dtype: np.dtype[Any], on_gpu: bool) -> Array:
    if is_cupy(values) and dtype.name == "bfloat16":
        keep_bfloat16_between_processes()
        values = values.view(dtype)
    if is_cupy(values) and not on_gpu:
        values = values.get()  # a client without a GPU can neither declare nor receive CuPy arrays
    return np.moveaxis(values, -1, axis)
