"""Selection in plain NumPy, for inputs too small to be worth waiting for the compiler."""

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.order import Order
from dtopk.windows import Windows


def select(rows: Array, k: int, order: Order, sorted: bool) -> Pair:
    positions = np.argsort(~order.keys(rows), axis=-1, kind="stable")[..., :k].astype(np.int64)
    return np.take_along_axis(rows, positions, -1), positions


def select_windows(rows: Array, k: int | None, order: Order, windows: Windows, start: int) -> Pair:
    n = rows.shape[-1]
    ranked_bits, ranked = select(rows, n, order, True)
    # Rank n stands for padding, which is what an empty window keeps.
    ranks = np.full((*rows.shape[:-1], windows.count), n)
    outer, inner, rank = np.indices(rows.shape, sparse=True)
    np.minimum.at(ranks, (outer, inner, windows.of(ranked + start)), rank)
    if k is not None:
        ranks = np.sort(ranks)[..., :k]
    one_more = ((0, 0), (0, 0), (0, 1))
    bits = np.pad(ranked_bits, one_more, constant_values=order.unsigned.type(order.padding))
    positions = np.pad(ranked, one_more, constant_values=-1)
    return np.take_along_axis(bits, ranks, -1), np.take_along_axis(positions, ranks, -1)
