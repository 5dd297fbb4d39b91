"""Arrays of int32 or int64 as one type of argument, so that one compiled kernel reads both."""

from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.cpu.compiling import inlined
from dtopk.cpu.vectors import pointer_at


class Integers(NamedTuple):
    address: int = 0
    itemsize: int = 0  # 0 stands for no array

    @classmethod
    def of(cls, array: Array | None, first: int = 0) -> "Integers":
        """A contiguous `array` from entry `first` on. The caller keeps it alive."""
        if array is None:
            return cls()
        return cls(array.ctypes.data + first * array.itemsize, array.itemsize)


@inlined
def integer_at(integers: Integers, index: int, default: int) -> int:
    """An entry, or `default` if there is no array."""
    value = default
    if integers.itemsize == 8:
        value = pointer_at(integers.address, np.int64(0))[index]
    elif integers.itemsize == 4:
        value = pointer_at(integers.address, np.int32(0))[index]
    return value
