"""Keys as the kernels see them: signed, since that is what every vector unit can compare."""

from functools import cache
from typing import NamedTuple

import numpy as np

from dtopk.core.order import Order
from dtopk.cpu.compiling import Key, Pointer, inlined
from dtopk.cpu.vectors import maximum, minimum, to_bits


class Constants(NamedTuple):
    """An `Order`, with the top bit of its keys flipped."""

    flip: Key
    negative_flip: Key
    rotation: Key
    floor: Key
    ceiling: Key
    lowest: Key  # no key is below this, even before the clamp
    padding: Key


@cache
def constants_of(order: Order) -> Constants:
    top = 1 << 8 * order.unsigned.itemsize - 1
    to_key = order.flip ^ top, order.negative_flip, order.rotation
    limits = order.floor ^ top, order.ceiling ^ top, top
    unsigned = np.array([*to_key, *limits, order.padding], order.unsigned)
    return Constants(*unsigned.view(f"i{unsigned.itemsize}"))


@inlined
def clamp(keys: Key, order: Constants) -> Key:
    return minimum(maximum(keys, order.floor), order.ceiling)


@inlined
def bits_behind(key: Key, row: Pointer, offset: int, order: Constants) -> Key:
    """`row[offset]`, whose key is `key`. Only a clamped key needs the trip to memory."""
    return to_bits(key, order) if order.floor < key < order.ceiling else row[offset]
