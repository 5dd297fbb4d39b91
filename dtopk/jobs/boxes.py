"""Boxes of an array, and the grids that cut it into them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, product
from typing import TypeAlias

from dtopk.graph.blocks import Box, Chunks

Grid: TypeAlias = tuple[list[int], ...]  # along each axis, where the cuts are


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
