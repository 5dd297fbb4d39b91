"""Chunks the operands of a reduction alike, so that each chunk of the input has a piece of each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
from dask.task_spec import TaskRef

from dtopk.arrays import Array, is_array, is_dask, is_sparse, on_device_of
from dtopk.core.boxes import contiguous_chunks
from dtopk.reductions.base import Reduction

# An operand this small rides in each task, which is quicker than to fetch it from another.
INLINE_BYTES = 16 << 10


class Operands:
    """The arrays of `values` as Dask arrays, and the `chunks` of the input along each axis.

    The first lazy operand along an axis sets its chunks, unless `fixed` has them already.
    """

    def __init__(
        self, reduction: Reduction, values: Sequence[Any], fixed: Mapping[int, tuple[int, ...]]
    ) -> None:
        self.values = [without_spare_chunks(x) if is_dask(x) else x for x in values]
        layout = list(reduction.layout(values[0].ndim).items())
        self.axes = {
            number: tuple(layout[number][1])[len(layout[number][1]) - x.ndim :]
            for number, x in enumerate(values)
            if is_array(x)
        }
        models = dict(fixed)
        for number in self.axes:
            if is_dask(x := self.values[number]):
                models = {axis: x.chunks[own] for own, axis in self._spanned(number)} | models
        if reduction.needs_contiguous_chunks:
            models |= _contiguous(reduction.axes, values[0].shape, models)

        found: dict[int | None, tuple[int, ...]] = {}
        for number, axes in self.axes.items():
            x = self.values[number]
            wanted = {own: models[axis] for own, axis in self._spanned(number) if axis in models}
            if is_dask(x) and None in axes:
                x = x.rechunk({axes.index(None): -1})
            if is_dask(x) or is_sparse(x) or x.nbytes > INLINE_BYTES or _is_cut(wanted):
                x = self.values[number] = chunked_like(
                    x, wanted, f"{layout[number][0]} and the data"
                )
            else:
                with on_device_of(x):
                    self.values[number] = x.copy()  # the caller may reuse it before the graph runs
            found = dict(zip(axes, _chunks_of(x), strict=True)) | found
        self.chunks = [found[axis] for axis in range(len(found.keys() - {None}))]
        self.batch = {a: sizes for a, sizes in enumerate(self.chunks) if a not in reduction.axes}

    @property
    def lazy(self) -> list[Array]:
        return list(filter(is_dask, self.values))

    @property
    def unshared(self) -> list[Array]:
        """The lazy operands that have a chunk of their own for each chunk of the input."""
        count = math.prod(map(len, self.chunks))
        return [x for x in self.lazy if x.npartitions == count]

    def spanning(self, axes: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        """The number of the first operand that runs along all `axes`, and its own axes for them."""
        number = next(n for n, own in self.axes.items() if set(axes) <= set(own))
        return number, tuple(map(self.axes[number].index, axes))

    def at(self, block: Sequence[int]) -> list[Any]:
        """What the chunk `block` of the input has of each operand."""
        return [
            chunk_at(x, [0 if axis is None else block[axis] for axis in self.axes[number]])
            if is_dask(x)
            else x
            for number, x in enumerate(self.values)
        ]

    def _spanned(self, number: int) -> list[tuple[int, int]]:
        """An operand's axes that do not broadcast, each with the input's."""
        shape, axes = self.values[number].shape, enumerate(self.axes[number])
        return [(own, axis) for own, axis in axes if axis is not None and shape[own] != 1]


def chunked_like(x: Array, wanted: Mapping[int, tuple[int, ...]], names: str) -> Array:
    """`x` as a Dask array, with the `wanted` chunks along some axes."""
    had, chunks = _chunks_of(x), {}
    for axis, sizes in wanted.items():
        if not math.isnan(sum(had[axis]) + sum(sizes)):
            chunks[axis] = sizes
        elif len(had[axis]) != len(sizes):
            raise ValueError(
                f"{names} are chunked differently, as {had[axis]} and {sizes}, along an axis "
                "of unknown length; call compute_chunk_sizes() on them first"
            )
    if is_dask(x):
        return x.rechunk(chunks) if any(had[a] != sizes for a, sizes in chunks.items()) else x
    cuts = tuple(chunks.get(axis, sizes) for axis, sizes in enumerate(had))
    return da.from_array(x.tocsr() if is_sparse(x) else x, cuts, asarray=False)


def chunk_at(x: Array, block: Sequence[int]) -> TaskRef:
    """The chunk at `block`, where an axis of one chunk broadcasts."""
    return TaskRef((x.name, *(at % count for at, count in zip(block, x.numblocks, strict=True))))


def without_spare_chunks(x: Array) -> Array:
    """`x` with one chunk along each axis of length 0 or 1, as Dask's own alignment assumes."""
    wanted = [
        sizes.index(max(sizes)) if len(sizes) > 1 and sum(sizes) <= 1 else slice(None)
        for sizes in x.chunks
    ]
    return x.blocks[*wanted] if any(isinstance(block, int) for block in wanted) else x


def _chunks_of(x: Array) -> Sequence[tuple[int, ...]]:
    return x.chunks if is_dask(x) else [(size,) for size in x.shape]


def _is_cut(chunks: Mapping[int, tuple[int, ...]]) -> bool:
    return any(len(sizes) > 1 for sizes in chunks.values())


def _contiguous(
    axes: Sequence[int], shape: Sequence[int], chunks: Mapping[int, tuple[int, ...]]
) -> dict[int, tuple[int, ...]]:
    row = contiguous_chunks([chunks.get(axis, (shape[axis],)) for axis in axes])
    return dict(zip(axes, row, strict=True))
