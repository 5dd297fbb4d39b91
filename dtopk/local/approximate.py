"""Approximate top-k in one stretch of a row, at a cost that goes by its length."""

import math

from dtopk.arrays import Array, Candidates
from dtopk.core.query import Query
from dtopk.local.candidates import shift
from dtopk.local.merging import merge
from dtopk.local.selection import select


def select_in_stretch(x: Array, axes: tuple[int, ...], query: Query, start: int) -> Candidates:
    """Candidates from rows that begin at `start` of the whole row, and are indexed as in that.

    An aggregating query gets fewer than `k` if the stretch is shorter.
    """
    assert query.windows is not None
    n, count = math.prod(x.shape[axis] for axis in axes), query.windows.count
    if query.k is None or n >= count:
        bits, indices = select(x, axes, query, start)
        return bits, shift(indices, start)
    # It lies in one lap or in two, and has at most one entry of a window in each.
    laps = 1 if start % count + n <= count else 2
    bits, indices = select(x, axes, Query(query.order, laps * query.k))
    ranked = bits, shift(indices, start)
    return ranked if laps == 1 else merge([ranked], query._replace(k=min(query.k, n)))
