"""The CUDA driver's own library, and working on one GPU without touching another."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status:
        raise sys.modules["cupy"].cuda.driver.CUDADriverError(status)


def on_gpu(ordinal: int) -> AbstractContextManager[None]:
    """Makes a GPU the current one of this thread, for CuPy too, which must be loaded.

    CuPy's `with Device(n)` ends by choosing the earlier GPU again. That creates a context of
    hundreds of MiB there, even if it was only the GPU 0 with which every thread starts.
    """
    is_current = ordinal == sys.modules["cupy"].cuda.runtime.getDevice()
    return nullcontext() if is_current else _pushed(ordinal)


@contextmanager
def _pushed(ordinal: int) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(_context_of(ordinal)))
    try:
        yield
    finally:
        check(library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())))


@cache
def _context_of(ordinal: int) -> ctypes.c_void_p:
    """The GPU's primary context, which CuPy, PyTorch and JAX share."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    check(library().cuDeviceGet(ctypes.byref(device), ordinal))
    check(library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context
