"""Ends a search for one position in each row early, by listing the few entries that are left.

Counting would need one pass for the rest of the key, and at least one more for the position.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from dtopk.arrays import Array, is_cupy, namespace
from dtopk.core.order import Order
from dtopk.cpu.small import TILE
from dtopk.local.narrowing import Descent
from dtopk.local.ranks import Piece

MOST_LISTED = 1 << 19  # entries of all rows
GPU_TILE = 1 << 23  # elements, whose temporaries take some tens of MiB
Listed: TypeAlias = tuple[Array, Array, Array]  # for each entry its row, its bits and its position


def suits(search: Descent) -> bool:
    if search.rank.shape[1] != 1 or search.intervals.tied.any():
        return False
    return bool(0 < search.sizes.sum() <= MOST_LISTED)


def inside(piece: Piece, order: Order, search: Descent, positions: Array | int) -> Iterator[Listed]:
    """The entries of `piece` that lie in their row's interval."""
    xp, (outers, inners, n) = namespace(piece.bits), piece.bits.shape
    first, last = (
        xp.asarray(a).reshape(outers, inners, 1).astype(order.unsigned)
        for a in search.intervals[:2]
    )
    tile = GPU_TILE if is_cupy(piece.bits) else TILE
    for start in range(0, n, step := max(tile // max(piece.rows, 1), 16)):
        bits = piece.bits[..., start : start + step]
        depths = ~order.keys(bits)
        is_inside = (depths >= first) & (depths <= last)
        if piece.where is not None:
            is_inside &= piece.where[..., start : start + step]
        if (found := xp.flatnonzero(is_inside)).size:
            rows, at = found // bits.shape[-1], found % bits.shape[-1]
            own = start + at + positions if isinstance(positions, int) else positions[start + at]
            yield rows, bits[rows // inners, rows % inners, at], own


def finished(search: Descent, order: Order, listed: Sequence[Listed]) -> Descent:
    """`search`, given all the entries in its intervals."""
    xp = namespace(search.found)
    rows, bits, positions = map(xp.concatenate, zip(*listed, strict=True))
    criteria = xp.stack([a.astype(np.uint64) for a in (positions, ~order.keys(bits), rows)])
    live, ranking = xp.flatnonzero(search.sizes), xp.lexsort(criteria)
    chosen = ranking[xp.searchsorted(rows[ranking], live) + search.rank[live, 0]]
    found, other = search.found.copy(), search.other.copy()
    found[live, 0], other[live, 0] = positions[chosen], bits[chosen]
    empty = search.intervals._replace(first=xp.ones_like(found), last=xp.zeros_like(found))
    return search._replace(intervals=empty, found=found, other=other, sizes=0 * search.sizes)
