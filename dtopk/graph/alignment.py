"""Chunks the arrays that go with an input as it is chunked, and finds where its chunks lie."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import dask.array as da
from dask.task_spec import List, TaskRef

from dtopk.arrays import Array, is_dask, is_sparse
from dtopk.core.boxes import Block
from dtopk.graph import tasks
from dtopk.graph.blocks import without_spare_chunks
from dtopk.graph.reduction import Reduction


def chunked_like(x: Array, model: Array, axes: Mapping[int, int], names: str) -> Array:
    """`x` as a Dask array, chunked along the keys of `axes` as `model` is along their values."""
    had = x.chunks if is_dask(x) else [(size,) for size in x.shape]
    chunks = {}
    for axis, model_axis in axes.items():
        sizes, wanted = had[axis], model.chunks[model_axis]
        if not math.isnan(sum(sizes) + sum(wanted)):
            chunks[axis] = wanted
        elif len(sizes) != len(wanted):
            raise ValueError(
                f"{names} are chunked differently, as {sizes} and {wanted}, along an axis "
                "of unknown length; call compute_chunk_sizes() on them first"
            )
    if is_dask(x):
        return x.rechunk(chunks)
    wanted = tuple(chunks.get(axis, sizes) for axis, sizes in enumerate(had))
    return da.from_array(x.tocsr() if is_sparse(x) else x, wanted, asarray=False)


def chunk_at(x: Array, block: Sequence[int]) -> TaskRef:
    """The chunk at `block`, where an axis of one chunk broadcasts."""
    return TaskRef((x.name, *(at % count for at, count in zip(block, x.numblocks, strict=True))))


class Companion:
    """An array that broadcasts to the axes `axes` of `x`, in chunks that go with those of `x`."""

    def __init__(self, name: str, array: Array, x: Array, axes: Sequence[int]) -> None:
        self.axes = axes[len(axes) - array.ndim :]
        array = without_spare_chunks(array) if is_dask(array) else array
        shared = {own: axis for own, axis in enumerate(self.axes) if array.shape[own] != 1}
        self.array = chunked_like(array, x, shared, f"{name} and x")

    def at(self, block: Block) -> TaskRef:
        return chunk_at(self.array, [block[axis] for axis in self.axes])


def as_lazy(x: Array, companions: Sequence[tuple[Array, Sequence[int]]]) -> Array:
    """`x` as a Dask array. One in memory is cut as the first of its lazy `companions` is."""
    if is_dask(x):
        return without_spare_chunks(x)
    lazy = [(array, axes) for array, axes in companions if is_dask(array)]
    model, axes = lazy[0] if lazy else (da.empty(()), ())
    model, axes = without_spare_chunks(model), axes[len(axes) - model.ndim :]
    shared = {axis: own for own, axis in enumerate(axes) if model.shape[own] != 1}
    return chunked_like(x, model, shared, "x and the Dask array that goes with it")


def edges_along(tree: Reduction, x: Array, block: Block, axis: int) -> list[Any]:
    """Where the chunks in line with `block` begin along `axis`, and where the last ends.

    Unknown ones are tasks. Each waits only for the chunks before it, so none is kept for long.
    """
    if not math.isnan(x.shape[axis]):
        return list(accumulate(x.chunks[axis], initial=0))
    edges: list[Any] = [0]
    for along in range(x.numblocks[axis]):
        chunk = chunk_at(x, (*block[:axis], along, *block[axis + 1 :]))
        edges.append(tree.add(tasks.edge_after, edges[-1], chunk, axis))
    return edges


def place_among(edges: Sequence[Sequence[Any]], along: Sequence[int]) -> tuple[List, List]:
    """The origin of chunk number `along`, and the shape of the row without its first axis."""
    origin = (edge[number] for edge, number in zip(edges, along, strict=True))
    return List(*origin), List(*(edge[-1] for edge in edges[1:]))
