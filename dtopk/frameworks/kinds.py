"""Recognises the arrays of PyTorch and JAX, without importing either."""

import sys
from typing import Any


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, getattr(sys.modules["torch"], "Tensor", ()))


def is_jax(x: Any) -> bool:
    return "jax" in sys.modules and isinstance(x, getattr(sys.modules["jax"], "Array", ()))


def is_foreign(x: Any) -> bool:
    return is_tensor(x) or is_jax(x)
