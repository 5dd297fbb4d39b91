"""The CPU back end for rows that are not full. `eager.backends.RaggedBackend` describes it.

Small inputs take one way in plain NumPy, in which every entry gets a group.
"""

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.core.query import clipped
from dtopk.cpu.loading import load


def select_within(
    rows: Array,
    k: int,
    order: Order,
    sorted: bool,
    starts: Array | None,
    lengths: Array | None,
    where: Array | None,
) -> Candidates:
    if rows.size > cpu.SMALL:
        found: Candidates = load("dtopk.cpu.ranges").within(
            rows, k, order, sorted, starts, lengths, where
        )
        return found
    n = rows.shape[2]
    begins, ends = (np.reshape(bound, (-1, 1)) for bound in clipped(starts, lengths, n))
    competes = (begins <= np.arange(n)) & (np.arange(n) < ends)
    if where is not None:
        competes = competes & where.reshape(-1, n)
    bits, positions = _sort_by_group(rows, k, order, np.where(competes, 0, -1), 1, None)
    return bits[:, 0], positions[:, 0]


def select_segments(
    rows: Array, k: int, order: Order, sorted: bool, offsets: Array, labels: Array | None = None
) -> Candidates:
    if rows.size > cpu.SMALL:
        found: Candidates = load("dtopk.cpu.ranges").segments(
            rows, k, order, sorted, offsets, labels
        )
        return found
    groups = np.searchsorted(offsets, np.arange(rows.shape[2]), "right") - 1
    return _sort_by_group(rows, k, order, groups, len(offsets) - 1, labels)


def select_groups(
    rows: Array,
    k: int,
    order: Order,
    sorted: bool,
    groups: Array,
    num_groups: int,
    labels: Array | None = None,
) -> Candidates:
    if rows.size <= cpu.SMALL:
        return _sort_by_group(rows, k, order, groups, num_groups, labels)
    if (offsets := _offsets_of(groups, num_groups)) is not None:
        return select_segments(rows, k, order, sorted, offsets, labels)
    found: Candidates = load("dtopk.cpu.heaps").select(rows, k, order, groups, num_groups, labels)
    return found


def _offsets_of(groups: Array, num_groups: int) -> Array | None:
    """The bounds of `groups`, if they are consecutive. Shuffled ones show it within a few."""
    for head in groups[:1024], groups:
        if (head[1:] < head[:-1]).any():
            return None
    fits = num_groups <= np.iinfo(groups.dtype).max  # or NumPy has to widen all of `groups`
    return np.searchsorted(groups, np.arange(num_groups + 1, dtype=groups.dtype if fits else int))


def _sort_by_group(
    rows: Array, k: int, order: Order, groups: Array, num_groups: int, labels: Array | None
) -> Candidates:
    """`groups` broadcasts to the rows, taken as one axis."""
    rows = rows.reshape(-1, rows.shape[2])
    groups = np.broadcast_to(groups, rows.shape)
    row, position = np.nonzero((groups >= 0) & (groups < num_groups))
    found, lists = rows[row, position], row * num_groups + groups[row, position]
    ranking = np.lexsort((~order.keys(found), lists))
    lists = lists[ranking]
    places = np.arange(len(lists)) - np.searchsorted(lists, lists)
    wins = places < k
    winners, targets = ranking[wins], lists[wins] * k + places[wins]

    shape = len(rows), num_groups, k
    bits = np.full(shape, order.unsigned.type(order.padding))
    positions = np.full(shape, -1, np.int64)
    bits.put(targets, found[winners])
    positions.put(targets, position[winners] if labels is None else labels[position[winners]])
    return bits, positions
