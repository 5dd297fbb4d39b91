"""The order of values, as a map from their bits to unsigned keys: the greater key ranks first.

Dtype, direction and NaN rule all come down to five constants, so the back ends see only
unsigned integers of four widths:

    key = clamp((bits ^ flip ^ (negative_flip if the top bit is set else 0)) + rotation)

The flips put the values in order, with one sign's NaNs at each end. The rotation wraps around, and
so carries the NaNs of one end over to the other. The clamp to `[floor, ceiling]` makes them tie.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core import checks

NAN_RULES = ("last", "largest", "total")
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


@dataclass(frozen=True, eq=False)
class Order:
    """One dtype in one direction under one NaN rule. `order_for` makes them."""

    dtype: np.dtype[Any]
    largest: bool
    nan: str
    unsigned: np.dtype[Any]  # the type of bits and of keys
    flip: int
    negative_flip: int
    rotation: int
    floor: int
    ceiling: int
    padding: int  # the bits of the value that goes with index -1

    def __reduce__(self) -> tuple[Any, ...]:
        # Orders are compared and hashed by identity, which a copy would not keep.
        return order_for, (self.dtype, self.largest, self.nan)

    @property
    def worst(self) -> int:
        """The bits of a value that ranks below, or ties with, every other."""
        flipped = -self.rotation % (1 << 8 * self.unsigned.itemsize) ^ self.flip
        return flipped ^ self.negative_flip if flipped > self.negative_flip else flipped

    def bits(self, values: Array) -> Array:
        """`values` as unsigned integers: a view, unless they are in another byte order."""
        # A CuPy bfloat16 array that has travelled between workers is of kind V, and has no casts.
        if values.dtype != self.dtype and values.dtype.kind != "V":
            values = self._cast(values)
        bits = values.view(self.unsigned)
        return bits if values.dtype.isnative else bits.byteswap()

    def _cast(self, values: Array) -> Array:
        """A Dask chunk need not be what its array declares.

        That is harmless where no value changes, or floats are only rounded to the declared ones.
        """
        with np.errstate(all="ignore"):
            cast = values.astype(self.dtype)
            if {values.dtype.name, self.dtype.name} <= _MANTISSA_BITS.keys():
                kept = np.isinf(cast) == np.isinf(values)
            else:
                # Integers of either sign come back whole, and large ones compare as floats.
                kept = (cast.astype(values.dtype) == values) & (cast == values)
                kept |= (cast != cast) & (values != values)
        if not kept.all():
            raise TypeError(
                f"the array declares dtype {self.dtype}, which cannot hold the values of a chunk "
                f"of dtype {values.dtype}; declare the true dtype, or convert the chunks"
            )
        return cast

    def values(self, bits: Array) -> Array:
        """The inverse of `bits`."""
        return (bits if self.dtype.isnative else bits.byteswap()).view(self.dtype)

    def keys(self, bits: Array) -> Array:
        xp, unsigned = namespace(bits), self.unsigned.type
        keys = bits ^ unsigned(self.flip)
        if self.negative_flip:
            keys ^= (bits >> unsigned(8 * bits.itemsize - 1)) * unsigned(self.negative_flip)
        if self.rotation:
            keys += unsigned(self.rotation)
            xp.clip(keys, unsigned(self.floor), unsigned(self.ceiling), out=keys)
        return keys


def is_supported(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biumM" or dtype.type.__name__ in _MANTISSA_BITS


def check_nan_rule(nan: object) -> None:
    if nan not in NAN_RULES:
        raise ValueError(f"nan must be 'last', 'largest' or 'total', got nan={nan!r}")


def order_for(dtype: np.dtype[Any], largest: bool = True, nan: str = "last") -> Order:
    check_nan_rule(nan)
    return _derive(dtype, checks.flag("largest", largest), nan)


@cache
def _derive(dtype: np.dtype[Any], largest: bool, nan: str) -> Order:
    if not is_supported(dtype):
        raise TypeError(
            f"cannot rank dtype {dtype}: dtopk takes bool, integers, float16, bfloat16, float32, "
            "float64, datetime64 and timedelta64"
        )
    width = 8 * dtype.itemsize
    ones, sign = (1 << width) - 1, 1 << width - 1
    flip = (0 if dtype.kind in "bu" else sign) ^ (0 if largest else ones)
    negative_flip, rotation, floor, ceiling = 0, 0, 0, ones
    nan_leads = largest and nan == "largest"

    if mantissa := _MANTISSA_BITS.get(dtype.name):
        negative_flip = sign - 1
        padding = sign - (1 << mantissa - 1)  # the quiet NaN
        nans_per_sign = (1 << mantissa) - 1
        if nan_leads:
            rotation, ceiling = -nans_per_sign, ones - (2 * nans_per_sign - 1)
        elif nan != "total":
            rotation, floor = nans_per_sign, 2 * nans_per_sign - 1
    elif dtype.kind in "mM":
        padding = sign  # NaT, the smallest int64
        if nan_leads:
            rotation = -1
        elif nan != "total" and not largest:
            rotation = 1
    else:
        padding = int(not largest) if dtype.kind == "b" else flip

    unsigned = np.dtype(f"u{dtype.itemsize}")
    return Order(
        dtype, largest, nan, unsigned, flip, negative_flip, rotation & ones, floor, ceiling, padding
    )
