"""`group_topk`."""

import math
from typing import Any

from dtopk import local
from dtopk.arrays import Array, TopK, is_dask, on_device_of
from dtopk.core import checks
from dtopk.core.order import order_for
from dtopk.core.query import Grouping, Query
from dtopk.native import operands


def group_topk(
    x: Array,
    k: int,
    groups: Any = None,
    axis: int = -1,
    *,
    offsets: Any = None,
    num_groups: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    nan: str = "last",
    split_every: int | None = None,
) -> TopK:
    (axis,) = checks.axes(checks.integer("axis", axis), x.ndim)
    order, sorted = order_for(x.dtype, largest, nan), checks.flag("sorted", sorted)
    query = Query(order, checks.count(k), sorted, padded=True)
    if split_every is not None:
        checks.integer("split_every", split_every, minimum=2)
    if num_groups is not None:
        num_groups = checks.integer("num_groups", num_groups, minimum=0)
    if (groups is None) == (offsets is None):
        raise TypeError("group_topk needs one of groups and offsets, and takes only one")
    if groups is None:
        grouping = _by_offsets(x, axis, offsets, num_groups)
    else:
        grouping = _by_groups(x, axis, groups, num_groups)

    if any(map(is_dask, (x, *grouping))):
        from dtopk.graph.groups import lazy_groups  # `dask.array` loads slower than most calls run

        return lazy_groups(x, axis, query, grouping, split_every)
    candidates = local.select_in_groups(x, axis, query, grouping)
    return TopK(*(local.move_groups(a, axis) for a in local.to_result(candidates, -1, order, x)))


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
        local.check_groups(groups, num_groups)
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
        local.check_offsets(offsets, x.shape[axis])
    return Grouping(num_groups, offsets=offsets)
