"""The order of values, as a map from their bits to unsigned keys: the greater key ranks first.

Dtype, direction and NaN rule all come down to five constants, so the back ends see only
unsigned integers of four widths:

    key = clamp((bits ^ flip ^ (negative_flip if the top bit is set else 0)) + rotation)

The flips put the values in order, with one sign's NaNs at each end. The rotation wraps around, and
so carries the NaNs of one end over to the other. The clamp to `[floor, ceiling]` makes them tie.

An order by magnitude has a sixth constant, and first replaces the bits with the signed absolute
value of `bits & magnitude_mask`. The mask drops the sign of a float, and keeps all of an integer.
Such keys do not tell the sign, so the winners' values have to be read again.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core import checks

NAN_RULES = ("last", "largest", "total")
MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


@dataclass(frozen=True, eq=False)
class Order:
    """One dtype in one direction under one NaN rule. `order_for` makes them."""

    dtype: np.dtype[Any]
    largest: bool
    nan: str
    by_magnitude: bool
    unsigned: np.dtype[Any]  # the type of bits and of keys
    flip: int
    negative_flip: int
    rotation: int
    floor: int
    ceiling: int
    padding: int  # the bits of the value that goes with index -1
    worst: int  # the bits of a value whose key is `floor`
    magnitude_mask: int = 0  # 0 where the bits rank as they are

    def __reduce__(self) -> tuple[Any, ...]:
        # Orders are compared and hashed by identity, which a copy would not keep.
        return order_for, (self.dtype, self.largest, self.nan, self.by_magnitude)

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
            if {values.dtype.name, self.dtype.name} <= MANTISSA_BITS.keys():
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
        if self.magnitude_mask:
            signed = (bits & unsigned(self.magnitude_mask)).view(f"i{bits.itemsize}")
            bits = xp.abs(signed).view(self.unsigned)
        keys = bits ^ unsigned(self.flip)
        if self.negative_flip:
            keys ^= (bits >> unsigned(8 * bits.itemsize - 1)) * unsigned(self.negative_flip)
        if self.rotation:
            keys += unsigned(self.rotation)
            xp.clip(keys, unsigned(self.floor), unsigned(self.ceiling), out=keys)
        return keys


def is_supported(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biumM" or dtype.type.__name__ in MANTISSA_BITS


def check_nan_rule(nan: object) -> None:
    if nan not in NAN_RULES:
        raise ValueError(f"nan must be 'last', 'largest' or 'total', got nan={nan!r}")


def order_for(
    dtype: np.dtype[Any], largest: bool = True, nan: str = "last", by_magnitude: bool = False
) -> Order:
    check_nan_rule(nan)
    derive = _derive_by_magnitude if checks.flag("by_magnitude", by_magnitude) else _derive
    return derive(dtype, checks.flag("largest", largest), nan)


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

    if mantissa := MANTISSA_BITS.get(dtype.name):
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

    flipped = -rotation & ones ^ flip
    worst = flipped ^ negative_flip if flipped >= sign else flipped
    constants = flip, negative_flip, rotation & ones, floor, ceiling, padding, worst
    return Order(dtype, largest, nan, False, np.dtype(f"u{dtype.itemsize}"), *constants)


@cache
def _derive_by_magnitude(dtype: np.dtype[Any], largest: bool, nan: str) -> Order:
    """The plain order of the absolute values, in which the least integer is not negative."""
    plain = _derive(dtype, largest, nan)
    if dtype.kind == "M":
        raise TypeError(f"by_magnitude needs numbers or durations, but got dates of dtype {dtype}")
    if dtype.kind in "bu":
        return replace(plain, by_magnitude=True)
    sign = 1 << 8 * dtype.itemsize - 1
    mask = sign - 1 if dtype.name in MANTISSA_BITS else 2 * sign - 1
    order = replace(plain, by_magnitude=True, magnitude_mask=mask, negative_flip=0)
    if dtype.kind == "i":
        order = replace(order, flip=plain.flip ^ sign, padding=0 if largest else sign)
    # Zero, the greatest integer or NaN, and the least integer or NaT: one of them ranks last.
    ends = np.array([0, sign - 1, sign], order.unsigned)
    keys = order.keys(ends)
    return replace(order, floor=int(keys.min()), worst=int(ends[keys.argmin()]))
