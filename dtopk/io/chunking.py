"""Cuts a stored array into boxes of a given size, along the storage's own boundaries."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise, product

from dtopk.core.boxes import Box, Chunks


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


def cut(shape: Sequence[int], box: Sequence[int]) -> Chunks:
    return tuple(steps(length, step) for step, length in zip(box, shape, strict=True))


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


def boxes(chunks: Chunks) -> list[Box]:
    """The box of each chunk, in C order."""
    edges = (pairwise(accumulate(sizes, initial=0)) for sizes in chunks)
    return list(product(*([slice(*edge) for edge in along] for along in edges)))


def within(outer: Box, inner: Box) -> Box:
    """`inner`, which counts from the corner of `outer`, in the whole array."""
    return tuple(
        slice(o.start + i.start, o.start + i.stop) for o, i in zip(outer, inner, strict=True)
    )


def overlap(part: slice, start: int, stop: int) -> tuple[slice, slice]:
    """What `part` shares with a range, counted from the start of `part` and of the range."""
    low, high = max(part.start, start), min(part.stop, stop)
    return slice(low - part.start, high - part.start), slice(low - start, high - start)


def replaced(box: Box, axis: int, part: slice) -> Box:
    return (*box[:axis], part, *box[axis + 1 :])
