"""Top-k as XLA and JAX spell it, with their total order of floats and their int32 indices."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtopk import api, dispatch
from dtopk.arrays import Array, TopK, is_cupy, is_dask, namespace, on_device_of
from dtopk.core import checks, requests
from dtopk.core.boxes import as_rows_shape
from dtopk.core.containers import lazily, settled
from dtopk.core.operands import check_one_device
from dtopk.core.order import order_for
from dtopk.core.query import Query
from dtopk.core.windows import Windows, output_size
from dtopk.frameworks import is_tensor
from dtopk.frameworks.bridges import bridge_for, is_foreign
from dtopk.local.comparator import Comparator, ComparatorQuery, concatenate
from dtopk.reductions.base import Output
from dtopk.reductions.comparator import Comparison
from dtopk.reductions.ranking import fill_value_of
from dtopk.reductions.topk import RowRanking

__all__ = [
    "approx_max_k",
    "approx_min_k",
    "approx_top_k",
    "approx_top_k_fallback",
    "approx_top_k_reduction_output_size",
    "top_k",
]


def top_k(operand: Any, k: int, axis: int = -1) -> TopK:
    """Equals `jax.lax.top_k` bit for bit.

    Throughout `dtopk.xla`, indices are int32 if the row is known to be short enough.

    Raises:
        TypeError: The dtype cannot be ranked, or an argument is of the wrong type.
        ValueError: `k`, the axis or an option is out of range.

    Example:
        >>> dtopk.xla.top_k([1.0, 3.0, 2.0], 2).indices
        array([1, 2], dtype=int32)
    """
    axis = checks.integer("axis", axis)
    return _narrowed(api.topk(operand, k, axis, nan="total"), np.shape(operand)[axis])


def approx_max_k(
    operand: Any,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> TopK:
    """Works like `jax.lax.approx_max_k`. The options are as in `dtopk.approx_topk`.

    Raises:
        TypeError: The dtype cannot be ranked, or an argument is of the wrong type.
        ValueError: `k`, the axis or an option is out of range.

    Example:
        >>> dtopk.xla.approx_max_k([1.0, 3.0, 2.0], 2).values
        array([3., 2.])
    """
    options = recall_target, reduction_input_size_override, aggregate_to_topk
    return _approx_k(operand, k, reduction_dimension, *options, largest=True)


def approx_min_k(
    operand: Any,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> TopK:
    """Works like `approx_max_k`, for the smallest entries.

    Raises:
        TypeError: The dtype cannot be ranked, or an argument is of the wrong type.
        ValueError: `k`, the axis or an option is out of range.

    Example:
        >>> dtopk.xla.approx_min_k([1.0, 3.0, 2.0], 2).values
        array([1., 2.])
    """
    options = recall_target, reduction_input_size_override, aggregate_to_topk
    return _approx_k(operand, k, reduction_dimension, *options, largest=False)


def approx_top_k(
    operands: Sequence[Any],
    init_values: Sequence[Any],
    top_k: int,
    reduction_dim: int,
    comparator: str | Comparator,
    recall_target: float = 0.9,
    aggregate_to_topk: bool = True,
    reduction_input_size_override: int = -1,
) -> tuple[Array, ...]:
    """Runs XLA's `ApproxTopK`, and returns each operand at the winning positions.

    Args:
        operands: Arrays of one shape and any dtypes.
        init_values: For each operand, the value of an empty window.
        comparator: "gt" or "lt" on the first operand, or an elementwise function `(a0, b0, a1, b1,
            ...)` that is true where a beats b. The function receives NumPy or CuPy arrays. Ties go
            to the lower position.

    The other options are as in `dtopk.approx_topk`.

    Raises:
        TypeError: The comparator cannot rank these operands.
        ValueError: Shapes or counts disagree, or an option is out of range.

    Example:
        >>> dtopk.xla.approx_top_k([[0.5, 0.9, 0.1], [7, 8, 9]], [0.0, -1], 2, 0, "gt")
        (array([0.9, 0.5]), array([8, 7]))
    """
    options = recall_target, aggregate_to_topk, reduction_input_size_override
    return _reduce(operands, init_values, top_k, reduction_dim, comparator, options, exact=False)


def approx_top_k_fallback(
    operands: Sequence[Any],
    init_values: Sequence[Any],
    top_k: int,
    reduction_dim: int,
    comparator: str | Comparator,
    recall_target: float = 0.9,
    aggregate_to_topk: bool = True,
    reduction_input_size_override: int = -1,
) -> tuple[Array, ...]:
    """Returns the exact best entries, sorted, in the shapes that `approx_top_k` returns.

    Raises:
        TypeError: The comparator cannot rank these operands.
        ValueError: Shapes or counts disagree, or an option is out of range.

    Example:
        >>> dtopk.xla.approx_top_k_fallback([[0.5, 0.9, 0.1]], [1.0], 1, 0, "lt")
        (array([0.1]),)
    """
    options = recall_target, aggregate_to_topk, reduction_input_size_override
    return _reduce(operands, init_values, top_k, reduction_dim, comparator, options, exact=True)


def approx_top_k_reduction_output_size(
    input_size: int,
    rank: int,
    top_k: int,
    recall_target: float,
    aggregate_to_topk: bool = True,
    input_size_override: int = -1,
) -> tuple[int, int]:
    """Returns the length of the axis that `approx_top_k` produces, and the log2 of the reduction.

    `rank` is the number of axes. When aggregating, the result is `(top_k, -1)`.

    Raises:
        ValueError: A size or `recall_target` is out of range.

    Example:
        >>> dtopk.xla.approx_top_k_reduction_output_size(100_000, 2, 100, 0.95, False)
        (3200, 5)
    """
    return output_size(
        checks.integer("input_size", input_size, minimum=0),
        checks.integer("rank", rank, minimum=1),
        checks.integer("top_k", top_k, minimum=0),
        recall_target,
        checks.flag("aggregate_to_topk", aggregate_to_topk),
        checks.integer("input_size_override", input_size_override),
    )


def _approx_k(
    x: Any, k: int, axis: int, recall_target: float, override: int, aggregate: bool, largest: bool
) -> TopK:
    result = api.approx_topk(
        x,
        k,
        checks.integer("reduction_dimension", axis),
        largest=largest,
        recall_target=recall_target,
        aggregate_to_topk=aggregate,
        reduction_input_size_override=override,
        nan="total",
    )
    return _narrowed(result, np.shape(x)[axis])


def _narrowed(result: TopK, n: float) -> TopK:
    """`result` with int32 indices, if its row is known to be short enough."""
    if hasattr(n, "dask") or not n <= 1 << 31:  # the length of a Dask table is lazy
        return result
    values, indices = result
    return TopK(values, indices.int() if is_tensor(indices) else indices.astype(np.int32))


def _reduce(
    operands: Sequence[Any],
    init_values: Sequence[Any],
    k: int,
    axis: int,
    comparator: str | Comparator,
    options: tuple[float, bool, int],
    exact: bool,
) -> tuple[Array, ...]:
    _check_arguments(operands, init_values, comparator)
    with bridge_for(*operands) as bridge, on_device_of(operands[0]):
        arrays = [bridge.borrow(lazily(x, sized=True)) for x in operands]
        _check_alike(arrays)
        inits = [_init_value(value, x.dtype) for value, x in zip(init_values, arrays, strict=True)]
        (axis,) = checks.axes(checks.integer("reduction_dim", axis), arrays[0].ndim)
        request = requests.approximate(checks.integer("top_k", k), True, "total", *options, 0)
        # Only the counts are wanted of this query, since the operands may have any dtype.
        query = request.query(as_rows_shape(arrays[0].shape, [axis]), np.dtype(bool))
        length, wanted, windows = query.length, query.k, query.windows
        # Only windows past the end of the row are empty, so they can be added afterwards.
        filled = min(length, arrays[0].shape[axis])
        if exact:
            wanted, windows = filled, None
        elif windows and wanted is None:
            windows = Windows(filled, windows.seed)

        indices, *results = _winners(arrays, axis, comparator, wanted, windows, filled)
        results = list(settled(results, *operands))
        for number, (x, init) in enumerate(zip(operands, inits, strict=True)):
            results[number] = bridge.wrap(_extended(results[number], axis, length, init))
            if bridge.tracks(x, results[number]):
                padded = bridge.wrap(_extended(indices, axis, length, np.array(-1, np.int64)))
                results[number] = bridge.gradients.selected(results[number], padded, x, axis)
        return tuple(results)


def _winners(
    arrays: Sequence[Array],
    axis: int,
    comparator: str | Comparator,
    k: int | None,
    windows: Windows | None,
    length: int,
) -> Sequence[Array]:
    """The winners' indices, and then each operand there."""
    if not isinstance(comparator, str):
        operands = tuple(
            Output(f"operand-{number}", x.dtype, is_masked=fill_value_of(x) is not None)
            for number, x in enumerate(arrays)
        )
        comparison = Comparison((axis,), ComparatorQuery(comparator, k, windows), operands, length)
        return dispatch.reduce(comparison, arrays, axis)
    first, *others = arrays
    if any(map(is_dask, others)):
        first = sys.modules["dask.array"].asanyarray(first)
    query = Query(order_for(first.dtype, comparator == "gt", "total"), k, windows=windows)
    ranking = RowRanking((axis,), query, fill_value=fill_value_of(first))
    values, indices = dispatch.reduce(ranking, [first], axis)
    return indices, values, *(dispatch.take(x, indices, axis, ...) for x in others)


def _extended(x: Array, axis: int, length: int, init: Array) -> Array:
    """`x`, filled up to `length` along `axis` with `init`."""
    if x.shape[axis] == length:
        return x
    if is_dask(x):
        chunks = (*x.chunks[:axis], (length,), *x.chunks[axis + 1 :])
        x = x.rechunk({axis: -1})
        return x.map_blocks(_extended, axis, length, init, chunks=chunks, meta=x._meta)
    shape = (*x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :])
    return concatenate([x, namespace(x).asarray(np.full(shape, init))], axis)


def _init_value(value: Any, dtype: np.dtype[Any]) -> Array:
    if np.ndim(value):
        raise ValueError(f"init_values must be scalars, got one of shape {np.shape(value)}")
    try:
        return np.array(value.item() if is_cupy(value) or is_foreign(value) else value, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"init value {value!r} does not fit its operand's {dtype}") from error


def _check_arguments(operands: object, init_values: object, comparator: object) -> None:
    if not isinstance(operands, Sequence) or not isinstance(init_values, Sequence):
        raise TypeError(
            "operands and init_values must be lists or tuples, got "
            f"{type(operands).__name__} and {type(init_values).__name__}"
        )
    if not operands or len(operands) != len(init_values):
        raise ValueError(
            "there must be at least one operand, and one init value for each, got "
            f"{len(operands)} operands and init_values={init_values!r}"
        )
    if not callable(comparator) and comparator not in ("gt", "lt"):
        raise ValueError(f"comparator must be 'gt', 'lt' or a function, got {comparator=}")


def _check_alike(arrays: Sequence[Array]) -> None:
    shapes = [x.shape for x in arrays]
    if len({tuple(None if math.isnan(size) else size for size in shape) for shape in shapes}) > 1:
        raise ValueError(f"operands must have one shape, got {', '.join(map(str, shapes))}")
    check_one_device("operands", arrays)
