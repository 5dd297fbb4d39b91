"""The one argument of every kernel: `Search` in kernels/neighbors/search.cuh."""

from itertools import accumulate

import numpy as np

from dtopk.arrays import Array, is_cupy, namespace
from dtopk.gpu import nvrtc
from dtopk.gpu.recipe import round_up

FIELDS = nvrtc.fields_of("neighbors/search.cuh", "Search")
_PLACES = {name: place for place, name in enumerate(FIELDS)}


class Params:
    """Filled in as a search goes on. A launch takes the values of that moment."""

    def __init__(self, **fields: int | float | Array) -> None:
        self.arrays: dict[str, Array] = {}  # which must outlive the launches that use them
        memory = memoryview(bytearray(8 * len(FIELDS)))
        self._integers, self._floats = memory.cast("q"), memory.cast("d")
        self.set(**fields)

    def pack(self) -> bytes:
        return self._integers.tobytes()

    def set(self, **fields: int | float | Array) -> None:
        for name, value in fields.items():
            if isinstance(value, float):
                self._floats[_PLACES[name]] = value
            elif isinstance(value, int):
                self._integers[_PLACES[name]] = value
            else:
                self.arrays[name] = value
                self._integers[_PLACES[name]] = address_of(value)

    def reserve(self, **sizes: int) -> None:
        """Sets fields to so many bytes each, from one allocation on the device of the base."""
        self.arrays |= dict.fromkeys(sizes)  # frees what they had before
        *starts, total = accumulate((round_up(size, 256) for size in sizes.values()), initial=0)
        memory = namespace(self.arrays["base"]).ndarray(total, np.uint8)
        address = address_of(memory)
        for name, start in zip(sizes, starts, strict=True):
            self.arrays[name], self._integers[_PLACES[name]] = memory, address + start


def address_of(x: Array) -> int:
    """The kernels also run in an emulator, on NumPy's arrays."""
    return int(x.data.ptr if is_cupy(x) else x.ctypes.data)
