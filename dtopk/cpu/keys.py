"""Keys as the kernels see them: signed, since that is what every vector unit can compare."""

from collections import namedtuple
from functools import cache
from typing import NamedTuple, cast

import numpy as np

from dtopk.core.order import Order
from dtopk.cpu.compiling import Key, Pointer, Variant, inlined
from dtopk.cpu.vectors import LANES, is_invertible, lanes_below, maximum, minimum, to_bits


class Constants(NamedTuple):
    """An `Order`, with the top bit of its keys flipped."""

    flip: Key
    negative_flip: Key
    rotation: Key
    floor: Key
    ceiling: Key
    lowest: Key  # no key is below this, even before the clamp
    padding: Key


class Magnitudes(namedtuple("Magnitudes", [*Constants._fields, "mask"]), Variant):  # type: ignore[misc]
    """The `Constants` of an order by magnitude. Kernels are compiled apart for them."""


@cache
def constants_of(order: Order) -> Constants:
    top = 1 << 8 * order.unsigned.itemsize - 1
    to_key = order.flip ^ top, order.negative_flip, order.rotation
    limits = order.floor ^ top, order.ceiling ^ top, top
    unsigned = np.array([*to_key, *limits, order.padding, order.magnitude_mask], order.unsigned)
    *constants, mask = unsigned.view(f"i{unsigned.itemsize}")
    return cast(Constants, Magnitudes._make([*constants, mask])) if mask else Constants(*constants)


@inlined
def clamp(keys: Key, order: Constants) -> Key:
    return minimum(maximum(keys, order.floor), order.ceiling)


@inlined
def bits_behind(key: Key, row: Pointer, offset: int, order: Constants) -> Key:
    """`row[offset]`, whose key is `key`. Most keys spare the trip to memory."""
    if is_invertible(order) and order.floor < key < order.ceiling:
        return to_bits(key, order)
    return row[offset]


@inlined
def tell_their_bits(keys: Key, order: Constants) -> bool:
    """Whether `to_bits` gives the bits behind every key of a vector."""
    inside: int = lanes_below(keys, order.ceiling) & ~lanes_below(keys, order.floor + 1)
    return is_invertible(order) and inside == (1 << LANES) - 1
