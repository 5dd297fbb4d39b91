"""The arithmetic of a softmax's normaliser, on NumPy or CuPy arrays.

A row's *sum* is that of `exp((x - peak) / temperature)`, where the peak is its greatest logit and
so its first winner. It is a float64. It is NaN if the row holds NaN or +inf, and next to nothing if
the row holds only -inf.
"""

from numbers import Real
from typing import Any

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.order import MANTISSA_BITS, Order

# The kernels multiply by the reciprocal in float32.
COLDEST, HOTTEST = 1e-30, 1e30


def check_temperature(temperature: Any) -> float:
    if isinstance(temperature, bool) or not isinstance(temperature, Real):
        raise TypeError(f"temperature must be a number, got {type(temperature).__name__}")
    if not COLDEST <= float(temperature) <= HOTTEST:
        raise ValueError(
            f"temperature must be positive, between {COLDEST} and {HOTTEST}, "
            f"got temperature={temperature}"
        )
    return float(temperature)


def result_dtype(logits: np.dtype[Any]) -> np.dtype[Any]:
    if logits.name not in MANTISSA_BITS:
        raise TypeError(
            f"logits must be float16, bfloat16, float32 or float64, but have dtype {logits}"
        )
    return np.dtype(np.float64 if logits.itemsize == 8 else np.float32)


def widened(bits: Array, order: Order) -> Array:
    """The logits behind `bits`, as a new array of float64."""
    if order.dtype.name == "bfloat16":  # which CuPy cannot always convert
        bits = bits.astype(np.uint32) << np.uint32(16)
    with np.errstate(invalid="ignore"):
        return bits.view(f"f{bits.itemsize}").astype(np.float64)


def weights(logits: Array, peaks: Array, temperature: float) -> Array:
    """`exp((logits - peaks) / temperature)`, in which -inf weighs nothing beside any peak."""
    xp = namespace(logits)
    with np.errstate(all="ignore"):
        powers = logits - xp.maximum(peaks, np.finfo(np.float64).min)
        powers /= temperature
        return xp.exp(powers, out=powers)


def logprobs(
    winners: Array, sums: Array, order: Order, temperature: float, peaks: Array | None = None
) -> Array:
    """From the bits of each row's sorted winners, and its sum. The first is the default peak."""
    xp, logits = namespace(winners), widened(winners, order)
    with np.errstate(all="ignore"):
        normalisers = xp.log(xp.maximum(sums, 1))  # rounding must not give a probability over 1
        found = (
            logits - (logits[..., :1] if peaks is None else peaks)
        ) / temperature - normalisers[..., None]
        return found.astype(result_dtype(order.dtype), copy=False)
