"""`kth`, `topk_mask` and `quantile`, for every kind of array."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array, TopK, is_dask, is_masked
from dtopk.core import checks, names, quantiles, requests
from dtopk.core.categories import as_categories, rankable, refuse_magnitudes
from dtopk.core.containers import lazily, settled
from dtopk.core.operands import bools
from dtopk.core.quantiles import Shares
from dtopk.core.ranks import Threshold
from dtopk.cpu.loading import load
from dtopk.frameworks import is_jax, is_tensor, jax_for, torch_for, untraced
from dtopk.frameworks.borrowing import Bridge
from dtopk.frameworks.bridges import bridge_for
from dtopk.reductions.statistics import Cut, Kth, Operand, Quantile, empty_mask

_GRAPHS = "dtopk.graph.statistics"


class _Arrays(NamedTuple):
    """What a call ranks: the values of a mapping, or one array."""

    xs: list[Any]
    wheres: list[Any]
    axis: checks.Axis


def kth(
    x: Any,
    k: int,
    axis: checks.Axis = -1,
    *,
    largest: bool = True,
    nan: str = "last",
    where: Any = None,
    by_magnitude: bool = False,
) -> TopK:
    """Returns the value and the index of the `k`-th best entry, the last one of `topk(x, k)`.

    Args:
        x: A dense array. With `axis=None` it may be a mapping of arrays of one dtype, which are
            ranked as if flattened and concatenated.
        k: The rank, counted from 1.
        where: As in `topk`, or a mapping with the keys of `x`. A row with fewer than `k` entries
            left gives padding.

    The other arguments are as in `topk`. The result has the shape of `x` without `axis`.

    Raises:
        TypeError: A dtype cannot be ranked, or an argument is of the wrong type.
        ValueError: `k` or `axis` is out of range, or a mapping is empty.

    Example:
        >>> import dtopk
        >>> dtopk.kth([[1, 5, 3], [7, 8, 9]], 2).values.tolist()
        [3, 8]
    """
    request, arrays = _threshold(k, largest, nan, by_magnitude), _arrays_of(x, where, axis)
    if request.k < 1:
        raise ValueError(f"k counts from 1, got k={k}")
    framework = _framework_for(arrays)
    return TopK(*framework.kth(*arrays, request)) if framework else _kth(arrays, request)


def topk_mask(
    x: Any,
    k: int,
    axis: checks.Axis = -1,
    *,
    largest: bool = True,
    nan: str = "last",
    where: Any = None,
    by_magnitude: bool = False,
) -> Any:
    """Returns bools that are true exactly at the indices of `topk(x, k)`.

    The arguments are as in `kth`, but `k` may be 0. The result has the shape and chunks of `x`. For
    a mapping, it is a dict with the same keys.

    Raises:
        TypeError: A dtype cannot be ranked, or an argument is of the wrong type.
        ValueError: `k` or `axis` is out of range, or a mapping is empty.

    Example:
        >>> import dtopk
        >>> masks = dtopk.topk_mask({"a": [1, -5], "b": [3, 3]}, 2, None, by_magnitude=True)
        >>> masks["a"].tolist(), masks["b"].tolist()
        ([False, True], [True, False])
    """
    request, arrays = _threshold(k, largest, nan, by_magnitude), _arrays_of(x, where, axis)
    framework = _framework_for(arrays)
    masks = framework.topk_mask(*arrays, request) if framework else _topk_mask(arrays, request)
    return dict(zip(x, masks, strict=True)) if isinstance(x, Mapping) else masks[0]


def quantile(
    x: Any,
    q: Any,
    axis: checks.Axis = -1,
    *,
    method: str = "linear",
    skipna: bool = True,
    where: Any = None,
) -> Any:
    """Computes exact quantiles along `axis`, as `numpy.nanquantile` defines them.

    Args:
        x, axis, where: As in `kth`. Masked entries are ignored.
        q: A number from 0 to 1, or an array of them. All share the same passes over `x`.
        method: Any method of `numpy.quantile`.
        skipna: True ignores NaN and NaT. With False, a row that has one gives NaN or NaT.

    Returns:
        An array with the axes of `q`, followed by the other axes of `x`. Integers give float64,
        16-bit floats give float32, and other dtypes are kept. The methods "lower", "higher",
        "nearest", "inverted_cdf" and "closest_observation" keep every dtype. An empty row gives NaN
        or NaT. If the dtype has neither, the row is masked, or holds the dtype's maximum in array
        types without masks.

    Raises:
        TypeError: A dtype cannot be ranked, or an argument is of the wrong type.
        ValueError: `q` or `axis` is out of range, `method` is unknown, or a mapping is empty.

    Example:
        >>> import dtopk
        >>> dtopk.quantile([[1, 5, 3, float("nan")], [7, 8, 9, 10]], [0.5, 1]).tolist()
        [[3.0, 8.5], [5.0, 10.0]]
    """
    flat, shape = _flattened(q)
    request, arrays = quantiles.shares(flat, method, skipna), _arrays_of(x, where, axis)
    if not (framework := _framework_for(arrays)):
        return _quantile(arrays, request, shape)
    values = framework.quantile(*arrays, request)
    return values.reshape((*shape, *values.shape[1:]))


def _threshold(k: Any, largest: Any, nan: Any, by_magnitude: Any) -> Threshold:
    exact = requests.exact(k, largest, True, nan, by_magnitude)
    return Threshold(exact.k, exact.largest, exact.nan, exact.by_magnitude)


def _flattened(q: Any) -> tuple[list[float], tuple[int, ...]]:
    """`torch.compile` can follow this for numbers and lists of them."""
    if type(q) in (int, float):
        return [float(q)], ()
    if isinstance(q, list | tuple) and all(type(share) in (int, float) for share in q):
        return [float(share) for share in q], (len(q),)
    return _flattened_array(q)


@untraced
def _flattened_array(q: Any) -> tuple[list[float], tuple[int, ...]]:
    if "Tracer" in type(q).__name__:
        raise TypeError("q must be known when a function is traced; pass it as a static argument")
    array = np.asarray(q.tolist() if hasattr(q, "tolist") else q)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"q must be a number or an array of numbers, got q={q!r}")
    return array.astype(np.float64).reshape(-1).tolist(), tuple(getattr(q, "shape", array.shape))


def _arrays_of(x: Any, where: Any, axis: checks.Axis) -> _Arrays:
    if not isinstance(x, Mapping):
        return _Arrays([x], [where], axis)
    if axis is not None:
        raise ValueError("the arrays of a mapping compete as one row; pass axis=None, or one array")
    keys: list[Hashable] = list(x)
    if not keys:
        raise ValueError("x is an empty mapping; it needs at least one array")
    if not isinstance(where, Mapping):
        return _Arrays([x[key] for key in keys], [where] * len(keys), None)
    if set(where) != set(keys):
        raise ValueError(f"where must have the keys of x, but {set(where) ^ set(keys)} differ")
    return _Arrays([x[key] for key in keys], [where[key] for key in keys], None)


def _framework_for(arrays: _Arrays) -> Any:
    """The module that answers for a framework's own arrays. Others have to be borrowed."""
    xs, wheres, _ = arrays
    if all(is_tensor(x) for x in xs) and torch_for(xs[0], *wheres):
        import dtopk.frameworks.torch.statistics as tensors

        return tensors
    if all(is_jax(x) for x in xs) and any(jax_for(x, *wheres) for x in xs):
        import dtopk.frameworks.jax.statistics as traced

        return traced
    return None


@contextmanager
def _borrowed(arrays: _Arrays) -> Iterator[tuple[Bridge, list[Operand], Array | None]]:
    """Also gives the categories whose codes the operands hold, if there are any."""
    xs, categories = zip(*map(rankable, arrays.xs), strict=True)
    if len(xs) > 1 and any(own is not None for own in categories):
        raise TypeError("ordered categories cannot compete with other arrays; pass their codes")
    with bridge_for(*xs) as bridge:
        operands = []
        for x, original, where in zip(xs, arrays.xs, arrays.wheres, strict=True):
            x = bridge.borrow(lazily(x, sized=where is not None))
            if where is not None:
                where = names.matched("where", where, names.axes_of(original))
                where = bools("where", bridge.borrow(lazily(where, sized=True)), x)
            operands.append(Operand(x, where))
        yield bridge, operands, categories[0]


def _is_lazy(operands: Sequence[Operand]) -> bool:
    return any(is_dask(array) for operand in operands for array in operand)


def _delivered(results: Sequence[Array], bridge: Bridge, arrays: _Arrays) -> list[Any]:
    """NumPy's own reductions give scalars too, where no axis is left."""
    wrapped = map(bridge.wrap, settled(results, *arrays.xs, *arrays.wheres))
    return [x[()] if type(x) is np.ndarray else x for x in wrapped]


@untraced
def _kth(arrays: _Arrays, request: Threshold) -> TopK:
    with _borrowed(arrays) as (bridge, operands, categories):
        refuse_magnitudes(categories, request)
        reduction = Kth.of(operands, arrays.axis, request)
        lazy = _is_lazy(operands)
        found = load(_GRAPHS).kth(reduction, operands) if lazy else reduction.run_joined(operands)
        return TopK(*_delivered(as_categories(TopK(*found), categories), bridge, arrays))


@untraced
def _topk_mask(arrays: _Arrays, request: Threshold) -> list[Any]:
    with _borrowed(arrays) as (bridge, operands, categories):
        refuse_magnitudes(categories, request)
        reduction = Cut.of(operands, arrays.axis, request)
        if _is_lazy(operands):
            masks = load(_GRAPHS).masks(reduction, operands)
        else:
            masks = [empty_mask(operand.x) for operand in operands]
            reduction.mark_joined(operands, masks)
        return list(map(bridge.wrap, settled(masks, *arrays.xs, *arrays.wheres)))


@untraced
def _quantile(arrays: _Arrays, request: Shares, shape: tuple[int, ...]) -> Any:
    with _borrowed(arrays) as (bridge, operands, categories):
        if categories is not None:
            raise TypeError("categories have no quantiles; pass their codes, or use dtopk.kth")
        reduction = Quantile.of(operands, arrays.axis, request)
        if _is_lazy(operands):
            values = load(_GRAPHS).quantile(reduction, operands, shape)
        else:
            (values,) = reduction.run_joined(operands)
            if is_masked(values) and any(map(is_jax, arrays.xs)):
                values = values.data  # an empty row has the dtype's maximum, as under `jax.jit`
            values = values.transpose(-1, *range(values.ndim - 1))
            values = values.reshape((*shape, *values.shape[1:]))
        return _delivered([values], bridge, arrays)[0]
