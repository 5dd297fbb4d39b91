"""The dtypes that JAX can hold, and checks of arrays that may have no data yet."""

from typing import Any

import jax
import numpy as np

from dtopk.arrays import Array
from dtopk.frameworks.kinds import is_jax


def index_dtype_for(n: int = 0) -> np.dtype[Any]:
    """JAX's widest integers, which must hold the indices of a row of length `n`."""
    dtype: np.dtype[Any] = np.dtype(np.int64 if jax.config.jax_enable_x64 else np.int32)
    if n - 1 > np.iinfo(dtype).max:
        raise ValueError(f"a row of n={n} is too long for JAX's int32; enable jax_enable_x64")
    return dtype


def stand_in(x: Any) -> Array:
    """A NumPy array in place of a JAX array, for checks of shape and dtype."""
    return np.broadcast_to(np.empty((), x.dtype), x.shape) if is_jax(x) else x
