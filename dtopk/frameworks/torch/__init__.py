"""The calls on tensors. `torch.compile` traces this file, down to the operators.

A plain call goes straight to a kernel, since PyTorch's dispatcher would double its cost.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dtopk.arrays import TopK
from dtopk.core import checks, operands
from dtopk.core.missing import filled
from dtopk.core.query import Within
from dtopk.core.requests import Exact, Normalised, Request
from dtopk.core.take import check_take
from dtopk.frameworks.kinds import is_jax
from dtopk.frameworks.torch import gradients, kernels
from dtopk.frameworks.torch.bridge import SIGNED, TorchBridge, numpy_dtype
from dtopk.frameworks.torch.gradients import Tensor

_PLAIN = torch.Tensor, torch.nn.Parameter


def takes(*others: Any) -> bool:
    """Whether the other arguments can become tensors, which a Dask array must not."""
    arrays = [a for a in others if not isinstance(a, int | torch.SymInt)]
    return not any(hasattr(a, "dask") or is_jax(a) for a in arrays)


def select(x: Tensor, axis: checks.Axis, request: Request, within: Within | None) -> TopK:
    if within is not None:
        within = Within(
            *[beside(x, a, name) for name, a in zip(Within._fields, within, strict=True)]
        )
    if type(axis) is int and axis == -1 and x.ndim:
        return _select_in_rows(x, request, within)
    axes, result_axis = checks.axes(axis, x.ndim), checks.result_axis(axis, x.ndim)
    if within is not None and within.where is not None:
        operands.check_broadcasts("where", within.where, x.shape, "the shape of x")
        within = Within(within.starts, within.lengths, rows_of(within.where.expand(x.shape), axes))
    rows = rows_of(x, axes)
    if within is None and is_plain(x) and not gradients.is_tracked(x):
        result = kernels.select(rows, request, result_axis % rows.ndim)
    else:
        result = _select_in_rows(rows, request, within)
    if all(is_plain(a) and not gradients.is_tracked(a) for a in result):
        return TopK(*[kernels.ranks_at(a, result_axis) for a in result])
    return TopK(*[a.movedim(-1, result_axis).contiguous() for a in result])


def group_topk(
    x: Tensor, groups: Any, offsets: Any, num_groups: int | None, axis: int, request: Exact
) -> TopK:
    members = beside(x, groups, "groups"), beside(x, offsets, "offsets")
    grouping = *members, num_groups, _from_the_end(axis, x)
    if not is_plain(x):
        return TopK(*registered().group_topk(x, *grouping, *request[:4]))
    values, indices = kernels.group_topk(x, *grouping, request)
    if gradients.is_tracked(x):
        values = gradients.grouped(values, indices, x, grouping[-1])
    return TopK(values, indices)


def merge(
    parts: Sequence[Any], offsets: Sequence[int], axis: int, k: int, largest: bool, nan: str
) -> TopK:
    model = [a for part in parts for a in part if isinstance(a, torch.Tensor)][0]  # noqa: RUF015
    pool = [_as_tensor(model, values) for values, _ in parts]
    known = [_as_tensor(model, indices, "indices") for _, indices in parts]
    arguments = pool, known, offsets, _from_the_end(axis, pool[0])
    if not all(is_plain(a) for a in pool + known):
        return TopK(*registered().merge(*arguments, k, largest, nan))
    values, indices = kernels.merge(*arguments, k, largest, nan)
    if any(map(gradients.is_tracked, pool)):
        values = gradients.merged(values, indices, *arguments)
    return TopK(values, indices)


def take_along_axis(x: Tensor, indices: Any, axis: checks.Axis, fill_value: Any) -> Tensor:
    axes, result_axis = checks.axes(axis, x.ndim), checks.result_axis(axis, x.ndim)
    rows, fills = rows_of(x, axes), fill_value is not ...
    indices = beside(x, indices, "indices" if fills else None)
    if not torch.compiler.is_compiling():
        _check_take(x, indices, axis, fill_value)
    positions = (kernels if is_plain(x) and is_plain(indices) else registered()).positions(
        indices.movedim(result_axis, -1), rows.shape[-1], fills
    )
    sizes = zip(rows.shape[:-1], positions.shape[:-1], strict=True)
    batch = [theirs if ours == 1 else ours for ours, theirs in sizes]
    if fills and rows.shape[-1] == 0:  # then all is padding
        rows = rows.new_zeros([*batch, 1])
    rows, positions = rows.expand(*batch, -1), positions.expand(*batch, -1)
    fill = None
    if fills:
        fill = fill_value.to(x) if torch.is_tensor(fill_value) else x.new_full((), fill_value)
    return _fetch(rows, positions, fill).movedim(-1, result_axis).contiguous()


def _select_in_rows(x: Tensor, request: Any, within: Within | None) -> TopK:
    if not is_plain(x) or not (within is None or all(a is None or is_plain(a) for a in within)):
        if isinstance(request, Exact):
            return TopK(*registered().topk(x, *(within or Within()), *request))
        if isinstance(request, Normalised):
            return TopK(*registered().topk_logprobs(x, *request))
        *options, seed, mapped_axes = request
        signed_seed = seed - (1 << 64) if seed >= 1 << 63 else seed
        return TopK(*registered().approx_topk(x, *options, signed_seed, mapped_axes))
    if within is None:
        result = kernels.select(x, request)
    else:
        result = kernels.select_within(x, request, within)
    if not gradients.is_tracked(x):
        return result
    if isinstance(request, Normalised):
        return TopK(gradients.normalised(*result, x, request.temperature), result.indices)
    padded = within is not None or not isinstance(request, Exact)
    return TopK(gradients.selected(*result, x, -1, padded), result.indices)


def is_plain(x: Tensor) -> bool:
    """Whether `x` has memory of its own, and no compiler, transform or mode is watching."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._get_tracing_state()
    )


def registered() -> Any:
    import dtopk.frameworks.torch.operators  # noqa: F401 (registers them)

    return torch.ops.dtopk


def rows_of(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` with `axes` joined into a last axis."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return x.permute((*kept, *axes)).flatten(len(kept)) if axes else x[..., None]


def _from_the_end(axis: int, x: Tensor) -> int:
    return checks.axes(checks.integer("axis", axis), x.ndim)[0] - int(x.ndim)


def beside(x: Tensor, operand: Any, name: str | None) -> Tensor | None:
    """`operand` as a tensor on the device of `x`."""
    return None if operand is None else _as_tensor(x, operand, name).to(x.device)


def _as_tensor(x: Tensor, operand: Any, name: str | None = None) -> Tensor:
    """`name` is that of the argument, if its missing entries have a meaning."""
    if isinstance(operand, torch.Tensor):
        return operand
    if isinstance(operand, int | torch.SymInt):  # a CUDA graph can capture this, but not a copy
        return torch.full((), operand, device=x.device)
    if torch.compiler.is_compiling():
        return torch.as_tensor(operand, device=x.device)
    with TorchBridge([x]) as bridge:
        return bridge.adopt(filled(name, bridge.borrow(operand)) if name else operand)


def _fetch(rows: Tensor, positions: Tensor, fill: Tensor | None) -> Tensor:
    if not rows.dtype.is_signed and rows.element_size() > 1:  # which `gather` does not know
        signed = SIGNED[rows.element_size()]
        fill = fill if fill is None else fill.view(signed)
        return _fetch(rows.view(signed), positions, fill).view(rows.dtype)
    if fill is None:
        return rows.gather(-1, positions)
    return rows.gather(-1, positions.clamp(min=0)).where(positions >= 0, fill)


def _check_take(x: Tensor, indices: Tensor, axis: checks.Axis, fill_value: Any) -> None:
    if fill_value is np.ma.masked:
        raise TypeError("fill_value is masked, but tensors have no mask")
    x, indices = (
        np.broadcast_to(np.empty((), numpy_dtype(a.dtype)), a.shape) for a in (x, indices)
    )
    check_take(x, indices, axis, ... if torch.is_tensor(fill_value) else fill_value)
