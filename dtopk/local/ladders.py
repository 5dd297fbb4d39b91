"""Finds which entries of sorted runs can have a rank in some range, from a few entries of each.

A run's *ladder* is its entries at some fixed ranks, the *rungs*. Each rung vouches for the entries
since the one before it, so the ladders of all runs together give a *bound* that so many entries
surely reach. Rungs and bounds are entries, not values, so they divide ties too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array, Candidates, Pair, namespace
from dtopk.core.query import Query
from dtopk.local.candidates import narrowed, pad, padding
from dtopk.local.merging import merge, precedes, ranking

# Some entries of each row of a run, as flat bits and indices. Then, for each row, how many those
# are, and how many better ones were left out; the last is None if none were.
Share: TypeAlias = tuple[Array, Array, Array, Array | None]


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
        growth = math.sqrt(runs * math.log(1 + runs) / (2 * k))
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


def ladder(run: Candidates, spacing: Spacing) -> Candidates:
    bits, indices = run
    places = namespace(bits).asarray(spacing.ranks(bits.shape[-1]) - 1)
    return bits.take(places, -1), _narrowest(indices.take(places, -1))


def bounds(
    ladders: Sequence[Candidates], spacing: Spacing, query: Query, counts: Sequence[int]
) -> Candidates:
    """For each of `counts`, the best rung that so many entries surely reach, or else padding."""
    xp, gaps = namespace(ladders[0][0]), np.diff(spacing.ranks(spacing.top), prepend=0)
    weights = xp.asarray(np.concatenate([gaps[: bits.shape[-1]] for bits, _ in ladders] + [[0]]))
    joined = tuple(xp.concatenate(arrays, -1) for arrays in zip(*ladders, strict=True))
    bits, indices = rungs = pad(joined, len(weights), query.order)
    places = ranking(rungs, query.order)
    reached = weights[places].cumsum(-1)[..., :-1]
    first = xp.stack([(reached < count).sum(-1) for count in counts], -1)
    chosen = xp.take_along_axis(places, first, -1)
    return xp.take_along_axis(bits, chosen, -1), xp.take_along_axis(indices, chosen, -1)


def reach(
    rungs: Candidates, spacing: Spacing, query: Query, bound: Candidates, most: Array = None
) -> Pair:
    """For each row, the ranks of the last rung that reaches `bound`, and of the one after it."""
    xp = namespace(rungs[0])
    ranks = xp.asarray(np.concatenate([[0], spacing.ranks(spacing.top), [spacing.top + 1]]))
    count = precedes(rungs, bound, query.order).sum(-1, keepdims=True)
    count = count if most is None else xp.minimum(count, most)
    return ranks[count], ranks[count + 1]


def share(
    run: Candidates, spacing: Spacing, query: Query, upper: Candidates | None, lower: Candidates
) -> Share:
    """The entries of `run` that may lie between two bounds, without padding."""
    bits, indices = run
    xp, rungs = namespace(bits), ladder(run, spacing)
    stops = (reach(rungs, spacing, query, lower)[1] - 1).clip(None, bits.shape[-1])
    starts = xp.zeros_like(stops)
    if upper:  # padding is never counted as left out, since it is never sent either
        real = (rungs[1] >= 0).sum(-1, keepdims=True)
        starts = reach(rungs, spacing, query, upper, real)[0]
    window = slice(int(starts.min()), int(stops.max()))
    places = xp.arange(window.start, window.stop)
    sent = (places >= starts) & (places < stops) & (indices[..., window] >= 0)
    counts = xp.count_nonzero(sent, -1).reshape(stops.shape).astype(np.int32)
    entries = bits[..., window][sent], _narrowest(indices[..., window][sent])
    return *entries, counts, starts if upper else None


def collect(shares: Sequence[Share], query: Query, ranks: slice, in_order: bool) -> Candidates:
    """The entries of those `ranks`, from each run's share of them."""
    xp, length = namespace(shares[0][0]), ranks.stop - ranks.start
    totals: Array = sum(counts.astype(np.int64) for _, _, counts, _ in shares)
    width, batch = int(totals.max()), totals.shape[:-1]
    index_dtype = np.result_type(*{own[1].dtype for own in shares})
    bits, indices = padding(totals, (*batch, width), query.order, index_dtype)
    stops = xp.zeros_like(totals)
    for own_bits, own_indices, counts, _ in shares:
        starts, stops = stops, stops + counts
        if own_bits.size:
            window = slice(int(starts.min()), int(stops.max()))
            places = xp.arange(window.start, window.stop)
            own = (places >= starts) & (places < stops)
            bits[..., window][own], indices[..., window][own] = own_bits, own_indices

    left_out = sum(starts for *_, starts in shares if starts is not None)
    firsts = (ranks.start - left_out + xp.zeros_like(totals)).clip(0, width)
    k = min(width, int(firsts.max()) + length)
    best = merge([(bits, indices)], query._replace(k=k), in_order=in_order)
    if not ranks.start:
        return pad(best, length, query.order)
    places = (firsts + xp.arange(length)).clip(None, k)
    bits, indices = pad(best, k + 1, query.order)
    return xp.take_along_axis(bits, places, -1), xp.take_along_axis(indices, places, -1)


def _narrowest(indices: Array) -> Array:
    return narrowed(indices, int(indices.max()) + 1 if indices.size else 0)
