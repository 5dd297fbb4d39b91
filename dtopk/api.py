"""`topk`, `approx_topk` and `merge`: check the arguments, then select now or build a graph."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from dtopk import checks, eager
from dtopk.arrays import (
    Array,
    Pair,
    TopK,
    is_dask,
    is_masked,
    is_on_gpu,
    on_device_of,
    with_fill_value,
)
from dtopk.frameworks import gradients
from dtopk.frameworks.bridges import Bridge, bridge_for
from dtopk.order import order_for
from dtopk.query import Query
from dtopk.windows import Windows, windows_for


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
        x: A NumPy, CuPy, Dask, PyTorch or JAX array. The result is of its kind, on its device.
        k: How many entries to keep, from 0 to the length of the axis.
        axis: One axis, or a tuple or None for several. Those become one last axis, and the
            indices count through them in C order.
        largest: False selects the smallest entries.
        sorted: False allows any order, which can be faster.
        nan: Where NaN and NaT rank: "last" in either direction, "largest" above infinity, or
            "total" for XLA's order by sign and payload.
        split_every: How many partial results one Dask task merges. It never changes the answer.
    """
    with bridge_for(x) as bridge:
        array = bridge.borrow(x)
        axes = checks.axes(axis, array.ndim)
        k = checks.count(k, math.prod(array.shape[a] for a in axes))
        query = Query(order_for(array.dtype, largest, nan), k, checks.flag("sorted", sorted))
        return _answer(bridge, x, array, axis, axes, query, split_every)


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
        array = bridge.borrow(x)
        axes = checks.axes(axis, array.ndim)
        options = recall_target, aggregate_to_topk, reduction_input_size_override, seed
        wanted, windows = approximation(array.shape, axes, k, *options)
        query = Query(order_for(array.dtype, largest, nan), wanted, windows=windows)
        return _answer(bridge, x, array, axis, axes, query, split_every)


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
    parts = list(parts)
    if not parts:
        raise ValueError("merge needs at least one (values, indices) pair, got parts=[]")
    for number, part in enumerate(parts):
        if not isinstance(part, tuple | list) or len(part) != 2:
            kind = type(part).__name__
            raise TypeError(f"parts[{number}] must be a pair (values, indices), got {kind}")
    if offsets is None:
        offsets = [0] * len(parts)
    if not isinstance(offsets, Iterable):
        raise TypeError(f"offsets must have one start for each part, got offsets={offsets!r}")
    offsets = [checks.integer("offsets", offset, minimum=0) for offset in offsets]
    if len(offsets) != len(parts):
        raise ValueError(f"offsets={offsets} must have one start for each of {len(parts)} parts")

    inputs = [x for part in parts for x in part]
    with bridge_for(*inputs) as bridge:
        pairs = [(bridge.borrow(values), bridge.borrow(indices)) for values, indices in parts]
        (axis,) = checks.axes(checks.integer("axis", axis), pairs[0][0].ndim)
        _check_parts(pairs, axis)
        query = Query(order_for(pairs[0][0].dtype, largest, nan), checks.count(k))
        values, indices = map(bridge.wrap, _merge(pairs, axis, offsets, query))
        if bridge.tracks(*inputs):
            tensors = [tuple(map(bridge.adopt, part)) for part in parts]
            values = gradients.merged(values, indices, tensors, offsets, axis)
        return TopK(values, indices)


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
    x: Array, axes: tuple[int, ...], result_axis: int, query: Query, split_every: int | None = None
) -> Pair:
    """Values and indices for a checked query on a NumPy, CuPy or Dask array."""
    if is_dask(x):
        from dtopk.graph import tree  # loading `dask.array` takes longer than most direct calls

        return tree.select(x, axes, result_axis, query, split_every)
    return _result(eager.select(x, axes, query), result_axis, query, x)


def check_one_device(name: str, arrays: Sequence[Array]) -> None:
    if len(set(map(is_on_gpu, arrays))) > 1:
        raise TypeError(f"{name} mixes arrays on the CPU and on the GPU; move them to one device")


def _answer(
    bridge: Bridge,
    x: Any,
    array: Array,
    axis: checks.Axis,
    axes: tuple[int, ...],
    query: Query,
    split_every: int | None,
) -> TopK:
    """The result for the caller's `x`, which `bridge` has borrowed as `array`."""
    result_axis = checks.result_axis(axis, array.ndim)
    if split_every is not None:
        checks.integer("split_every", split_every, minimum=2)
    values, indices = map(bridge.wrap, select(array, axes, result_axis, query, split_every))
    if bridge.tracks(x):
        values = gradients.selected(values, indices, x, axes, result_axis)
    return TopK(values, indices)


def _merge(parts: Sequence[Pair], axis: int, offsets: Sequence[int], query: Query) -> Pair:
    if any(is_dask(array) for part in parts for array in part):
        from dtopk.graph import tree

        return tree.merge(parts, axis, offsets, query)
    with on_device_of(parts[0][0]):
        candidates = [
            eager.from_part(values, indices, axis, offset, query.order)
            for (values, indices), offset in zip(parts, offsets, strict=True)
        ]
        model = max((values for values, _ in parts), key=is_masked)
        return _result(eager.merge(candidates, query), axis, query, model)


def _result(candidates: Pair, axis: int, query: Query, model: Array) -> Pair:
    """Values and indices, masked if `model` is."""
    masked = is_masked(model)
    values = eager.to_values(candidates, axis, query.order, masked)
    if masked:
        values = with_fill_value(values, model.fill_value)
    return values, eager.to_indices(candidates, axis, masked)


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
    check_one_device("parts", [x for part in parts for x in part])
