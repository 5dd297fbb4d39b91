"""Checks what groups hold, and lays out their results. Asking a GPU would mean waiting."""

import numpy as np

from dtopk.arrays import Array, is_cupy, namespace


def check_groups(groups: Array, num_groups: int) -> None:
    if groups.size and not is_cupy(groups) and (greatest := int(groups.max())) >= num_groups:
        raise ValueError(
            f"groups holds {greatest}, but num_groups={num_groups}; an entry that is in no group "
            "takes a negative number"
        )


def check_offsets(offsets: Array, n: float) -> None:
    """`n` is the length of the row, or NaN where it is not known."""
    if is_cupy(offsets):
        return
    if len(falls := np.flatnonzero(offsets[1:] < offsets[:-1])):
        at = falls[0]
        raise ValueError(
            f"offsets must ascend, but fall from {offsets[at]} to {offsets[at + 1]} at place {at}"
        )
    if offsets[0] < 0:
        raise ValueError(f"offsets must not be negative, but begin at {offsets[0]}")
    if int(offsets[-1]) > n:
        raise ValueError(f"offsets end at {offsets[-1]}, past the row length n={n}")


def move_groups(x: Array, axis: int) -> Array:
    """Moves the last two axes, of the groups and of their winners, to `axis`."""
    return x if axis == x.ndim - 2 else namespace(x).moveaxis(x, (-2, -1), (axis, axis + 1))
