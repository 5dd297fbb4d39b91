"""`topk` and `approx_topk`."""

import math
from typing import Any

from dtopk import local
from dtopk.arrays import Array, TopK, is_dask, is_sparse
from dtopk.core import checks
from dtopk.core.order import order_for
from dtopk.core.query import Query, Within
from dtopk.core.windows import Windows, windows_for
from dtopk.native import operands


def topk(
    x: Array,
    k: int,
    axis: checks.Axis = -1,
    *,
    largest: bool = True,
    sorted: bool = True,
    nan: str = "last",
    split_every: int | None = None,
    lengths: Any = None,
    starts: Any = None,
    where: Any = None,
) -> TopK:
    axes = checks.axes(axis, x.ndim)
    within = None
    if lengths is not None or starts is not None or where is not None:
        within = check_within(x, axes, starts, lengths, where)
    padded = within is not None or is_sparse(x._meta if is_dask(x) else x)
    k = checks.count(k) if padded else checks.count(k, math.prod(x.shape[a] for a in axes))
    query = Query(order_for(x.dtype, largest, nan), k, checks.flag("sorted", sorted), padded=padded)
    return select(x, axes, checks.result_axis(axis, x.ndim), query, split_every, within)


def approx_topk(
    x: Array,
    k: int,
    axis: checks.Axis = -1,
    *,
    largest: bool = True,
    recall_target: float = 0.9,
    aggregate_to_topk: bool = True,
    reduction_input_size_override: int = -1,
    nan: str = "last",
    seed: int = 0,
    split_every: int | None = None,
) -> TopK:
    if is_sparse(x._meta if is_dask(x) else x):
        raise TypeError("approx_topk takes no sparse array; topk does, and is exact")
    axes = checks.axes(axis, x.ndim)
    options = recall_target, aggregate_to_topk, reduction_input_size_override, seed
    wanted, windows = approximation(x.shape, axes, k, *options)
    query = Query(order_for(x.dtype, largest, nan), wanted, windows=windows)
    return select(x, axes, checks.result_axis(axis, x.ndim), query, split_every)


def approximation(
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    k: int,
    recall_target: float,
    aggregate: bool,
    override: int,
    seed: int = 0,
) -> tuple[int | None, Windows | None]:
    """The `k` and `windows` of the query behind an approximate call, whose options it checks."""
    n = math.prod(shape[axis] for axis in axes)
    if math.isnan(n):
        raise ValueError(
            f"approximate top-k needs the row length, but the shape is {shape}; "
            "call compute_chunk_sizes() on the array first"
        )
    k, aggregate = checks.count(k, n), checks.flag("aggregate_to_topk", aggregate)
    rank = len(shape) - len(axes) + 1
    windows = windows_for(n, rank, k, recall_target, aggregate, override, seed)
    if not aggregate:
        return None, windows
    return k, windows if windows.count < n else None  # or every entry has a window to itself


def select(
    x: Array,
    axes: tuple[int, ...],
    result_axis: int,
    query: Query,
    split_every: int | None = None,
    within: Within | None = None,
) -> TopK:
    """The answer to a checked query."""
    if split_every is not None:
        checks.integer("split_every", split_every, minimum=2)
    if is_dask(x) or (within is not None and any(map(is_dask, within))):
        from dtopk.graph import tree  # loading `dask.array` takes longer than most direct calls

        return tree.select(x, axes, result_axis, query, split_every, within)
    candidates = local.select(x, axes, query, 0, within)
    if query.padded:
        candidates = local.pad(candidates, query.length, query.order)
    return local.to_result(candidates, result_axis, query.order, x)


def check_within(x: Array, axes: tuple[int, ...], starts: Any, lengths: Any, where: Any) -> Within:
    def bounds(name: str, value: Any) -> Array:
        if value is not None:
            value = operands.integers(name, value, x)
            batch = [size for axis, size in enumerate(x.shape) if axis not in axes]
            operands.check_broadcasts(name, value, batch, "the shape of x without axis")
        return value

    if where is not None:
        where = operands.bools("where", where, x)
        operands.check_broadcasts("where", where, x.shape, "the shape of x")
    return Within(bounds("starts", starts), bounds("lengths", lengths), where)
