"""Launches kernels through the CUDA driver itself, in a tenth of the time that CuPy takes."""

import ctypes
import struct
import sys
from collections.abc import Callable

from dtopk import cuda_driver

# A `CUlaunchConfig`: the grid, the block, shared bytes; then the stream; then the attributes.
_SHAPE, _ATTRIBUTES = struct.Struct("7I4x"), struct.Struct("QI4x")
pack_stream = struct.Struct("Q").pack
# A `CUlaunchAttribute` is its number and a union, in which these two take an int.
_SWITCHED_ON = struct.Struct("I4xi60x")
_COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = (
    ctypes.create_string_buffer(_SWITCHED_ON.pack(number, 1)) for number in (2, 6)
)
_NO_CONTEXT = 201


def launcher(
    function: int,
    ordinal: int,
    blocks: int,
    threads: int,
    shared_bytes: int,
    params: bytes,
    cooperative: bool = False,
    starts_early: bool = False,
) -> Callable[[bytes, bytes], None]:
    """A function of the packed stream, and of the pointers that go before `params`.

    Its calls share nothing that they change.
    """
    shape = _SHAPE.pack(blocks, 1, 1, threads, 1, 1, shared_bytes)
    attributes = _ATTRIBUTES.pack(0, 0)
    if cooperative or starts_early:
        attribute = _COOPERATIVE if cooperative else _PROGRAMMATIC_STREAM_SERIALIZATION
        attributes = _ATTRIBUTES.pack(ctypes.addressof(attribute), 1)
    handle, launch_kernel = ctypes.c_void_p(function), cuda_driver.library().cuLaunchKernelEx
    address_of, by_reference = ctypes.c_char_p, ctypes.byref

    def run(stream: bytes, pointers: bytes) -> None:
        config, arguments = shape + stream + attributes, by_reference(address_of(pointers + params))
        if status := launch_kernel(config, handle, arguments, None):
            cuda = sys.modules["cupy"].cuda
            if status == _NO_CONTEXT:  # a thread gets one from its first call of the runtime
                cuda.runtime.setDevice(ordinal)
                cuda.runtime.free(0)
                status = launch_kernel(config, handle, arguments, None)
            cuda_driver.check(status)

    return run
