"""`patch_dask` and `patch_torch`: have those libraries' own top-k run on dtopk."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

from dtopk import api, dispatch
from dtopk.arrays import Array, TopK, refuse_query_planning
from dtopk.core import checks, requests
from dtopk.core.order import is_supported
from dtopk.reductions.topk import RowRanking


def patch_dask() -> AbstractContextManager[object]:
    """Makes `x.topk(k)`, `x.argtopk(k)`, `da.topk` and `da.argtopk` run on dtopk.

    Dask's conventions remain: a negative `k` selects the smallest entries, NaN is largest, and `k`
    is clamped to the axis. Ties go to the lower index. `recall_target` and
    `reduction_input_size_override` select approximate top-k. Dtypes that dtopk cannot rank still
    use Dask's code.

    If Dask lacks `da.top_k(a, k, /, *, axis=-1, mode="largest", sorted=True)`, this adds it, and
    `numpy.top_k` dispatches to it. There NaN ranks last, as in NumPy.

    Returns:
        A context manager that undoes the patch.

    Raises:
        RuntimeError: Dask's `array.query-planning` is on.

    Example:
        >>> import dask.array as da, dtopk
        >>> with dtopk.patch_dask():
        ...     da.arange(10, chunks=3).topk(2).compute()
        array([9, 8])
    """
    import dask.array as da

    refuse_query_planning()
    undo = ExitStack()
    if not hasattr(da, "top_k"):
        vars(da)["top_k"] = _top_k
        undo.callback(vars(da).pop, "top_k", None)
    for name, field in ("topk", "values"), ("argtopk", "indices"):
        replacement = _replacement(getattr(da, name), field)
        for owner in da, da.reductions, da.Array:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
    return undo


def patch_torch() -> AbstractContextManager[object]:
    """Makes `torch.topk` and `Tensor.topk` run on dtopk wherever that is faster.

    They keep their return type, their gradients and the rule that NaN is largest. Where dtopk runs,
    ties go to the lower index.

    Returns:
        A context manager that undoes the patch.

    Raises:
        RuntimeError: PyTorch is older than 2.9.

    Example:
        >>> import dtopk, torch
        >>> with dtopk.patch_torch():
        ...     torch.arange(100_000).topk(2).indices
        tensor([99999, 99998])
    """
    from dtopk.frameworks.torch import patch

    return patch.apply()


def _top_k(
    a: Array, k: int, /, *, axis: checks.Axis = -1, mode: str = "largest", sorted: bool = True
) -> TopK:
    """The `k` largest or smallest entries along `axis`, and their indices, as lazy arrays."""
    import dask.array as da

    if mode not in ("largest", "smallest"):
        raise ValueError(f"mode must be 'largest' or 'smallest', got mode={mode!r}")
    return api.topk(da.asanyarray(a), k, axis, largest=mode == "largest", sorted=sorted)


def _replacement(original: Callable[..., Array], field: str) -> Callable[..., Array]:
    def function(
        a: Array,
        k: int,
        axis: checks.Axis = -1,
        split_every: Any = None,
        *,
        recall_target: float = 1.0,
        reduction_input_size_override: int = -1,
    ) -> Array:
        if not is_supported(a.dtype):
            return original(a, k, axis, split_every)
        result = _select(a, k, axis, split_every, recall_target, reduction_input_size_override)
        return getattr(result, field)

    function.__name__ = function.__qualname__ = original.__name__
    function.__doc__ = original.__doc__
    return function


def _select(
    x: Array, k: int, axis: checks.Axis, split_every: Any, recall_target: float, override: int
) -> TopK:
    axes, k = checks.axes(axis, x.ndim), checks.integer("k", k)
    n = math.prod(x.shape[a] for a in axes)
    count = n if n < abs(k) else abs(k)
    if isinstance(split_every, dict):  # Dask's way to give each axis its own fan-in
        split_every = math.prod(split_every.get(a, 2) for a in axes)
    if split_every is not None:
        split_every = max(2, checks.integer("split_every", split_every))
    request: requests.Request = requests.exact(count, k >= 0, True, "largest")
    if (recall_target, override) != (1, -1):
        request = requests.approximate(count, k >= 0, "largest", recall_target, True, override, 0)
    ranking = RowRanking.of(x, axes, request)
    clamped = replace(ranking, query=ranking.query._replace(clamped=True))
    return TopK(*dispatch.reduce(clamped, [x], checks.result_axis(axis, x.ndim), split_every))
