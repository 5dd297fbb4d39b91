"""Replaces PyTorch's kernels for `topk`. Gradients, `vmap` and compilers stand above those."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from dtopk.core.requests import Exact
from dtopk.cpu import threads
from dtopk.frameworks.torch import kernels
from dtopk.frameworks.torch.bridge import SIGNED
from dtopk.frameworks.torch.gradients import Tensor
from dtopk.frameworks.torch.registration import hide_from_dynamo
from dtopk.gpu.program import current_device

DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8}
DTYPES.update(SIGNED.values())
FEW_ON_THE_CPU = 8192  # entries, which PyTorch has ranked before a call from Python has begun
LEAD_ON_THE_CPU = 4  # one of our threads does the work of at least so many of PyTorch's
GRAIN = 32768  # entries for each of PyTorch's threads

_patch: list[Any] = []  # the library that holds the kernels, while they are in place


def apply() -> ExitStack:
    """Patches PyTorch unless it is patched already, and returns what undoes just that."""
    undo = ExitStack()
    if _patch:
        return undo
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(
            f"patch_torch needs PyTorch 2.9 or later, but this is {torch.__version__}"
        )
    has_gpu = torch.cuda.is_available() and current_device() is not None
    _patch.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device in ("CPU", "CUDA") if has_gpu else ("CPU",):
            original = torch.library.get_kernel("aten::topk", device)
            library.impl("topk", _replacement(original), device, with_keyset=True)
    undo.callback(lambda: _patch.pop()._destroy())
    return undo


def _replacement(original: Any) -> Callable[..., Any]:
    def topk(
        keys: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Any:
        shape = x.shape
        valid = -len(shape) <= dim < len(shape) and 0 < k <= shape[dim]
        # On a GPU the smallest calls are level with PyTorch's, and all others are ahead.
        if not (valid and x.dtype in DTYPES and (x.is_cuda or _gains_on_the_cpu(x, shape[dim]))):
            return original.call_boxed(keys, x, k, dim, largest, sorted)
        request = Exact(k, largest, sorted, "largest")
        if dim in (-1, len(shape) - 1):
            return kernels.select(x, request)
        result = kernels.select(x.movedim(dim, -1), request, dim % len(shape))
        return tuple(kernels.ranks_at(a, dim) for a in result)

    hide_from_dynamo(topk)
    return topk


def _gains_on_the_cpu(x: Tensor, n: int) -> bool:
    size = x.numel()
    if size < FEW_ON_THE_CPU:
        return False
    theirs = min(torch.get_num_threads(), size // n, size // GRAIN)
    return bool(theirs <= LEAD_ON_THE_CPU * threads.count_for(size * x.element_size()))
