"""Keeps the dtype of a CuPy bfloat16 array that `distributed` sends to another process."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from dtopk.arrays import Array


@cache
def keep_bfloat16_between_processes() -> None:
    """Has this process pickle such arrays, for which the CUDA array interface has no type."""
    import cupy
    from distributed.protocol.cuda import cuda_serialize
    from distributed.protocol.serialize import dask_serialize

    for family in (cuda_serialize, dask_serialize):
        family.register(cupy.ndarray, partial(_unless_bfloat16, family.dispatch(cupy.ndarray)))


def _unless_bfloat16(serialize: Callable[[Array], Any], x: Array) -> Any:
    if x.dtype.name == "bfloat16":
        raise NotImplementedError  # which sends `distributed` on to its next serializer
    return serialize(x)
