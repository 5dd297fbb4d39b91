"""Cuts a stored array into boxes of a given size, along the storage's own boundaries."""

import math
from collections.abc import Collection, Sequence

from dtopk.graph.blocks import Chunks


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
    return tuple(
        tuple(min(step, length - start) for start in range(0, length, step)) or (0,)
        for step, length in zip(box, shape, strict=True)
    )
