"""Cuts a stored array into boxes of a given size, along the storage's own boundaries."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, cut


def box_shape(
    shape: Sequence[int], grain: Sequence[int], size: int, prefer: Collection[int] = ()
) -> list[int]:
    """A box of whole grains, with at most `size` elements unless one grain has more.

    It grows along the `prefer` axes first, since a whole row needs no merging, and along later axes
    before earlier ones, which keeps it in long runs of storage.
    """
    box = [max(1, min(step, length)) for step, length in zip(grain, shape, strict=True)]
    for axis in sorted(range(len(shape)), key=lambda axis: (axis not in prefer, -axis)):
        grains = max(1, -(-shape[axis] // box[axis]))
        parts = -(-grains // max(1, size // math.prod(box)))
        box[axis] = max(1, min(box[axis] * -(-grains // parts), shape[axis]))
        if parts > 1:
            break
    return box


def pieces(box: Box, shape: Sequence[int]) -> list[Box]:
    """`box` in pieces of at most `shape`, from its corner on."""
    sides = zip(box, shape, strict=True)
    return cut(box, tuple(list(range(side.start, side.stop, step)) for side, step in sides))


def steps(length: int, step: int) -> tuple[int, ...]:
    return tuple(min(step, length - start) for start in range(0, length, step)) or (0,)


def pack(sizes: Iterable[int], limit: int) -> tuple[int, ...]:
    """Joins neighbours, as long as they stay within `limit`."""
    packed = [0]
    for size in filter(None, sizes):
        if packed[-1] and packed[-1] + size > limit:
            packed.append(0)
        packed[-1] += size
    return tuple(packed)


def overlap(part: slice, start: int, stop: int) -> tuple[slice, slice]:
    """What `part` shares with a range, counted from the start of `part` and of the range."""
    low, high = max(part.start, start), min(part.stop, stop)
    return slice(low - part.start, high - part.start), slice(low - start, high - start)


def replaced(box: Box, axis: int, part: slice) -> Box:
    return (*box[:axis], part, *box[axis + 1 :])


def split(positions: Array, lengths: Sequence[int]) -> Iterator[Array]:
    """The ascending `positions` in each of consecutive pieces, counted from that piece's start.

    Their dtype must hold the sum of `lengths`.
    """
    starts = np.cumsum([0, *lengths], dtype=positions.dtype)
    for start, (first, last) in zip(starts, pairwise(positions.searchsorted(starts)), strict=False):
        yield positions[first:last] - start
