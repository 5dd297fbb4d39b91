"""`group_topk`, for every kind of array."""

from typing import Any

from dtopk import dispatch
from dtopk.arrays import TopK
from dtopk.core import checks, names, requests
from dtopk.core.categories import as_categories, rankable
from dtopk.core.containers import lazily, settled
from dtopk.frameworks import torch_for, untraced
from dtopk.frameworks.bridges import bridge_for


def group_topk(
    x: Any,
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
    """Returns the `k` best entries of each group along one axis.

    Args:
        groups: The group number of each position, as 1-D integers. Positions with a negative or
            missing number are ignored.
        offsets: In place of `groups`, the `num_groups + 1` ascending bounds of consecutive groups.
        num_groups: By default, the greatest group number plus one. It is required if `groups` is a
            Dask array, and avoids synchronising if `groups` is on a GPU.

    The other arguments are as in `topk`. On a GPU, groups and offsets are not validated: groups out
    of range are ignored, and offsets are clipped.

    Returns:
        `values` and `indices`, in which `(num_groups, k)` replaces `axis`. The indices are
        positions along `axis`. Short groups end in padding.

    Raises:
        TypeError: Both or neither of `groups` and `offsets` are given, or they are not integers.
        ValueError: Their shape is wrong, a group is not below `num_groups`, or the offsets decrease
            or lie outside the row.

    Example:
        >>> import dtopk
        >>> dtopk.group_topk([3, 9, 4, 1], 2, groups=[0, 1, 0, 0]).indices.tolist()
        [[2, 0], [1, -1]]
    """
    request = requests.exact(k, largest, sorted, nan)
    if framework := torch_for(x, groups, offsets):
        result: TopK = framework.group_topk(x, groups, offsets, num_groups, axis, request)
        return result
    return _group_borrowed(x, axis, request, groups, offsets, num_groups, split_every)


@untraced
def _group_borrowed(
    x: Any,
    axis: int,
    request: requests.Exact,
    groups: Any,
    offsets: Any,
    num_groups: int | None,
    split_every: int | None,
) -> TopK:
    if named := names.axes_of(x):
        (axis,) = checks.axes(checks.integer("axis", axis), len(named))
        groups = names.matched("groups", groups, [named[axis]])
    x, categories = rankable(x)
    with bridge_for(x) as bridge:
        # Counting the groups needs them in memory.
        members = groups if num_groups is None else lazily(groups, sized=True)
        array, members, bounds = (
            a if a is None else bridge.borrow(a) for a in (lazily(x, sized=True), members, offsets)
        )
        grouping = members, bounds, num_groups
        result = dispatch.select_in_groups(array, axis, request, *grouping, split_every)
        result = TopK(*map(bridge.wrap, settled(result, x, groups, offsets)))
    return as_categories(result, categories)
