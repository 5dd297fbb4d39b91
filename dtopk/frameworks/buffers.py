"""What `SelectK` needs of the caller's NumPy or CuPy arrays. `torch.buffers` is its twin."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from dtopk import cuda_driver
from dtopk.arrays import Array, TopK, is_cupy, is_masked, namespace
from dtopk.core import operands
from dtopk.frameworks.borrowing import load_cupy
from dtopk.local.rows import as_integers


class Buffer(NamedTuple):
    ordinal: int | None  # of its GPU
    address: int
    dtype: np.dtype[Any]
    contiguous: bool
    writeable: bool = True


def describe(x: Any) -> Buffer | None:
    """None says that `x` is no plain array."""
    if is_cupy(x):
        return Buffer(x.data.device_id, x.data.ptr, x.dtype, x.flags.c_contiguous)
    if isinstance(x, np.ndarray) and not is_masked(x):
        return Buffer(None, x.ctypes.data, x.dtype, x.flags.c_contiguous, x.flags.writeable)
    return None


def address_of(x: Array) -> int:
    address: int = x.data.ptr
    return address


def on_host(x: Array) -> Array:
    """An array on the CPU as NumPy's."""
    return x


def empty(like: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return namespace(like).ndarray(shape, dtype)


def bounds(name: str, value: Any, x: Array) -> Array:
    """`value` as one int32 or int64 for each row of `x`, contiguous and on its device."""
    value = operands.integers(name, value, x)
    operands.check_broadcasts(name, value, x.shape[:-1], "the batch")
    return as_integers(x, value, x.shape[:-1])


on_gpu = cuda_driver.on_gpu


def current_stream(x: Array) -> int:
    handle: int = load_cupy().cuda.get_current_stream().ptr
    return handle


@contextmanager
def on_stream(handle: int) -> Iterator[None]:
    """Sends work to a stream of the current GPU, and takes memory from that one's pool."""
    cuda = load_cupy().cuda
    previous = cuda.get_current_stream()  # `with stream:` would forget one that `use()` has set
    cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))).use()
    try:
        yield
    finally:
        previous.use()


def finished(result: TopK, x: Array) -> TopK:
    """A result in new arrays, as the caller gets it."""
    return result
