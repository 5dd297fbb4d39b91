"""Finds which entries of sorted runs can have a rank in some range, from a few entries of each.

A run's *ladder* is its entries at some fixed ranks, the *rungs*. Each rung vouches for the entries
since the one before it, so the ladders of all runs together give a *bound* that so many entries
surely reach. Rungs and bounds are entries, not values, so they divide ties too.

Ladders, bounds and counts are small, and live on the host, so that a GPU is seldom waited for.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array, Candidates, is_cupy, namespace
from dtopk.core.query import Query
from dtopk.local.candidates import narrowed, pad, padding
from dtopk.local.merging import merge, precedes, ranking

# The rungs of each row as candidates, and how many entries of the row are not padding.
Ladder: TypeAlias = tuple[Array, Array, Array]
# Some entries of each row of a run, as flat bits and indices. Then, for each row, how many those
# are, and how many better ones were left out; the last is None if none were.
Share: TypeAlias = tuple[Array, Array, Array, Array | None]

LEAST_GROWTH = 0.03  # closer rungs would take longer to sort than they save in sending


class Spacing(NamedTuple):
    """After a rung of rank r, the next comes `step + growth * r` ranks later."""

    step: int
    growth: float
    top: int  # the last rank that is wanted

    @classmethod
    def of(cls, k: int, runs: int, ranges: int) -> "Spacing":
        """That which makes the rungs as many as the entries that are sent in vain."""
        if ranges > 1:
            return cls(max(1, math.isqrt(k // (3 * ranges))), 0.0, k)
        growth = max(LEAST_GROWTH, math.sqrt(runs * math.log(1 + runs) / (2 * k)))
        return cls(max(1, round(growth * k / runs)), growth, k)

    def ranks(self, length: int) -> Array:
        """Those of the rungs of a run of `length`, counted from 1."""
        if not self.growth:
            return np.arange(self.step, length + 1, self.step)
        ranks = [self.step]
        while ranks[-1] <= length:
            ranks.append(ranks[-1] + self.step + int(self.growth * ranks[-1]))
        return np.array(ranks[:-1], np.int64)

    def entries_sent(self, lengths: Sequence[int]) -> float:
        """At most how many entries of a row travel, rungs included, for one range of ranks."""
        rungs = sum(len(self.ranks(length)) for length in set(lengths)) / len(set(lengths))
        return self.top * (1 + self.growth) + len(lengths) * (self.step + rungs)


def ladder(run: Candidates, spacing: Spacing) -> Ladder:
    bits, indices = run
    places = namespace(bits).asarray(spacing.ranks(bits.shape[-1]) - 1)
    real = (indices >= 0).sum(-1, keepdims=True)
    bits, indices, real = map(_on_host, (bits.take(places, -1), indices.take(places, -1), real))
    return bits, _narrowest(indices), _narrowest(real)


def bounds(
    ladders: Sequence[Ladder], spacing: Spacing, query: Query, counts: Sequence[int]
) -> Candidates:
    """For each of `counts`, the best rung that so many entries surely reach, or else padding."""
    gaps = np.diff(spacing.ranks(spacing.top), prepend=0)
    weights = np.concatenate([gaps[: bits.shape[-1]] for bits, *_ in ladders] + [[0]])
    bits, indices = (np.concatenate([rungs[side] for rungs in ladders], -1) for side in (0, 1))
    bits, indices = rungs = pad((bits, indices), len(weights), query.order)
    places = ranking(rungs, query.order)
    reached = weights[places].cumsum(-1)[..., :-1]
    first = np.stack([(reached < count).sum(-1) for count in counts], -1)
    chosen = np.take_along_axis(places, first, -1)
    return np.take_along_axis(bits, chosen, -1), np.take_along_axis(indices, chosen, -1)


def rungs_around(rungs: Ladder, spacing: Spacing, query: Query, bound: Candidates) -> Array:
    """For each row, the ranks of the last real rung that reaches `bound`, and of the next rung."""
    ranks = np.concatenate([[0], spacing.ranks(spacing.top), [spacing.top + 1]])
    count = (precedes(rungs[:2], bound, query.order) & (rungs[1] >= 0)).sum(-1, keepdims=True)
    return ranks[count], ranks[count + 1]


def share(
    run: Candidates,
    rungs: Ladder,
    spacing: Spacing,
    query: Query,
    upper: Candidates | None,
    lower: Candidates,
) -> Share:
    """The entries of `run` that may lie between two bounds, without padding."""
    bits, indices = run
    stops = np.minimum(rungs_around(rungs, spacing, query, lower)[1] - 1, rungs[2])
    starts = rungs_around(rungs, spacing, query, upper)[0] if upper else np.zeros_like(stops)
    places = _places(bits, starts, counts := stops - starts)
    entries = bits.take(places), _narrowest(indices.take(places))
    return *entries, _narrowest(counts), starts if upper else None


def collect(shares: Sequence[Share], query: Query, ranks: slice, in_order: bool) -> Candidates:
    """The entries of those `ranks`, from each run's share of them."""
    xp, length = namespace(shares[0][0]), ranks.stop - ranks.start
    stops = np.cumsum([counts for _, _, counts, _ in shares], 0, np.int64)
    width, index_dtype = int(stops.max()), np.result_type(*{own[1].dtype for own in shares})
    bits, indices = padding(shares[0][0], (*stops.shape[1:-1], width), query.order, index_dtype)
    for (own_bits, own_indices, counts, _), own_stops in zip(shares, stops, strict=True):
        if own_bits.size:
            places = _places(bits, own_stops - counts, counts)
            bits.reshape(-1)[places], indices.reshape(-1)[places] = own_bits, own_indices

    left_out = sum(starts for *_, starts in shares if starts is not None)
    firsts = np.clip(ranks.start - left_out, 0, width)
    k = min(width, int(firsts.max()) + length)
    best = merge([(bits, indices)], query._replace(k=k), in_order=in_order)
    if (first := int(firsts.min())) == firsts.max():
        return pad((best[0][..., first:], best[1][..., first:]), length, query.order)
    places = (xp.asarray(firsts) + xp.arange(length)).clip(None, k)
    bits, indices = pad(best, k + 1, query.order)
    return xp.take_along_axis(bits, places, -1), xp.take_along_axis(indices, places, -1)


def _places(table: Array, starts: Array, counts: Array) -> Array:
    """The flat places in `table` of `counts` entries from `starts` of each row, on its device."""
    xp, ends = namespace(table), counts.cumsum(dtype=np.int64)
    moves = np.arange(counts.size) * table.shape[-1] + starts.ravel() - (ends - counts.ravel())
    numbers = xp.arange(int(ends[-1]))
    if is_cupy(table):  # whose `repeat` would wait
        return numbers + xp.asarray(moves)[xp.searchsorted(xp.asarray(ends), numbers, "right")]
    return numbers + moves.repeat(counts.ravel())


def _on_host(x: Array) -> Array:
    return x.get() if is_cupy(x) else x


def _narrowest(indices: Array) -> Array:
    if indices.itemsize < 8:
        return indices
    return narrowed(indices, int(indices.max()) + 1 if indices.size else 0)
