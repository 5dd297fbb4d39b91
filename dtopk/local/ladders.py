"""Finds which entries of sorted runs can have a rank in some range, from a few entries of each.

A run's *ladder* is its entries at some fixed ranks, the *rungs*. Each rung vouches for the entries
since the one before it, so the ladders of all runs together give a *bound* that so many entries
surely reach. Rungs and bounds are entries, not values, so they divide ties too. But a rung that
divides no tie in its own run needs no position, and travels without one.

Ladders, bounds and counts are small, and live on the host, so that a GPU is seldom waited for.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array, Candidates, is_cupy, namespace
from dtopk.core.order import Order
from dtopk.core.query import Query
from dtopk.local.candidates import MASKED, narrowed, pad, padding, shift
from dtopk.local.merging import is_real, merge, precedes, ranking

# Rungs or bounds as they travel: their bits, a bitmap of those that have an index, and the indices.
Packed: TypeAlias = tuple[Array, Array, Array]
# Some entries of each row of a run, as flat bits and indices. Then, for each row, how many those
# are, and how many better ones were left out; the last is None if none were.
Share: TypeAlias = tuple[Array, Array, Array, Array | None]

LEAST_GROWTH = 0.03  # closer rungs would take longer to sort than they save in sending
_ANYWHERE = MASKED - 1  # the index of a rung that all real entries of its value reach


class Spacing(NamedTuple):
    """After a rung of rank r, the next comes `step + growth * r` ranks later."""

    step: int
    growth: float
    top: int  # the last rank that is wanted

    @classmethod
    def of(cls, k: int, runs: int, ranges: int) -> "Spacing":
        """That which makes the rungs weigh as much as the entries that are sent in vain."""
        if ranges > 1:
            return cls(max(1, math.isqrt(k // (3 * ranges))), 0.0, k)
        growth = max(LEAST_GROWTH, math.sqrt(runs * math.log(1 + runs) / (2 * k)))
        return cls(max(1, round(growth * k / runs)), growth, k)

    def ranks(self, length: int) -> Array:
        """Those of the rungs of a run of `length`, counted from 1."""
        ranks = _ranks(self)
        return ranks[: ranks.searchsorted(length, "right")]

    def entries_sent(self, count: float, lengths: Sequence[int]) -> float:
        """About what a bound for `count` entries of a row makes runs of these `lengths` send.

        A rung counts as half an entry.
        """
        rungs = int(self.ranks(self.top).searchsorted(lengths, "right").sum())
        return count * (1 + self.growth) + len(lengths) * self.step + rungs / 2


@lru_cache(maxsize=64)
def _ranks(spacing: Spacing) -> Array:
    ranks = [spacing.step]
    while ranks[-1] <= spacing.top:
        ranks.append(ranks[-1] + spacing.step + int(spacing.growth * ranks[-1]))
    return np.array(ranks[:-1], np.int64)


def ladder(run: Candidates, spacing: Spacing, order: Order) -> Packed:
    ranks = spacing.ranks(run[0].shape[-1])
    rungs, following = zip(
        *(np.split(x, 2, -1) for x in at_ranks(run, np.concatenate([ranks, ranks + 1]))),
        strict=True,
    )
    bits, anywhere = rungs[0], np.full(rungs[1].shape, _ANYWHERE)
    divides = precedes(following, (bits, anywhere), order) | ~is_real(rungs[1])
    return packed((bits.copy(), np.where(divides, rungs[1].astype(np.int64), anywhere)))


def has_ladder(run: Candidates, rungs: Candidates, spacing: Spacing) -> bool:
    """Whether `run` could be the beginning of the run that these `rungs` are from."""
    bits, indices = at_ranks(run, spacing.ranks(run[0].shape[-1]))
    old_bits, old_indices = (x[..., : bits.shape[-1]] for x in rungs)
    return np.array_equal(bits, old_bits) and bool(
        ((indices == old_indices) | (old_indices == _ANYWHERE)).all()
    )


def packed(entries: Candidates) -> Packed:
    bits, indices = entries
    has_index = indices != _ANYWHERE
    return bits, np.packbits(has_index), _narrowest(indices[has_index])


def unpacked(entries: Packed, start: int = 0) -> Candidates:
    """`start` is added to the positions."""
    bits, bitmap, listed = entries
    indices = np.full(bits.size, _ANYWHERE)
    indices[np.unpackbits(bitmap, count=bits.size).view(bool)] = shift(listed, start)
    return bits, indices.reshape(bits.shape)


def bounds(
    ladders: Sequence[Candidates], spacing: Spacing, order: Order, counts: Sequence[float]
) -> Candidates:
    """For each of `counts`, the best rung that so many entries surely reach, or else padding."""
    gaps = np.diff(spacing.ranks(spacing.top), prepend=0)
    weights = np.concatenate([gaps[: bits.shape[-1]] for bits, _ in ladders] + [[0]])
    bits, indices = (np.concatenate(side, -1) for side in zip(*ladders, strict=True))
    bits, indices = rungs = pad((bits, indices), len(weights), order)
    places = ranking(rungs, order)
    reached = weights[places].cumsum(-1)[..., :-1]
    first = np.stack([(reached < count).sum(-1) for count in counts], -1)
    chosen = np.take_along_axis(places, first, -1)
    return np.take_along_axis(bits, chosen, -1), np.take_along_axis(indices, chosen, -1)


def bracket(rungs: Candidates, spacing: Spacing, order: Order, bound: Candidates) -> Array:
    """For each row, the least and the most real entries of the run that can reach `bound`."""
    ranks = np.concatenate([[0], spacing.ranks(spacing.top), [spacing.top]])
    count = _count_reaching(rungs, bound, order)
    return ranks[count], ranks[count + 1]


class Sorted(NamedTuple):
    """A run with its ladder. Its positions count from `start`, and those of its rungs from 0."""

    run: Candidates
    rungs: Candidates
    spacing: Spacing
    order: Order
    start: int

    def share(self, upper: Candidates | None, lower: Candidates) -> Share:
        """The real entries that reach the `lower` bound, but not the `upper`."""
        (bits, indices), stops = self.run, self._reaching(lower)
        starts = np.minimum(self._reaching(upper), stops) if upper else np.zeros_like(stops)
        places = _places(bits, starts, counts := stops - starts)
        entries = bits.take(places), _narrowest(shift(indices.take(places), self.start))
        return *entries, _unsigned(counts), _unsigned(starts) if upper else None

    def _reaching(self, bound: Candidates) -> Array:
        length = self.run[0].shape[-1]
        least, most = bracket(self.rungs, self.spacing, self.order, bound)
        unsure = int((most.clip(None, length) - least).max(initial=0))
        bits, indices = at_ranks(self.run, least + np.arange(1, unsure + 1))
        count = _count_reaching((bits, shift(indices, self.start)), bound, self.order)
        return (least + count).clip(None, length)


def joined(shares: Sequence[Share], order: Order) -> Candidates:
    """The entries of each row, share after share, and then padding."""
    bits, indices, counts, _ = zip(*shares, strict=True)
    xp, sizes = namespace(bits[0]), np.array(counts, np.int64)
    stops, listed = sizes.cumsum(0), [xp.concatenate(side) for side in (bits, indices)]
    shape = *stops.shape[1:-1], int(stops.max(initial=0))
    table = padding(listed[0], shape, order, listed[1].dtype)
    places = _places(table[0], stops - sizes, sizes)
    for target, entries in zip(table, listed, strict=True):
        target.reshape(-1)[places] = entries
    return table


def collect(shares: Sequence[Share], query: Query, ranks: slice, in_order: bool) -> Candidates:
    """The entries of those `ranks`, from each run's share of them."""
    table, length = joined(shares, query.order), ranks.stop - ranks.start
    xp, width = namespace(table[0]), table[0].shape[-1]
    if not table[0].size:
        return pad(table, length, query.order)
    left_out = sum(starts.astype(np.int64) for *_, starts in shares if starts is not None)
    firsts = np.clip(ranks.start - left_out, 0, width)
    k = min(width, int(firsts.max()) + length)
    best = merge([table], query._replace(k=k), in_order=in_order)
    if (first := int(firsts.min())) == firsts.max():
        return pad((best[0][..., first:], best[1][..., first:]), length, query.order)
    places = (xp.asarray(firsts) + xp.arange(length)).clip(None, k)
    bits, indices = pad(best, k + 1, query.order)
    return xp.take_along_axis(bits, places, -1), xp.take_along_axis(indices, places, -1)


def at_ranks(run: Candidates, ranks: Array) -> Candidates:
    """The entries of each row at `ranks`, on the host. Its last stands in for those beyond it."""
    *batch, length = run[0].shape
    rows = length * np.arange(math.prod(batch)).reshape(*batch, 1)
    places = namespace(run[0]).asarray(rows + ranks.clip(None, length) - 1)
    bits, indices = (x.take(places) for x in run)
    return (bits.get(), indices.get()) if is_cupy(bits) else (bits, indices)


def _count_reaching(entries: Candidates, bound: Candidates, order: Order) -> Array:
    return (precedes(entries, bound, order) & (entries[1] >= 0)).sum(-1, keepdims=True)


def _places(table: Array, starts: Array, counts: Array) -> Array:
    """The flat places in `table` of `counts` entries from `starts` of each row, on its device.

    `starts` and `counts` have a last axis of length 1, and may have one more in front.
    """
    *batch, length = table.shape
    firsts = (starts + length * np.arange(math.prod(batch)).reshape(*batch, 1)).ravel()
    xp, counts = namespace(table), counts.ravel()
    moves = firsts - ((ends := counts.cumsum()) - counts)
    numbers = xp.arange(int(counts.sum()))
    if is_cupy(table):  # whose `repeat` would wait
        moves, ends = xp.asarray(np.stack([moves, ends]))
        return numbers + moves[xp.searchsorted(ends, numbers, "right")]
    return numbers + moves.repeat(counts)


def _narrowest(indices: Array) -> Array:
    if indices.itemsize < 8:
        return indices
    return narrowed(indices, int(indices.max()) + 1 if indices.size else 0)


def _unsigned(counts: Array) -> Array:
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))
