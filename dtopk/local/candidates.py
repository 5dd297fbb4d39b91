"""Candidates: how they mark masked entries and padding, and how they become a result."""

from typing import Any

import numpy as np

from dtopk.arrays import (
    Array,
    Candidates,
    Pair,
    is_cupy,
    is_masked,
    namespace,
    on_device_of,
)
from dtopk.core.missing import filled
from dtopk.core.order import Order

# Added to the index of a masked entry. Read as unsigned, indices then run real entries, masked
# entries, padding (-1), which is the order in which those three rank.
MASKED = 1 << 62


def padding(
    like: Array, shape: tuple[int, ...], order: Order, index_dtype: Any = np.int64
) -> Candidates:
    xp = namespace(like)
    bits = xp.full(shape, order.unsigned.type(order.padding), order.unsigned)
    return bits, xp.full(shape, -1, index_dtype)


def pad(candidates: Candidates, length: int, order: Order) -> Candidates:
    """`candidates`, followed by as much padding as makes `length` of them."""
    bits, indices = candidates
    if bits.shape[-1] >= length:
        return candidates
    with on_device_of(bits):
        padded = padding(bits, (*bits.shape[:-1], length), order)
        padded[0][..., : bits.shape[-1]], padded[1][..., : bits.shape[-1]] = bits, indices
    return padded


def shift(indices: Array, offset: int) -> Array:
    """Moves indices along the row, and leaves padding at -1."""
    if not offset:
        return indices
    return namespace(indices).where(indices < 0, -1, indices.astype(np.int64, copy=False) + offset)


def narrowed(indices: Array, n: int) -> Array:
    """`indices` into a row of length `n` as int32, if all can be. A negative `n` is not known."""
    fits = 0 <= n <= 1 << 31 and not has_masked((indices, indices))
    return indices.astype(np.int32, copy=False) if fits else indices


def from_part(values: Array, indices: Array, axis: int, offset: int, order: Order) -> Candidates:
    """Candidates from a result that a user hands back."""
    xp = namespace(values)
    indices = xp.asarray(filled("indices", indices))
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


def to_result(candidates: Candidates, order: Order, masked: bool) -> Pair:
    """Values and indices. The values are a masked array if `masked`."""
    bits, indices = candidates[0], candidates[1].astype(np.int64, copy=False)
    if not masked:
        return order.values(bits), indices
    mask = indices >= MASKED
    return np.ma.masked_array(order.values(bits), mask), indices - MASKED * mask


def may_have_padding(candidates: Candidates) -> bool:
    """Asking a GPU would mean waiting."""
    _, indices = candidates
    return is_cupy(indices) or bool(indices.min(initial=0) < 0)


def has_masked(candidates: Candidates) -> bool:
    _, indices = candidates
    return not is_cupy(indices) and int(indices.max(initial=0)) >= MASKED
