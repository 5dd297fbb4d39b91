"""Tensors as NumPy or CuPy arrays."""

from functools import cache
from typing import Any, Self

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
import torch

from dtopk.arrays import Array, is_cupy, is_dask
from dtopk.frameworks import buffers
from dtopk.frameworks.borrowing import ForeignBridge, load_cupy
from dtopk.frameworks.torch import gradients
from dtopk.frameworks.torch.gradients import Tensor, is_tracked

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NUMPYS_OWN = torch.float16, torch.float32, torch.float64


class TorchBridge(ForeignBridge):
    """Has CuPy work on PyTorch's current stream, and in PyTorch's memory.

    So neither side waits for the other, and what a CUDA graph captures stays in that graph's pool.
    """

    gradients = gradients

    def __enter__(self) -> Self:
        super().__enter__()
        if self.gpu() is not None:
            cuda = load_cupy().cuda
            stream = torch.cuda.current_stream(self.device).cuda_stream
            self.entered.enter_context(buffers.on_stream(stream))
            self.entered.enter_context(cuda.using_allocator(self._allocate))
        return self

    def tracks(self, *inputs: Any) -> bool:
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        return any(map(is_tracked, tensors)) and not any(map(is_dask, inputs))

    def device_of(self, x: Tensor) -> Any:
        ordinal_of(x.device)
        check_dense(x)
        return x.device

    def gpu(self) -> int | None:
        return ordinal_of(self.device)

    def view(self, x: Tensor) -> Array:
        if torch._C._functorch.is_functorch_wrapped_tensor(x):
            raise TypeError("this function does not work under torch.func or torch.vmap")
        x = x.detach().resolve_conj().resolve_neg()
        return _as_cupy(x) if x.is_cuda else as_numpy(x)

    def copy_out(self, result: Array) -> Tensor:
        dtype = torch_dtype(result.dtype)
        tensor = torch.empty(result.shape, dtype=dtype, device=self.device)
        target = self.view(tensor)
        if dtype.is_floating_point:  # CuPy does not know them all
            target, result = (a.view(f"i{result.itemsize}") for a in (target, result))
        if is_cupy(result) != is_cupy(target):
            result = result.get() if is_cupy(result) else load_cupy().asarray(result)
        target[...] = result
        return tensor

    def _allocate(self, size: int) -> Any:
        return _memory_of(torch.empty(size, dtype=torch.uint8, device=self.device))


def check_dense(x: Tensor) -> None:
    if x.layout is not torch.strided:
        raise TypeError(f"dtopk takes dense tensors, but got one of layout {x.layout}")


def ordinal_of(device: Any) -> int | None:
    """The number of a GPU, or None for the CPU."""
    if device.type not in ("cpu", "cuda"):
        raise TypeError(f"dtopk runs on the CPU and on CUDA, but got a tensor on {device}")
    return device.index if device.type == "cuda" else None


@cache
def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


@cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)  # NumPy takes microseconds to find that name


def as_numpy(x: Tensor) -> Array:
    """A view of a tensor on the CPU that has no gradient."""
    dtype = x.dtype
    if dtype.is_floating_point and dtype not in _NUMPYS_OWN:
        return x.view(SIGNED[dtype.itemsize]).numpy().view(numpy_dtype(dtype))
    return x.numpy()


def _as_cupy(x: Tensor) -> Array:
    """By address. DLPack would order two streams that are one, and refuses the per-thread one."""
    cupy, dtype = load_cupy(), numpy_dtype(x.dtype)
    if not x.numel():
        return cupy.ndarray(x.shape, dtype)
    strides = tuple(step * dtype.itemsize for step in x.stride())
    return cupy.ndarray(x.shape, dtype, _memory_of(x), strides)


def _memory_of(x: Tensor) -> Any:
    cuda, storage = load_cupy().cuda, x.untyped_storage()
    memory = cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), x, x.device.index)
    return cuda.MemoryPointer(memory, x.storage_offset() * x.element_size())
