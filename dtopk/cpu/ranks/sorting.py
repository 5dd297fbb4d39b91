"""Finds ranks by a sort in plain NumPy, for very short rows and for small amounts of work."""

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import cut, even_grid, whole
from dtopk.core.order import Order
from dtopk.core.ranks import Picked, Ranks, bits_of
from dtopk.cpu.small import TILE


def pick(rows: Array, where: Array | None, order: Order, ranks: Ranks) -> Picked:
    (*batch, n), height = rows.shape, max(1, TILE // rows.shape[-1])
    bits, counts = np.empty((*batch, ranks.length), order.unsigned), np.empty(batch, np.int64)
    positions = np.empty(bits.shape, np.int64) if ranks.indexed else None
    for tile in cut(whole(batch), even_grid(batch, (max(1, height // batch[1]), height))):
        keys = np.ascontiguousarray(order.keys(rows[tile]))
        counted = keys >= ranks.least_key(order)
        if where is not None:
            counted &= where[tile]
        is_full = counted.all()
        counts[tile] = count = np.full((1, 1), n) if is_full else counted.sum(-1, dtype=np.int64)
        if positions is None:
            keys = keys if is_full else keys * counted
            keys.sort()
            bits[tile] = bits_of(np.take_along_axis(keys, n - 1 - ranks.of(count), -1), order)
        else:
            ranking = np.lexsort((~keys, ~counted))
            positions[tile] = np.take_along_axis(ranking, ranks.of(count), -1)
            bits[tile] = np.take_along_axis(rows[tile], positions[tile], -1)
    bits[counts == 0] = order.padding
    if positions is not None:
        positions[counts == 0] = -1
    return Picked(bits, positions, counts)
