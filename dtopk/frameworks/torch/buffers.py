"""`dtopk.frameworks.buffers` for tensors."""

from typing import Any

import numpy as np
import torch

from dtopk.arrays import Array, TopK
from dtopk.frameworks import buffers
from dtopk.frameworks.torch import gradients
from dtopk.frameworks.torch.bridge import (
    TorchBridge,
    as_numpy,
    check_dense,
    numpy_dtype,
    ordinal_of,
    torch_dtype,
)
from dtopk.frameworks.torch.gradients import Tensor
from dtopk.frameworks.torch.kernels import BOUNDS


def describe(x: Tensor) -> buffers.Buffer:
    check_dense(x)
    plain = x.is_contiguous() and not x.is_neg()
    return buffers.Buffer(ordinal_of(x.device), x.data_ptr(), numpy_dtype(x.dtype), plain)


address_of = torch.Tensor.data_ptr


def on_host(x: Tensor) -> Array:
    return as_numpy(x.detach())


def empty(like: Tensor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    return like.new_empty(shape, dtype=torch_dtype(dtype))


def bounds(name: str, value: Any, x: Tensor) -> Tensor:
    fits = torch.is_tensor(value) and value.dtype in BOUNDS and value.shape == x.shape[:-1]
    if fits and value.device == x.device:
        return value.contiguous()
    with TorchBridge([x]) as bridge:
        value = bridge.borrow(value.to(x.device) if torch.is_tensor(value) else value)
        return bridge.wrap(buffers.bounds(name, value, bridge.borrow(x)))


def on_gpu(ordinal: int) -> Any:
    return torch.cuda.device(ordinal)  # which also leaves an unused GPU without a context


def current_stream(x: Tensor) -> int:
    handle: int = torch._C._cuda_getCurrentRawStream(x.get_device())
    return handle


def on_stream(handle: int) -> Any:
    cuda = torch.cuda
    return cuda.stream(cuda.ExternalStream(handle) if handle else cuda.default_stream())


def finished(result: TopK, x: Tensor) -> TopK:
    if not gradients.is_tracked(x):
        return result
    return TopK(gradients.selected(result.values, result.indices, x, -1), result.indices)
