"""What an array needs to travel between workers, and to a client.

`distributed` describes a CuPy array by the CUDA array interface, which has no type for bfloat16, so
such an array arrives as bytes of no type. A client on a login node has no GPU, and so can neither
declare nor receive CuPy arrays at all.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from dtopk.arrays import Array, is_cupy, with_fill_value


class Parcel(tuple[Any, ...]):
    """`distributed` pickles it whole, and its arrays then arrive in CuPy's pool of memory.

    For each array of a plain tuple it would ask the driver for memory, which is far slower.
    """

    __slots__ = ()


def parcelled(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """A state as a task should return it. UCX sends a plain tuple straight from GPU to GPU."""
    if type(state) is tuple and is_cupy(state[0]):
        with suppress(KeyError, ValueError):  # this is no worker
            if not sys.modules["distributed"].get_worker().address.startswith("ucx"):
                return Parcel(state)
    return state


def received(chunk: Array, dtype: np.dtype[Any]) -> Array:
    """`chunk` of an array of `dtype`, which it may have lost on its way to this worker."""
    return chunk.view(dtype) if is_cupy(chunk) and chunk.dtype.kind == "V" else chunk


def sendable(x: Array, on_host: bool = False) -> Array:
    """`x` as a task may return it. `on_host` says that the client has declared NumPy chunks."""
    if not is_cupy(x):
        return with_fill_value(x)
    if on_host:
        return x.get()
    if x.dtype.name == "bfloat16":
        _pickle_bfloat16()
    return x


@cache
def _pickle_bfloat16() -> None:
    from distributed.protocol.cuda import cuda_serialize
    from distributed.protocol.serialize import dask_serialize

    kind = sys.modules["cupy"].ndarray
    for family in (cuda_serialize, dask_serialize):
        family.register(kind, partial(_unless_bfloat16, family.dispatch(kind)))


def _unless_bfloat16(serialize: Callable[[Array], Any], x: Array) -> Any:
    if x.dtype.name == "bfloat16":
        raise NotImplementedError  # which sends `distributed` on to its next serializer
    return serialize(x)
