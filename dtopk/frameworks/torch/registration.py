"""What every operator in `torch.ops.dtopk` needs: its registration, and steps of `vmap` rules."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch._C._dynamo import eval_frame

from dtopk.frameworks.torch import gradients
from dtopk.frameworks.torch.gradients import Tensor

Dim: TypeAlias = int | None  # along which `vmap` maps an argument

_LIBRARY = torch.library.Library("dtopk", "DEF")


def hide_from_dynamo(function: Any) -> None:
    """Where `torch.compile` gives up on a frame, it still tries the functions which that calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def register(rules: Any) -> None:
    name = _LIBRARY.define(rules.schema, tags=torch.Tag.pt2_compliant_tag)
    operator = getattr(torch.ops.dtopk, name).default

    def mapped(info: Any, dims: Any, *arguments: Any) -> Any:
        result = rules.mapped(info.batch_size, dims, *arguments)
        return result, (0, 0) if isinstance(result, tuple) else 0

    hide_from_dynamo(rules.run)
    for device in "CPU", "CUDA":
        _LIBRARY.impl(name, rules.run, device)
    torch.library.register_fake(operator, rules.fake, lib=_LIBRARY)
    torch.library.register_vmap(operator, mapped, lib=_LIBRARY)
    if hasattr(rules, "tracked"):
        _LIBRARY.impl(name, _with_derivatives(operator, rules.tracked), "Autograd")


def _with_derivatives(operator: Any, tracked: Callable[..., Tensor]) -> Callable[..., Any]:
    """The kernel for autograd. What `register_autograd` makes would fail under `torch.func`."""

    def kernel(x: Any, *rest: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            values, indices = operator(x, *rest)
        # A compiled `jvp` enters forward mode without telling Python.
        transformed = torch._C._are_functorch_transforms_active() and values.is_floating_point()
        if transformed or any(map(gradients.is_tracked, x if isinstance(x, list) else [x])):
            values = tracked(values, indices, x, *rest)
        return values, indices

    hide_from_dynamo(kernel)
    return kernel


def in_front(x: Tensor, dim: Dim, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def broadcasting(limit: Tensor | None, dim: Dim, rank: int) -> Tensor | None:
    """`limit`, so that its mapped axis broadcasts to the first of `rank`."""
    if limit is None or dim is None:
        return limit
    limit = limit.movedim(dim, 0)
    return limit.reshape(limit.shape[0], *[1] * (rank - limit.ndim), *limit.shape[1:])
