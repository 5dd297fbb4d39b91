"""Tensors and JAX arrays borrowed as NumPy or CuPy arrays, for work that is more than one launch.

    with bridge_for(x, y) as bridge:
        return bridge.wrap(compute(bridge.borrow(x), bridge.borrow(y)))

Inputs are never copied. Results, which are small, are copied into the framework's own memory.
"""

from typing import Any

from dtopk.frameworks.borrowing import Bridge
from dtopk.frameworks.kinds import is_foreign, is_jax, is_tensor

__all__ = ["bridge_for", "is_foreign"]

_NATIVE = Bridge()


def bridge_for(*arrays: Any) -> Bridge:
    """The bridge for a call on `arrays`. Results are of a framework's kind if any of them is."""
    tensors, jax_arrays = list(filter(is_tensor, arrays)), list(filter(is_jax, arrays))
    if tensors and jax_arrays:
        raise TypeError("got both PyTorch tensors and JAX arrays; convert them to one kind")
    if tensors:
        from dtopk.frameworks.torch.bridge import TorchBridge

        return TorchBridge(tensors)
    if jax_arrays:
        from dtopk.frameworks.jax.bridge import JaxBridge

        return JaxBridge(jax_arrays)
    return _NATIVE
