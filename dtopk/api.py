"""`topk`, `approx_topk` and `merge`: check the arguments, then select now or build a graph."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from dtopk import checks, eager
from dtopk.arrays import Array, Pair, TopK, as_array, is_cupy, is_dask, is_masked
from dtopk.order import order_for
from dtopk.query import Query
from dtopk.windows import windows_for


def topk(
    x: Any,
    k: int,
    axis: checks.Axis = -1,
    *,
    largest: bool = True,
    sorted: bool = True,
    nan: str = "last",
    split_every: int | None = None,
) -> TopK:
    """The `k` best entries along `axis`, best first. Equal values go to the lower index.

    Args:
        x: An array. The result is of the same kind and on the same device, and lazy if `x` is.
        k: How many entries to keep, from 0 to the length of the axis.
        axis: One axis, or a tuple or None for several. Those become one last axis, and the
            indices count through them in C order.
        largest: False selects the smallest entries.
        sorted: False allows any order, which can be faster.
        nan: Where NaN and NaT rank: "last" in either direction, "largest" above infinity, or
            "total" for XLA's order by sign and payload.
        split_every: How many partial results one Dask task merges. It never changes the answer.
    """
    x = as_array(x)
    axes = checks.axes(axis, x.ndim)
    k = checks.count(k, math.prod(x.shape[a] for a in axes))
    query = Query(order_for(x.dtype, largest, nan), k, checks.flag("sorted", sorted))
    return _answer(x, axis, axes, query, split_every)


def approx_topk(
    x: Any,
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
    """Approximate top-k as in XLA: each row is dealt into windows, and each keeps its best entry.

    Args:
        recall_target: The share of the true top k to find, as a mean over seeds, in (0, 1].
        aggregate_to_topk: True returns the best `k` of the windows' entries, sorted. False returns
            them all, in window order, with index -1 for an empty window.
        reduction_input_size_override: Says that `x` is one shard of a row of this length, and gets
            only its share of the windows. The target then assumes evenly spread winners.
        seed: Chooses how positions are dealt into windows.

    The other arguments are those of `topk`.
    """
    x = as_array(x)
    axes = checks.axes(axis, x.ndim)
    n = math.prod(x.shape[a] for a in axes)
    if math.isnan(n):
        raise ValueError(
            f"approx_topk needs the length of axis={axis}, but its chunk sizes are unknown; "
            "call compute_chunk_sizes() on the array first"
        )
    k = checks.count(k, n)
    order = order_for(x.dtype, largest, nan)
    aggregate = checks.flag("aggregate_to_topk", aggregate_to_topk)
    rank = x.ndim - len(axes) + 1
    windows = windows_for(n, rank, k, recall_target, aggregate, reduction_input_size_override, seed)
    if aggregate and windows.count >= n:
        query = Query(order, k)  # every entry has a window to itself
    else:
        query = Query(order, k if aggregate else None, windows=windows)
    return _answer(x, axis, axes, query, split_every)


def merge(
    parts: Iterable[tuple[Any, Any]],
    k: int,
    axis: int = -1,
    *,
    offsets: Sequence[int] | None = None,
    largest: bool = True,
    nan: str = "last",
) -> TopK:
    """The `k` best entries of `(values, indices)` pairs from disjoint parts of the same rows.

    The parts may come in any order, unsorted, and differ in length. Entries with index -1 are
    padding: they rank last, and fill the result where too few real entries remain.

    Args:
        offsets: Where each part starts in the row. Without it, the indices are already global.

    The other arguments are those of `topk`.
    """
    pairs = [(as_array(values), as_array(indices)) for values, indices in parts]
    if not pairs:
        raise ValueError("merge needs at least one (values, indices) pair, got parts=[]")
    (axis,) = checks.axes(checks.integer("axis", axis), pairs[0][0].ndim)
    _check_parts(pairs, axis)
    if offsets is None:
        offsets = [0] * len(pairs)
    offsets = [checks.integer("offsets", offset, minimum=0) for offset in offsets]
    if len(offsets) != len(pairs):
        raise ValueError(f"offsets={offsets} must have one start for each of {len(pairs)} parts")
    query = Query(order_for(pairs[0][0].dtype, largest, nan), checks.count(k))

    if any(is_dask(array) for pair in pairs for array in pair):
        from dtopk.graph import tree

        return TopK(*tree.merge(pairs, axis, offsets, query))
    candidates = [
        eager.from_part(values, indices, axis, offset, query.order)
        for (values, indices), offset in zip(pairs, offsets, strict=True)
    ]
    masked = any(is_masked(values) for values, _ in pairs)
    return _result(eager.merge(candidates, query), axis, query, masked)


def _answer(
    x: Array, axis: checks.Axis, axes: tuple[int, ...], query: Query, split_every: int | None
) -> TopK:
    result_axis = -1 if axis is None or isinstance(axis, tuple) else axes[0]
    if split_every is not None:
        checks.integer("split_every", split_every, minimum=2)
    if is_dask(x):
        from dtopk.graph import tree  # loading `dask.array` takes longer than most direct calls

        return TopK(*tree.select(x, axes, result_axis, query, split_every))
    return _result(eager.select(x, axes, query), result_axis, query, is_masked(x))


def _result(candidates: Pair, axis: int, query: Query, masked: bool) -> TopK:
    values = eager.to_values(candidates, axis, query.order, masked)
    return TopK(values, eager.to_indices(candidates, axis, masked))


def _check_parts(parts: Sequence[Pair], axis: int) -> None:
    def sizes(x: Array) -> list[int | None]:
        return [None if math.isnan(size) else size for size in x.shape]

    def batch(x: Array) -> list[int | None]:
        return sizes(x)[:axis] + sizes(x)[axis + 1 :]

    first = parts[0][0]
    for number, (values, indices) in enumerate(parts):
        part = f"parts[{number}] has"
        if sizes(values) != sizes(indices):
            raise ValueError(f"{part} values of shape {values.shape}, but indices {indices.shape}")
        if values.ndim != first.ndim or batch(values) != batch(first):
            raise ValueError(
                f"{part} shape {values.shape} and parts[0] {first.shape}, "
                f"but they may differ only along axis={axis}"
            )
        if values.dtype.newbyteorder("=") != first.dtype.newbyteorder("="):
            raise TypeError(f"{part} dtype {values.dtype}, but parts[0] has {first.dtype}")
        if indices.dtype.kind not in "iu" and indices.size:
            raise TypeError(f"{part} indices of dtype {indices.dtype}, but they must be integers")
    on_gpu = {is_cupy(x._meta if is_dask(x) else x) for part in parts for x in part}
    if len(on_gpu) > 1:
        raise TypeError("parts mixes arrays on the CPU and on the GPU; move them to one device")
