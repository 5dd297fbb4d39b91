"""`kth`, `topk_mask` and `quantile` on tensors. `torch.compile` traces this, down to the operators.

Each takes a list of tensors, which make one row if there are several, and a `where` for each.
"""

from collections.abc import Sequence
from typing import Any

from dtopk.core import checks
from dtopk.core.quantiles import Shares
from dtopk.core.ranks import Threshold
from dtopk.frameworks.torch import (
    beside,
    gradients,
    is_plain,
    registered,
    rows_of,
    statistic_kernels,
)
from dtopk.frameworks.torch.gradients import Tensor


def kth(xs: list[Tensor], wheres: list[Any], axis: checks.Axis, request: Threshold) -> list[Tensor]:
    values, indices = _call("kth", xs, wheres, axis, *request)
    if _is_tracked(xs):
        values = _fetched(xs, axis, indices[..., None], values[..., None])[..., 0]
    return [values, indices]


def topk_mask(
    xs: list[Tensor], wheres: list[Any], axis: checks.Axis, request: Threshold
) -> list[Tensor]:
    return _call("topk_mask", xs, wheres, axis, *request)


def quantile(xs: list[Tensor], wheres: list[Any], axis: checks.Axis, request: Shares) -> Tensor:
    """The quantiles are along the first axis."""
    q, method, skipna = request
    values, *trace = _call("quantile", xs, wheres, axis, list(q), method, skipna, _is_tracked(xs))
    if trace:
        positions, weights = trace
        pairs = _fetched(xs, axis, positions, xs[0].new_zeros(())).to(values.dtype)
        # Zeros that have the derivatives of the entries. To subtract them keeps even a -0.0.
        zeros = (pairs.detach() - pairs).where(pairs.isfinite(), 0)
        weights = weights.to(values.dtype)
        blend = zeros[..., 0::2] * (1 - weights) + zeros[..., 1::2] * weights
        values = (values - blend).where(~values.isnan(), values)
    return values.movedim(-1, 0).contiguous()


def _call(
    name: str, xs: list[Tensor], wheres: list[Any], axis: checks.Axis, *options: Any
) -> list[Tensor]:
    """Axes count from the end, so that `vmap` can put its own in front."""
    axes = [a - xs[0].ndim for a in checks.axes(axis, xs[0].ndim)]
    wheres = [beside(x, where, "where") for x, where in zip(xs, wheres, strict=True)]
    are_plain = all(a is None or is_plain(a) for a in (*xs, *wheres))
    functions = statistic_kernels if are_plain else registered()
    return list(getattr(functions, name)([x.detach() for x in xs], wheres, axes, *options))


def _is_tracked(xs: Sequence[Tensor]) -> bool:
    return xs[0].is_floating_point() and any(gradients.is_tracked(x) for x in xs)


def _fetched(xs: Sequence[Tensor], axis: checks.Axis, positions: Tensor, fill: Tensor) -> Tensor:
    """The entries at `positions` of the row, and `fill` for padding."""
    found, start = fill.expand(positions.shape), 0
    for x in xs:
        rows = rows_of(x, checks.axes(axis, x.ndim))
        inside = (positions >= start) & (positions < start + rows.shape[-1])
        found = gradients.selected(found, (positions - start).where(inside, -1), rows, -1)
        start += rows.shape[-1]
    return found
