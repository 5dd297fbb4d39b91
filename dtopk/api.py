"""`topk`, `approx_topk` and `merge`, for every kind of array."""

from collections.abc import Iterable, Sequence
from typing import Any

from dtopk import checks, native
from dtopk.arrays import TopK
from dtopk.frameworks import gradients
from dtopk.frameworks.bridges import Bridge, bridge_for
from dtopk.native import approximation as approximation
from dtopk.native import check_one_device as check_one_device
from dtopk.native import select as select


def topk(
    x: Any,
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
    """The `k` best entries along `axis`, best first. Equal values go to the lower index.

    Args:
        x: A NumPy, CuPy, Dask, PyTorch or JAX array. The result is of its kind, on its device.
            A SciPy or CuPy sparse array is ranked by its stored entries, and the result is dense.
        k: How many entries to keep, from 0 to the length of the axis.
        axis: One axis, or a tuple or None for several. Those become one last axis, and the
            indices count through them in C order.
        largest: False selects the smallest entries.
        sorted: False allows any order, which can be faster.
        nan: Where NaN and NaT rank: "last" in either direction, "largest" above infinity, or
            "total" for XLA's order by sign and payload.
        split_every: How many partial results one Dask task merges. It never changes the answer.
        lengths: Integers that broadcast to the shape of `x` without `axis`. Only positions from
            `starts` up to `starts + lengths` compete, clipped to the row.
        starts: Integers like `lengths`, by default 0.
        where: Bools that broadcast to `x`. Only its true entries compete.

    Returns:
        `values`, and their `indices` in `x`. With `lengths`, `starts`, `where` or a sparse `x`,
        `k` may exceed the axis, and a row with too few competitors ends in padding: index -1, and
        NaN, NaT or the dtype's worst value.

    Raises:
        TypeError: A dtype cannot be ranked, or an argument is of the wrong type.
        ValueError: `k` or `axis` is out of range, or a shape does not broadcast.

    Example:
        >>> import dtopk
        >>> dtopk.topk([[1, 5, 3], [7, 8, 9]], 2, lengths=[3, 1]).indices.tolist()
        [[1, 2], [0, -1]]
    """
    with bridge_for(x) as bridge:
        lengths, starts, where = (
            a if a is None else bridge.borrow(a) for a in (lengths, starts, where)
        )
        result = native.topk(
            bridge.borrow(x),
            k,
            axis,
            largest=largest,
            sorted=sorted,
            nan=nan,
            split_every=split_every,
            lengths=lengths,
            starts=starts,
            where=where,
        )
        return _answer(bridge, x, axis, result)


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
    with bridge_for(x) as bridge:
        result = native.approx_topk(
            bridge.borrow(x),
            k,
            axis,
            largest=largest,
            recall_target=recall_target,
            aggregate_to_topk=aggregate_to_topk,
            reduction_input_size_override=reduction_input_size_override,
            nan=nan,
            seed=seed,
            split_every=split_every,
        )
        return _answer(bridge, x, axis, result)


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
    parts = native.as_parts(parts)
    offsets = native.starts_of(parts, offsets)
    inputs = [x for part in parts for x in part]
    with bridge_for(*inputs) as bridge:
        pairs = [(bridge.borrow(values), bridge.borrow(indices)) for values, indices in parts]
        result = native.merge(pairs, k, axis, offsets=offsets, largest=largest, nan=nan)
        values, indices = map(bridge.wrap, result)
        if bridge.tracks(*inputs):
            tensors = [tuple(map(bridge.adopt, part)) for part in parts]
            values = gradients.merged(values, indices, tensors, offsets, axis % values.ndim)
        return TopK(values, indices)


def _answer(bridge: Bridge, x: Any, axis: checks.Axis, result: TopK) -> TopK:
    """`result` for the caller's `x`, which `bridge` has borrowed."""
    values, indices = map(bridge.wrap, result)
    if bridge.tracks(x):
        layout = checks.axes(axis, x.ndim), checks.result_axis(axis, x.ndim)
        values = gradients.selected(values, indices, x, *layout)
    return TopK(values, indices)
