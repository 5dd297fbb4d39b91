"""Selection in a masked array, whose masked entries rank after all others and before padding."""

from collections.abc import Callable

import numpy as np

from dtopk.arrays import Array, Candidates, namespace
from dtopk.core.order import order_for
from dtopk.core.query import Grouping, Query, Within
from dtopk.local import dense
from dtopk.local.candidates import MASKED
from dtopk.local.rows import as_rows, beside

_BOOLS = order_for(np.dtype(bool))


def select(
    x: Array, axes: tuple[int, ...], query: Query, start: int, within: Within | None
) -> Candidates:
    data, mask = query.order.bits(np.asarray(x.data)), np.ma.getmaskarray(x)
    query = query._replace(sorted=True)
    if query.windows:
        return _by_tiers(data, mask, axes, query, lambda a, q: dense.select(a, axes, q, start))

    within = within or Within()
    visible = ~mask if within.where is None else beside(mask, within.where) > mask
    bits, indices = dense.select_within(data, axes, query, within._replace(where=visible))
    if not (vacant := indices < 0).any():
        return bits, indices
    # The first masked entries of a row take the places that are left.
    is_masked, firsts = dense.select_within(
        _BOOLS.bits(mask), axes, query._replace(order=_BOOLS), within
    )
    places = (vacant.cumsum(-1) - 1).clip(0)
    fills = vacant & (np.take_along_axis(is_masked, places, -1) != 0)
    firsts = np.take_along_axis(firsts, places, -1)
    bits = np.where(fills, _bits_at(data, axes, firsts), bits)
    return bits, np.where(fills, firsts + MASKED, indices)


def select_in_groups(
    data: Array, mask: Array, axis: int, query: Query, grouping: Grouping
) -> Candidates:
    def select(bits: Array, query: Query) -> Candidates:
        return dense.select_in_groups(bits, axis, query, grouping)

    return _by_tiers(data, mask, (axis,), query._replace(sorted=True), select)


def _by_tiers(
    data: Array,
    mask: Array,
    axes: tuple[int, ...],
    query: Query,
    select: Callable[[Array, Query], Candidates],
) -> Candidates:
    """For the kernels that take no mask: a masked entry competes with the worst value."""
    order = query.order
    filled = np.where(mask, order.unsigned.type(order.worst), data)
    bits, indices = select(filled, query)
    again = (order.keys(bits) == order.floor) & (indices >= 0)
    if not again.any():
        return bits, indices

    # Masked entries tied with the real entries of the worst value. Rank those again, by tier.
    tiers = (order.keys(filled) > order.floor).view(np.uint8) + ~mask
    tier, tiered = select(tiers, query._replace(order=order_for(tiers.dtype)))
    bits = np.where(again, _bits_at(data, axes, tiered), bits)
    return bits, np.where(again, tiered + MASKED * (tier == 0), indices)


def _bits_at(data: Array, axes: tuple[int, ...], positions: Array) -> Array:
    rows, _ = as_rows(data, axes)
    found = namespace(data).take_along_axis(rows, positions.reshape(*rows.shape[:2], -1), -1)
    return found.reshape(positions.shape)
