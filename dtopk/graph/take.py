"""Lazy `take_along_axis`: each chunk gives up the entries that lie in it, and one task joins them.

The pieces of a result are together no larger than it is, so they need no tree.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task

from dtopk.arrays import Array, is_cupy, is_dask, is_masked
from dtopk.core.boxes import Grid, grid_of
from dtopk.graph.alignment import chunk_at, chunked_like, without_spare_chunks
from dtopk.graph.tasks import Graph
from dtopk.local.take import assemble, take, take_piece
from dtopk.local.transport import received, sendable

# Where a chunk begins, and the shape of the whole row.
Place: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]


def lazy_take(
    x: Array, indices: Array, axes: tuple[int, ...], result_axis: int, fill: Array | None
) -> Array:
    """The entries of `x` at `indices`, whose axis `result_axis` holds positions along `axes`."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    index_kept = [axis for axis in range(indices.ndim) if axis != result_axis]
    x, indices = _align(x, indices, dict(zip(kept, index_kept, strict=True)))
    indices = _coarsen(indices, result_axis, math.prod(x.chunksize[axis] for axis in axes))
    chunks = list(indices.chunks)
    for axis, index_axis in zip(kept, index_kept, strict=True):
        if indices.shape[index_axis] == 1:
            chunks[index_axis] = x.chunks[axis]

    token = tokenize(x.name, is_cupy(x._meta), indices.name, axes, result_axis, fill)
    name = f"take-along-axis-{token}"
    meta = meta_from_array(x._meta, len(chunks), None if fill is None else fill.dtype)
    if is_masked(indices._meta if fill is None and not is_cupy(meta) else fill):
        meta = np.ma.asanyarray(meta)
    graph = Graph(name)
    tasks, add = graph.tasks, graph.add

    row_chunks = [x.chunks[axis] for axis in axes]
    alongs = list(product(*(range(len(sizes)) for sizes in row_chunks)))
    edges = grid_of(row_chunks)
    layout, declared = ((*kept, *axes), result_axis), (fill, meta.dtype, is_cupy(meta))
    for block in product(*(range(len(sizes)) for sizes in chunks)):
        index_chunk = chunk_at(indices, block)
        batch = {axis: block[index_axis] for axis, index_axis in zip(kept, index_kept, strict=True)}
        blocks = (batch | dict(zip(axes, along, strict=True)) for along in alongs)
        row = [chunk_at(x, [at[axis] for axis in range(x.ndim)]) for at in blocks]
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
            add(_take_piece, chunk, index_chunk, *layout, place, fill is not None)
            for chunk, place in zip(row, places, strict=True)
        ]
        tasks[key] = Task(key, _join, List(*pieces), result_axis, *declared)

    return da.Array(
        HighLevelGraph.from_collections(name, tasks, [x, indices]), name, tuple(chunks), meta=meta
    )


def _align(x: Array, indices: Array, batch: dict[int, int]) -> tuple[Array, Array]:
    """Dask arrays chunked alike along the `batch` axes. A lazy `x`, the larger, stays as it is."""
    x, indices = (without_spare_chunks(a) if is_dask(a) else a for a in (x, indices))
    shared = [(a, b) for a, b in batch.items() if x.shape[a] != 1 and indices.shape[b] != 1]
    if not is_dask(x):
        return chunked_like(x, {a: indices.chunks[b] for a, b in shared}, "x and indices"), indices
    return x, chunked_like(indices, {b: x.chunks[a] for a, b in shared}, "x and indices")


def _coarsen(indices: Array, axis: int, length: float) -> Array:
    """Joins small chunks of `indices`, since each costs a task for every chunk of the row."""
    return indices.rechunk({axis: length}) if indices.chunksize[axis] < length else indices


def _measure_edges(
    shapes: Sequence[tuple[int, ...]], alongs: Sequence[tuple[int, ...]], axes: tuple[int, ...]
) -> Grid:
    sizes = [
        {along[dimension]: shape[axis] for shape, along in zip(shapes, alongs, strict=True)}
        for dimension, axis in enumerate(axes)
    ]
    return grid_of([list(by_number.values()) for by_number in sizes])


def _place(edges: Sequence[Sequence[int]], along: tuple[int, ...]) -> Place:
    return tuple(e[i] for e, i in zip(edges, along, strict=True)), tuple(e[-1] for e in edges)


def _take_whole(
    chunk: Array,
    indices: Array,
    order: tuple[int, ...],
    axis: int,
    fill: Array | None,
    dtype: np.dtype[Any],
    on_gpu: bool,
) -> Array:
    values = take(chunk.transpose(order), np.moveaxis(indices, axis, -1), fill)
    return _deliver(values, axis, dtype, on_gpu)


def _take_piece(
    chunk: Array, indices: Array, order: tuple[int, ...], axis: int, place: Place, fills: bool
) -> tuple[Array, Array, tuple[int, ...]]:
    chunk, indices = chunk.transpose(order), np.moveaxis(indices, axis, -1)
    shape = np.broadcast_shapes((*chunk.shape[: indices.ndim - 1], 1), indices.shape)
    return *take_piece(chunk, indices, *place, fills), shape


def _join(
    pieces: Sequence[tuple[Array, Array, tuple[int, ...]]],
    axis: int,
    fill: Array | None,
    dtype: np.dtype[Any],
    on_gpu: bool,
) -> Array:
    values = assemble([piece[:2] for piece in pieces], pieces[0][2], dtype, fill)
    return _deliver(values, axis, dtype, on_gpu)


def _deliver(values: Array, axis: int, dtype: np.dtype[Any], on_gpu: bool) -> Array:
    return np.moveaxis(sendable(received(values, dtype), not on_gpu), -1, axis)
