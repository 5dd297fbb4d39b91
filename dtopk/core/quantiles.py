"""NumPy's methods for quantiles: which two ranks each reads, and how it blends their values.

`kernels/ranks/interpolate.cu` repeats the arithmetic operation for operation, so that both devices
give the same bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.core import checks
from dtopk.core.order import Order, order_for
from dtopk.core.ranks import Picked, Ranks, has_nan


class Step(NamedTuple):
    """The upper entry's weight, for a method in which that jumps at one fraction of the place."""

    at: float
    before: float
    on_even: float  # where the fraction is `at`, and the lower rank is even
    on_odd: float
    after: float


class Method(NamedTuple):
    """The place of `q` is `(count - less) * q + alpha + q * slope - back`."""

    less: float
    alpha: float
    slope: float
    back: float
    step: Step | None = None  # without one, the weight is the fraction itself


def _continuous(alpha: float, beta: float) -> Method:
    """A method by its two parameters in Hyndman and Fan's paper."""
    return Method(0.0, alpha, 1 - alpha - beta, 1.0)


METHODS = {
    "inverted_cdf": Method(0.0, -1.0, 0.0, 0.0, Step(0, 0, 0, 0, 1)),
    "averaged_inverted_cdf": Method(0.0, -1.0, 0.0, 0.0, Step(0, 0, 0.5, 0.5, 1)),
    "closest_observation": Method(0.0, -1.0, 0.0, 0.5, Step(0, 0, 1, 0, 1)),
    "interpolated_inverted_cdf": _continuous(0, 1),
    "hazen": _continuous(0.5, 0.5),
    "weibull": _continuous(0, 0),
    "linear": Method(1.0, 0.0, 0.0, 0.0),
    "median_unbiased": _continuous(1 / 3, 1 / 3),
    "normal_unbiased": _continuous(3 / 8, 3 / 8),
    "lower": Method(1.0, 0.0, 0.0, 0.0, Step(0, 0, 0, 0, 0)),
    "higher": Method(1.0, 0.0, 0.0, 0.0, Step(0, 0, 0, 0, 1)),
    "midpoint": Method(1.0, 0.0, 0.0, 0.0, Step(0, 0, 0, 0, 0.5)),
    "nearest": Method(1.0, 0.0, 0.0, 0.0, Step(0.5, 0, 0, 1, 1)),
}


class Shares(NamedTuple):
    """The options of `quantile`, with `q` flattened. `shares` checks them."""

    q: tuple[float, ...]
    method: str
    skipna: bool

    @property
    def only_picks(self) -> bool:
        """Whether every result is one of the entries."""
        step = METHODS[self.method].step
        return step is not None and 0.5 not in (step.on_even, step.after)


class Quantiles(NamedTuple):
    """`Shares` for one dtype, whose `order` puts the smallest first."""

    q: tuple[float, ...]
    method: str
    skipna: bool
    order: Order

    def ranks(self, indexed: bool = False) -> Ranks:
        less, alpha, slope, back, _ = METHODS[self.method]
        offsets = tuple(alpha + q * slope for q in self.q)
        return Ranks(self.q, offsets, less, back, paired=True, skips_nan=True, indexed=indexed)

    @property
    def only_picks(self) -> bool:
        return Shares(*self[:3]).only_picks

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the result."""
        dtype = native(self.order.dtype)
        if self.only_picks or dtype.kind in "mM":
            return dtype
        return np.dtype(np.float32 if has_nan(dtype) and dtype.itemsize <= 4 else np.float64)


def shares(q: Sequence[float], method: Any, skipna: Any) -> Shares:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method={method!r} is unknown; choose from {', '.join(METHODS)}")
    for share in q:
        if not 0 <= share <= 1:
            raise ValueError(f"q must be from 0 to 1, got q={share}")
    return Shares(tuple(q), method, checks.flag("skipna", skipna))


def weights_of(quantiles: Quantiles, counts: Array) -> Array:
    """The weight of each pair's upper entry, along a new last axis."""
    places = quantiles.ranks().places(counts)
    lower = np.floor(places)
    fractions, step = places - lower, METHODS[quantiles.method].step
    if step is None:
        return fractions
    on = np.where(lower % 2 == 0, float(step.on_even), step.on_odd)
    return np.where(
        fractions == step.at, on, np.where(fractions < step.at, step.before, step.after)
    )


def interpolate(
    picked: Picked, competing: Array | int, quantiles: Quantiles, weighted: bool
) -> tuple[Array, Array | None]:
    """`dtopk.local.backends.RankBackend.interpolate` in NumPy."""
    order, dtype, counts = quantiles.order, quantiles.dtype, picked.counts
    weights = weights_of(quantiles, counts)
    pairs = picked.bits.view(native(order.dtype))
    low, high = pairs[..., 0::2], pairs[..., 1::2]
    with np.errstate(all="ignore"):
        if quantiles.only_picks:
            values = np.where(weights == 0, low, high)
        elif dtype.kind in "mM":
            values = _between_dates(low.view(np.int64), high.view(np.int64), weights).view(dtype)
        else:
            values = _between(low.astype(np.float64), high.astype(np.float64), weights).astype(
                dtype
            )
        void = (counts == 0) if quantiles.skipna else (counts == 0) | (counts < competing)
        void = void[..., None] | (values != values)  # the sign of a new NaN depends on the chip
    result = order_for(dtype, largest=False)
    bits = np.where(void, result.unsigned.type(result.padding), values.view(result.unsigned))
    return np.moveaxis(bits, -1, 0).copy().view(dtype), np.moveaxis(
        weights, -1, 0
    ) if weighted else None


def _between(low: Array, high: Array, weights: Array) -> Array:
    gap = high - low
    near = np.where(weights < 0.5, low + gap * weights, high - gap * (1 - weights))
    blend = np.where(np.isfinite(gap), near, low * (1 - weights) + high * weights)
    return np.where((weights == 0) | (low == high), low, np.where(weights == 1, high, blend))


def _between_dates(low: Array, high: Array, weights: Array) -> Array:
    """Only the gap goes through float64, which cannot hold a date in nanoseconds."""
    gap = (high - low).view(np.uint64)
    way = (gap * np.minimum(weights, 1 - weights)).astype(np.uint64).view(np.int64)
    return np.where(weights < 0.5, low + way, high - way)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
