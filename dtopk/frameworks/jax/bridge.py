"""JAX arrays as NumPy or CuPy arrays."""

from typing import Any

import jax
import numpy as np

from dtopk.arrays import Array, is_cupy
from dtopk.frameworks.borrowing import ForeignBridge, load_cupy


class JaxBridge(ForeignBridge):
    """Outside `jit`, JAX does not lend its stream, and reuses a buffer once its own work is queued.

    So DLPack makes our stream wait for the input, and the call waits for its result.
    """

    def device_of(self, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            raise TypeError(
                f"this function needs concrete arrays, but got a JAX {type(x).__name__}; inside "
                "jit, grad and vmap, use topk, topk_logprobs, approx_topk, kth, topk_mask, "
                "quantile, or top_k, approx_max_k and approx_min_k of dtopk.xla"
            )
        device, *others = x.devices()
        if others:
            raise ValueError(
                f"got a JAX array on {len(others) + 1} devices, which only topk, approx_topk and "
                "dtopk.xla's top_k, approx_max_k and approx_min_k take; move it to one with "
                "jax.device_put"
            )
        if device.platform not in ("cpu", "gpu"):
            raise TypeError(f"dtopk runs on the CPU and on CUDA, but got a JAX array on {device}")
        return device

    def gpu(self) -> int | None:
        return self.device.local_hardware_id if self.device.platform == "gpu" else None

    def view(self, x: Any) -> Array:
        # On the CPU the buffer protocol gives the same view as DLPack, and for bfloat16 too.
        if self.gpu() is None:
            return np.asarray(x)
        return load_cupy().from_dlpack(x)

    def copy_out(self, result: Array) -> Any:
        if result.dtype in (np.int64, np.uint64) and not jax.config.jax_enable_x64:
            limits = np.iinfo(f"{result.dtype.kind}4")
            for end in (int(result.min()), int(result.max())) if result.size else ():
                if not limits.min <= end <= limits.max:
                    raise ValueError(
                        f"the result holds {end}, which does not fit JAX's {limits.dtype}; "
                        "enable jax_enable_x64"
                    )
            result = result.astype(limits.dtype)
        if not is_cupy(result):
            return jax.device_put(result, self.device)
        if not result.size:
            return jax.numpy.empty(result.shape, result.dtype, device=self.device)
        view = jax.numpy.from_dlpack(result.copy())  # XLA needs it contiguous and aligned
        return view.copy().block_until_ready()
