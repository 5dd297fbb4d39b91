"""Candidates: how they mark masked entries and padding, and how they become a result."""

import numpy as np

from dtopk.arrays import Array, Pair, is_cupy, is_masked, namespace
from dtopk.order import Order

# Added to the index of a masked entry. Read as unsigned, indices then run real entries, masked
# entries, padding (-1), which is the order in which those three rank.
MASKED = 1 << 62


def padding(like: Array, shape: tuple[int, ...], order: Order) -> Pair:
    xp = namespace(like)
    bits = xp.full(shape, order.unsigned.type(order.padding), order.unsigned)
    return bits, xp.full(shape, -1, np.int64)


def shift(indices: Array, offset: int) -> Array:
    """Moves indices along the row, and leaves padding at -1."""
    return namespace(indices).where(indices < 0, -1, indices + offset) if offset else indices


def from_part(values: Array, indices: Array, axis: int, offset: int, order: Order) -> Pair:
    """Candidates from a result that a user hands back."""
    xp = namespace(values)
    indices = xp.asarray(indices)
    if indices.size and not is_cupy(indices):  # asking a GPU would mean waiting
        for index in int(indices.min()), int(indices.max()):
            if not -1 <= index < MASKED - offset:
                raise ValueError(
                    f"parts hold the index {index}, which is neither -1 nor a position"
                )
    indices = shift(indices.astype(np.int64, copy=False), offset)
    if is_masked(values):
        indices = np.where(np.ma.getmaskarray(values), indices | MASKED, indices)
        values = values.data
    bits = xp.where(indices < 0, order.unsigned.type(order.padding), order.bits(values))
    return xp.moveaxis(bits, axis, -1), xp.moveaxis(indices, axis, -1)


def to_values(candidates: Pair, axis: int, order: Order, masked: bool) -> Array:
    """The values of a result, with the candidates' axis moved to `axis`."""
    bits, indices = candidates
    values = order.values(bits)
    if masked:
        values = np.ma.masked_array(values, indices >= MASKED)
    return _move_last(values, axis)


def to_indices(candidates: Pair, axis: int, masked: bool) -> Array:
    """The indices of a result, with the candidates' axis moved to `axis`."""
    _, indices = candidates
    if masked:
        indices = np.where(indices >= MASKED, indices - MASKED, indices)
    return _move_last(indices, axis)


def all_real(candidates: Pair) -> bool:
    """Whether there is surely no masked entry and no padding. Asking a GPU would mean waiting."""
    _, indices = candidates
    return not is_cupy(indices) and bool(indices.view(np.uint64).max(initial=0) < MASKED)


def has_masked(candidates: Pair) -> bool:
    _, indices = candidates
    return not is_cupy(indices) and bool(indices.max(initial=0) >= MASKED)


def _move_last(x: Array, axis: int) -> Array:
    return x if axis in (-1, x.ndim - 1) else namespace(x).moveaxis(x, -1, axis)
