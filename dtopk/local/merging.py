"""Merges candidates from disjoint parts of the same rows."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from dtopk.arrays import Array, Candidates, namespace
from dtopk.core.order import Order, order_for
from dtopk.core.query import Grouping, Query, Within
from dtopk.core.windows import Windows
from dtopk.local import dense, masked
from dtopk.local.candidates import MASKED, has_masked, may_have_padding, padding


def merge(
    parts: Sequence[Candidates], query: Query, *, in_order: bool = False, unpadded: bool = False
) -> Candidates:
    """The best candidates of `parts`, sorted, and padded to `query.length`.

    `in_order` promises that each part is sorted and lies before the next in the row. Equal values
    then already stand in the order of their indices, which saves a sort. `unpadded` promises that
    the parts hold no padding, which saves a GPU a mask and a list of the winners.
    """
    order, xp = query.order, namespace(parts[0][0])
    if query.k is None:
        return reduce(lambda left, right: _better_of(left, right, order), parts)

    *batch, _ = parts[0][0].shape
    if (missing := query.k - sum(bits.shape[-1] for bits, _ in parts)) > 0:
        parts = [*parts, padding(parts[0][0], (*batch, missing), order)]
    bits, indices = (xp.concatenate(a, -1) if a[1:] else a[0] for a in zip(*parts, strict=True))
    total = bits.shape[-1]
    any_masked = has_masked((bits, indices))
    if any_masked or not in_order:
        bits, indices = _take((bits, indices), _by_index(indices))
    candidates = bits, indices
    if query.windows:
        candidates = _take(candidates, _best(_keys(candidates, order), total))
        return _first_of_each_window(candidates, query.k, order, query.windows)
    if any_masked:
        return _take(candidates, _best(_keys(candidates, order), query.k))
    axes, exact = (bits.ndim - 1,), Query(order, query.k)
    if (unpadded and missing <= 0) or not may_have_padding(candidates):
        bits, places = dense.select(bits, axes, exact)
        return bits, indices.take(_flatten(places, total))
    # Padding in the middle would beat a later entry of the worst value, so it does not compete.
    bits, places = dense.select_within(bits, axes, exact, Within(where=indices >= 0))
    indices = indices.take(_flatten(places, total))
    xp.copyto(indices, -1, where=places < 0)
    return bits, indices


def best_of_groups(
    listed: Candidates, query: Query, grouping: Grouping, in_order: bool
) -> Candidates:
    """The best of each group of `listed`, on a new axis. `in_order` is as in `merge`."""
    bits, indices = listed
    groups: Array = grouping.groups
    xp, axis, total = namespace(bits), bits.ndim - 1, bits.shape[-1]
    all_real = bool(is_real(indices).all())
    if not (in_order and all_real):
        # Every row has as many entries of a group, so ordering them by group lines the rows up.
        places = _by_index(indices)
        places = xp.take_along_axis(places, _best(-groups[places], total), -1)
        (bits, indices), groups = _take(listed, places), xp.sort(groups)
    grouping = grouping._replace(groups=groups)
    if all_real:
        best, places = dense.select_in_groups(bits, axis, query, grouping)
    else:
        best, places = masked.select_in_groups(bits, ~is_real(indices), axis, query, grouping)
    is_padding = places < 0
    places &= MASKED - 1
    xp.copyto(places, 0, where=is_padding)
    flat = places.reshape(*bits.shape[:-1], math.prod(places.shape[-2:]))
    indices = indices.take(_flatten(flat, total)).reshape(places.shape)
    xp.copyto(indices, -1, where=is_padding)
    return best, indices


def precedes(left: Candidates, right: Candidates, order: Order) -> Array:
    """Where an entry of `left` is the entry of `right`, or ranks before it."""
    left_keys, right_keys = _keys(left, order), _keys(right, order)
    ours, theirs = (x[1].astype(np.int64, copy=False).view(np.uint64) for x in (left, right))
    return (left_keys > right_keys) | ((left_keys == right_keys) & (ours <= theirs))


def ranking(candidates: Candidates, order: Order) -> Array:
    """The places of a few candidates on the host, best first.

    NumPy sorts them, so that the worker of a GPU need not compile the CPU's kernels as well.
    """
    indices = candidates[1]
    return np.lexsort((indices.view(f"u{indices.itemsize}"), ~_keys(candidates, order)))


def is_real(indices: Array) -> Array:
    return indices >= 0 if indices.itemsize < 8 else indices.view(np.uint64) < np.uint64(MASKED)


def _by_index(indices: Array) -> Array:
    """The places of real entries, then of masked ones, each by position, and then of padding."""
    return _best(~indices.view(f"u{indices.itemsize}"), indices.shape[-1])


def _better_of(left: Candidates, right: Candidates, order: Order) -> Candidates:
    left_wins = precedes(left, right, order)
    where = namespace(left_wins).where
    return where(left_wins, left[0], right[0]), where(left_wins, left[1], right[1])


def _first_of_each_window(ranked: Candidates, k: int, order: Order, windows: Windows) -> Candidates:
    """The first `k` of sorted candidates, counting only the first of each window."""
    indices, xp = ranked[1], namespace(ranked[1])
    window = xp.where(indices < 0, -1, windows.of(indices & np.int64(MASKED - 1)))
    grouping = _best(window, window.shape[-1])
    grouped = xp.take_along_axis(window, grouping, -1)
    leads = xp.ones(window.shape, bool)
    leads[..., 1:] = grouped[..., 1:] != grouped[..., :-1]
    is_first = xp.empty_like(leads)
    xp.put_along_axis(is_first, grouping, leads, -1)
    bits = xp.where(is_first, ranked[0], order.unsigned.type(order.padding))
    return _take((bits, xp.where(is_first, indices, -1)), _best(is_first, k))


def _keys(candidates: Candidates, order: Order) -> Array:
    """Keys in which masked entries and padding tie for last, so that their indices decide."""
    bits, indices = candidates
    return order.keys(bits) * is_real(indices)


def _best(keys: Array, k: int) -> Array:
    """The positions of the `k` greatest keys of each row, as a stable sort would put them."""
    order = order_for(keys.dtype)
    return dense.select(order.bits(keys), (keys.ndim - 1,), Query(order, k))[1]


def _take(candidates: Candidates, places: Array) -> Candidates:
    bits, indices = candidates
    flat = _flatten(places, bits.shape[-1])
    return bits.take(flat), indices.take(flat)


def _flatten(places: Array, length: int) -> Array:
    """Places in rows of `length`, for `take`, which is several times as fast as along an axis."""
    if (rows := math.prod(batch := places.shape[:-1])) == 1:
        return places
    return places + length * namespace(places).arange(rows).reshape(*batch, 1)
