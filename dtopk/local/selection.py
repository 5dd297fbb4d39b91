"""Has a back end select in an array of any rank and kind."""

import numpy as np

from dtopk.arrays import Array, Candidates, is_masked, is_on_other_gpu, is_sparse, on_device_of
from dtopk.core.query import Grouping, Query, Within
from dtopk.local import dense, masked, sparse


def select(
    x: Array, axes: tuple[int, ...], query: Query, start: int = 0, within: Within | None = None
) -> Candidates:
    """Candidates for `query` along the ascending `axes`, indexed from the start of `x`.

    An exact query gets fewer than `k` if the rows are shorter, and padding where a row has too few
    entries that are stored and `within` its limits. `start` is where the rows begin in the whole
    row, which decides their windows.
    """
    if is_sparse(x):
        return sparse.select(x, axes, query, within)
    if is_masked(x):
        return masked.select(x, axes, query, start, within)
    if is_on_other_gpu(x):
        with on_device_of(x):
            return select(x, axes, query, start, within)
    bits = query.order.bits(x)
    if within is None:
        return dense.select(bits, axes, query, start)
    return dense.select_within(bits, axes, query, within)


def select_in_groups(x: Array, axis: int, query: Query, grouping: Grouping) -> Candidates:
    """Padded candidates of shape `(*batch, num_groups, k)`, indexed from the start of `x`."""
    if is_sparse(x):
        return sparse.select_in_groups(x, axis, query, grouping)
    if is_masked(x):
        bits, mask = query.order.bits(np.asarray(x.data)), np.ma.getmaskarray(x)
        return masked.select_in_groups(bits, mask, axis, query, grouping)
    with on_device_of(x):
        return dense.select_in_groups(query.order.bits(x), axis, query, grouping)
