"""Memory that is used again, since the first touch of a page costs as much as decoding into it."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtopk.arrays import Array

_LEAST_BYTES = 256 << 10  # `malloc` keeps smaller blocks by itself
_MOST_BYTES = 128 << 20


class Buffers:
    """Lends arrays, each of which comes back when its last view dies.

    All sources of a process share one, so its memory is freed when the last of them is.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[Array]] = {}

    def __reduce__(self) -> tuple[Callable[[], "Buffers"], tuple[()]]:
        return shared_buffers, ()

    def empty(self, shape: Sequence[int], dtype: Any = np.uint8) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not _LEAST_BYTES <= size <= _MOST_BYTES:
            return np.empty(shape, dtype)
        capacity = 1 << (size - 1).bit_length()  # the part that is never touched costs nothing
        free = self._free.setdefault(capacity, [])
        try:
            memory = free.pop()
        except IndexError:
            memory = np.empty(capacity, np.uint8)
        # Through a memoryview, so that views keep the loan alive and not just the memory.
        loan = np.frombuffer(memoryview(memory), np.uint8, size)
        weakref.finalize(loan, _give_back, weakref.ref(self), memory).atexit = False
        return loan.view(dtype).reshape(shape)


def _give_back(lender: "weakref.ref[Buffers]", memory: Array) -> None:
    if buffers := lender():
        buffers._free[memory.size].append(memory)


_shared: "weakref.WeakValueDictionary[None, Buffers]" = weakref.WeakValueDictionary()


def shared_buffers() -> Buffers:
    return _shared.setdefault(None, Buffers())
