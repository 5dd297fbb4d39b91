"""Brings an array of any rank to rows, and has a back end select in them."""

import math

import numpy as np

from dtopk.arrays import Array, Pair, is_masked, is_on_other_gpu
from dtopk.eager.backends import backend_for
from dtopk.eager.candidates import MASKED, padding
from dtopk.order import order_for
from dtopk.query import Query


def select(x: Array, axes: tuple[int, ...], query: Query, start: int = 0) -> Pair:
    """Candidates for `query` along the ascending `axes`, indexed from the start of `x`.

    An exact query gets fewer than `k` if the rows are shorter. `start` is where the rows begin in
    the whole row, which decides their windows.
    """
    if is_masked(x):
        return _select_masked(x, axes, query, start)
    if is_on_other_gpu(x):
        with x.device:
            return select(x, axes, query, start)
    order, k, windows = query.order, query.k, query.windows
    rows, batch = _as_rows(order.bits(x), axes)
    length = query.length if windows else min(query.length, rows.shape[-1])
    shape = (*batch, length)
    if rows.size == 0 or length == 0:
        return padding(x, shape, order)
    if windows:
        bits, indices = backend_for(x).select_windows(rows, k, order, windows, start)
    else:
        bits, indices = backend_for(x).select(rows, length, order, query.sorted)
    if bits.shape == shape:  # needless views of CuPy arrays would slow a small call
        return bits, indices
    return bits.reshape(shape), indices.reshape(shape)


def _as_rows(x: Array, axes: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
    """`x` as `(outer, inner, n)`, a view wherever the strides allow, and the shape of the batch."""
    shape = x.shape
    if axes == (len(shape) - 1,):
        return x.reshape(1, math.prod(shape[:-1]), shape[-1]), shape[:-1]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    # `inner` takes the last axes of the batch, as far back as they form one run in memory.
    inner, run_stride = 1, 0
    for axis in reversed(kept):
        if inner == 1:
            run_stride = x.strides[axis]
        elif shape[axis] != 1 and x.strides[axis] != run_stride * inner:
            break
        inner *= shape[axis]
    outer = math.prod(shape[axis] for axis in kept) // max(inner, 1)
    rows = x.transpose((*kept, *axes)).reshape(outer, inner, math.prod(shape[a] for a in axes))
    return rows, tuple(shape[axis] for axis in kept)


def _select_masked(x: Array, axes: tuple[int, ...], query: Query, start: int) -> Pair:
    order, query = query.order, query._replace(sorted=True)
    data, mask = order.bits(np.asarray(x.data)), np.ma.getmaskarray(x)
    filled = np.where(mask, order.unsigned.type(order.worst), data)
    bits, indices = select(order.values(filled), axes, query, start)
    at_the_bottom = order.keys(bits) == order.floor
    if x.size == 0 or not at_the_bottom.any():
        return bits, indices

    # Masked entries tied with the real entries of the worst value. Rank those again, by tier.
    tiers = (order.keys(filled) > order.floor).view(np.uint8) + ~mask
    tier, tiered = select(tiers, axes, query._replace(order=order_for(tiers.dtype)), start)
    again = at_the_bottom & (indices >= 0)
    rows = _as_rows(data, axes)[0].reshape(*bits.shape[:-1], -1)
    bits = np.where(again, np.take_along_axis(rows, tiered, -1), bits)
    return bits, np.where(again, tiered + MASKED * (tier == 0), indices)
