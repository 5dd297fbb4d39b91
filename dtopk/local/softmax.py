"""The winners among logits in memory, with what normalises them. See `dtopk.core.softmax`."""

import numpy as np

from dtopk.arrays import Array, is_cupy, is_masked, namespace, on_device_of
from dtopk.core import softmax
from dtopk.core.query import Query
from dtopk.cpu.loading import load
from dtopk.local import masked
from dtopk.local.candidates import padding
from dtopk.local.rows import as_rows


def select(x: Array, axes: tuple[int, ...], query: Query) -> tuple[Array, Array, Array, Array]:
    """Sorted candidates, and each row's peak and sum. The last two are float64, on a last axis."""
    order = query.order
    if is_masked(x):  # masked logits have no probability
        *_, peaks, sums = select(x.filled(-np.inf), axes, query._replace(k=1))
        return *masked.select(x, axes, query, 0, None), peaks, sums
    with on_device_of(x):
        xp, (rows, batch) = namespace(x), as_rows(order.bits(x), axes)
        k = min(query.length, rows.shape[-1])
        if not rows.size or not k:
            nothing = xp.full((*batch, 1), -np.inf), xp.zeros((*batch, 1))
            return *padding(rows, (*batch, k), order), *nothing
        backend = load("dtopk.gpu.softmax" if is_cupy(x) else "dtopk.cpu.softmax")
        bits, indices, sums = backend.select_and_sum(rows, k, order, query.temperature)
        bits, indices = bits.reshape(*batch, k), indices.reshape(*batch, k)
        return bits, indices, softmax.widened(bits[..., :1], order), sums.reshape(*batch, 1)
