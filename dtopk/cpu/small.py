"""Selection in plain NumPy, for work too small to be worth waiting for the compiler."""

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.core.order import Order
from dtopk.core.windows import Windows

TILE = 1 << 17  # elements whose keys stay in cache


def select(rows: Array, k: int, order: Order, sorted: bool) -> Pair:
    *batch, n = rows.shape
    flat, height = rows.reshape(-1, n), max(1, TILE // n)
    positions = np.empty((len(flat), k), np.int64)
    for top in range(0, len(flat), height):
        positions[top : top + height] = _best(order.keys(flat[top : top + height]), k)
    positions = positions.reshape(*batch, k)
    return np.take_along_axis(rows, positions, -1), positions


def _best(keys: Array, k: int) -> Array:
    """Where the `k` greatest keys of each row are, as a stable sort would put them."""
    height, n = keys.shape
    if n <= 4 * k or keys.itemsize == 1:  # NumPy sorts bytes by counting
        return np.argsort(~keys, kind="stable")[:, :k]
    cuts = np.partition(keys, n - k)[:, n - k, None]
    wins = keys >= cuts
    if np.count_nonzero(wins) > height * k:
        ties = keys == cuts
        wins ^= ties
        wins |= ties & (ties.cumsum(-1) <= k - wins.sum(-1, keepdims=True))
    places = np.flatnonzero(wins).reshape(height, k)
    return np.take_along_axis(places, np.argsort(~keys.take(places), kind="stable"), -1) % n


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
