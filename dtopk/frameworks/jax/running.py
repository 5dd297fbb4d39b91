"""The steps of `RunningTopK` on JAX arrays, none of which waits for a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from dtopk.arrays import Array, Pair, TopK
from dtopk.frameworks.jax.dtypes import index_dtype_for


def device_of(x: Array) -> Any:
    """None for an array on several."""
    if isinstance(x, jax.core.Tracer):
        raise TypeError("RunningTopK keeps a state, and so does not work inside jit, grad or vmap")
    device, *others = x.devices()
    return None if others else device


def gpu_of(x: Array) -> int | None:
    device = device_of(x) or min(x.devices(), key=lambda device: device.id)
    return device.local_hardware_id if device.platform == "gpu" else None


def device_for(gpu: int | None) -> Any:
    devices = jax.local_devices(backend="cpu" if gpu is None else "gpu")
    return next((device for device in devices if device.local_hardware_id == gpu), devices[0])


def loaded(values: Array, indices: Array, n: int, device: Any) -> Pair:
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        raise TypeError(f"the earlier pieces had dtype {values.dtype}; enable jax_enable_x64")
    indices = indices.astype(index_dtype_for(n))
    return jax.device_put(values, device), jax.device_put(indices, device)


def merged(
    topk: Callable[..., TopK], k: int, held: Sequence[Pair], found: Pair, axis: int, start: int
) -> Pair:
    """The best `k` of `held` and of the result `found` for a piece at `start`, on the last axis."""
    values, indices = (jnp.moveaxis(x, axis, -1) for x in found)
    parts = *held, (values, jnp.where(indices < 0, -1, indices + start))
    values, indices = (jnp.concatenate(arrays, -1) for arrays in zip(*parts, strict=True))
    best, places = topk(values, k, where=indices >= 0)
    # The place -1, of padding, takes the entry that is added at the end.
    padded = jnp.pad(indices, [(0, 0)] * (indices.ndim - 1) + [(0, 1)], constant_values=-1)
    return best, jnp.take_along_axis(padded, places, -1)
