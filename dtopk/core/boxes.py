"""Boxes of an array, and the grids that cut it into them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, TypeAlias

Block: TypeAlias = tuple[int, ...]  # a chunk's number along each axis
Box: TypeAlias = tuple[slice, ...]
Chunks: TypeAlias = tuple[tuple[int, ...], ...]
Grid: TypeAlias = tuple[list[int], ...]  # along each axis, where the cuts are


def blocks_of(chunks: Sequence[Sequence[int]]) -> list[Block]:
    return list(product(*(range(len(sizes)) for sizes in chunks)))


def are_contiguous(row_chunks: Sequence[Sequence[float]]) -> bool:
    """Whether each chunk is contiguous in the flattened row."""
    split = [number for number, sizes in enumerate(row_chunks) if len(sizes) > 1]
    return all(size <= 1 for sizes in row_chunks[: max(split, default=0)] for size in sizes)


def contiguous_chunks(row_chunks: Sequence[tuple[int, ...]]) -> Sequence[tuple[int, ...]]:
    """Chunks of about the same size, each of which is contiguous in the flattened row."""
    if are_contiguous(row_chunks):
        return row_chunks
    first, *others = map(sum, row_chunks)
    step = max(1, math.prod(map(max, row_chunks)) // max(1, math.prod(others)))
    return *chunks_of(even_grid([first], [step])), *((size,) for size in others)


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def grid_of(chunks: Iterable[Sequence[int]]) -> Grid:
    return tuple(list(accumulate(sizes, initial=0)) for sizes in chunks)


def even_grid(shape: Sequence[int], steps: Sequence[int]) -> Grid:
    return tuple([*range(0, n, step), n] for n, step in zip(shape, steps, strict=True))


def chunks_of(grid: Grid) -> Chunks:
    return tuple(tuple(stop - start for start, stop in pairwise(cuts)) for cuts in grid)


def widest(grid: Grid) -> tuple[int, ...]:
    return tuple(map(max, chunks_of(grid)))


def cut(box: Box, grid: Grid) -> list[Box]:
    """The pieces that `grid` cuts `box` into, in C order."""
    sides = []
    for part, cuts in zip(box, grid, strict=True):
        inner = cuts[bisect_right(cuts, part.start) : bisect_left(cuts, part.stop)]
        bounds = part.start, *dict.fromkeys(inner), part.stop  # an empty shard repeats a cut
        sides.append([slice(start, stop) for start, stop in pairwise(bounds)])
    return list(product(*sides))


def counted_from(outer: Box, inner: Box) -> Box:
    """`inner`, counted from the corner of `outer`."""
    return tuple(
        slice(part.start - frame.start, part.stop - frame.start)
        for frame, part in zip(outer, inner, strict=True)
    )


def as_rows_shape(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """`shape` with `axes` joined into a last axis."""
    batch = [size for axis, size in enumerate(shape) if axis not in axes]
    return *batch, math.prod(shape[axis] for axis in axes)


def spliced(batch: Sequence[Any], axis: int, answer: Sequence[Any]) -> tuple[Any, ...]:
    """Something for each axis of a result, whose `answer` for each row stands at `axis`."""
    return *batch[:axis], *answer, *batch[axis:]
