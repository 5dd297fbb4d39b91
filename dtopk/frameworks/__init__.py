"""PyTorch and JAX. Neither is imported before the caller has done so.

`torch.compile` traces these functions, and the entry points that call them.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from dtopk.cpu.loading import load
from dtopk.frameworks.kinds import is_jax, is_tensor

__all__ = ["buffers_for", "is_jax", "is_tensor", "jax_for", "torch_for", "untraced"]

Function = TypeVar("Function", bound=Callable[..., Any])


def torch_for(x: Any, *others: Any) -> Any:
    """`dtopk.frameworks.torch`, if that answers for these arrays. Others have to be borrowed."""
    if not is_tensor(x):
        return None
    import dtopk.frameworks.torch as framework

    return framework if not others or framework.takes(*others) else None


def jax_for(x: Any, *limits: Any) -> Any:
    """As `torch_for`."""
    if not is_jax(x):
        return None
    import dtopk.frameworks.jax as framework

    return framework if framework.takes(x, *limits) else None


def buffers_for(x: Any) -> Any:
    """`dtopk.frameworks.buffers`, or for a tensor its twin."""
    return load("dtopk.frameworks.torch.buffers" if is_tensor(x) else "dtopk.frameworks.buffers")


def untraced(function: Function) -> Function:
    """Has `torch.compile` call `function` between two graphs, instead of looking into it."""
    disabled: list[Any] = []

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **named)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*arguments, **named)

    return cast(Function, call)
