"""Checks `groups` and `offsets`. What a GPU holds is not looked at, which would mean waiting."""

import math
from typing import Any

import numpy as np

from dtopk.arrays import Array, is_cupy, is_dask, on_device_of
from dtopk.core import checks, operands
from dtopk.core.query import Grouping


def grouping_of(x: Array, axis: int, groups: Any, offsets: Any, num_groups: int | None) -> Grouping:
    if num_groups is not None:
        num_groups = checks.integer("num_groups", num_groups, minimum=0)
    if (groups is None) == (offsets is None):
        raise TypeError("group_topk needs exactly one of groups and offsets")
    if groups is None:
        return _by_offsets(x, axis, offsets, num_groups)
    return _by_groups(x, axis, groups, num_groups)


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


def _by_groups(x: Array, axis: int, groups: Any, num_groups: int | None) -> Grouping:
    groups = operands.integers("groups", groups, x)
    if groups.ndim != 1 or not operands.may_equal(groups.shape[0], x.shape[axis]):
        raise ValueError(
            f"groups must have one entry for each of the {x.shape[axis]} positions along "
            f"axis={axis}, but has shape {groups.shape}"
        )
    if is_dask(groups):
        if num_groups is None:
            raise ValueError(
                "num_groups is required where groups is a Dask array, as finding it would "
                "compute that"
            )
    elif num_groups is None:
        with on_device_of(groups):
            num_groups = max(int(groups.max()) + 1, 0) if groups.size else 0
    else:
        check_groups(groups, num_groups)
    return Grouping(num_groups, groups)


def _by_offsets(x: Array, axis: int, offsets: Any, num_groups: int | None) -> Grouping:
    offsets = operands.integers("offsets", offsets, x)
    if offsets.ndim != 1 or offsets.size == 0:
        raise ValueError(
            "offsets must be 1-D, with one bound more than there are groups, but has shape "
            f"{offsets.shape}"
        )
    if num_groups is None:
        if math.isnan(offsets.size):
            raise ValueError("num_groups is required where the length of offsets is unknown")
        num_groups = offsets.size - 1
    if not operands.may_equal(offsets.size, num_groups + 1):
        raise ValueError(
            f"num_groups={num_groups} needs {num_groups + 1} offsets, but there are {offsets.size}"
        )
    if not is_dask(offsets):
        check_offsets(offsets, x.shape[axis])
    return Grouping(num_groups, offsets=offsets)
