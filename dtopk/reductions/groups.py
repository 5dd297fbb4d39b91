"""`group_topk`: the best entries of each group of a row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtopk import local
from dtopk.arrays import Array, Candidates, namespace, on_device_of
from dtopk.core.boxes import Box, whole
from dtopk.core.groups import check_groups, check_offsets
from dtopk.core.query import Grouping
from dtopk.local.candidates import narrowed
from dtopk.local.merging import best_of_groups
from dtopk.local.rows import beside, widened
from dtopk.reductions.base import Axes, Region, State
from dtopk.reductions.ranking import Ranking


@dataclass(frozen=True)
class GroupRanking(Ranking):
    """Its operands are `x`, `groups` and `offsets`, of which one is None.

    A state lists only the entries that there are, since a chunk usually holds few of each group. It
    is candidates, group after group and best first, the group of each, and the last of the offsets.
    """

    num_groups: int
    by_offsets: bool = False

    @property
    def answer(self) -> tuple[int, ...]:
        return self.num_groups, self.query.length

    def layout(self, ndim: int) -> Mapping[str, Axes]:
        return {"x": range(ndim), "groups": self.axes, "offsets": [None]}

    @property
    def is_shiftable(self) -> bool:
        return not self.by_offsets

    def run(self, arrays: Sequence[Any], shape: Sequence[int]) -> tuple[Array, ...]:
        # Listing the entries would make the host wait for a GPU.
        grouping = Grouping(self.num_groups, *arrays[1:])
        found = local.select_in_groups(arrays[0], self.axes[0], self.query, grouping)
        return super().finalize(found, ())

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        x, groups, offsets = arrays
        (axis,), n = self.axes, x.shape[self.axes[0]]
        if self.by_offsets:
            check_offsets(offsets := widened(offsets), math.nan)
            held, sizes, grouping = _held_between(offsets, at.start, n)
        else:
            if len(groups) != n:
                raise ValueError(f"a chunk of x is {n} long, but its chunk of groups {len(groups)}")
            check_groups(groups := widened(groups), self.num_groups)
            held, sizes, grouping = _held_among(groups, self.num_groups)
        query = self.query._replace(k=self._most(sizes), sorted=True)
        bits, indices, listed = _listed(
            local.select_in_groups(x, axis, query, grouping), held, sizes
        )
        indices = narrowed(local.shift(indices, at.start), at.row_shape[0])
        return bits, indices, listed, offsets[-1] if self.by_offsets else 0

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        xp = namespace(states[0][0])
        with on_device_of(states[0][0]):
            bits, indices, groups = (xp.concatenate([s[i] for s in states], -1) for i in range(3))
            held, sizes, grouping = _held_among(groups, self.num_groups)
            query = self.query._replace(k=self._most(sizes), sorted=True)
            best = best_of_groups((bits, indices), query, grouping, in_order)
            return *_listed(best, held, sizes), states[0][3]

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        return super().finalize(self.candidates(state, whole([self.num_groups])), rows)

    def candidates(self, state: State, box: Box) -> Candidates:
        """Those in `box`, whose last side says which groups, with an axis for the groups."""
        bits, indices, groups = state[:3]
        xp, (*rows, wanted) = namespace(bits), box
        with on_device_of(bits):
            own = slice(*xp.searchsorted(groups, xp.asarray([wanted.start, wanted.stop])).tolist())
            bits, indices, groups = bits[*rows, ..., own], indices[*rows, ..., own], groups[own]
            ranks = xp.arange(len(groups)) - xp.searchsorted(groups, groups)
            width = int(ranks.max()) + 1 if len(ranks) else 0
            shape = *bits.shape[:-1], wanted.stop - wanted.start, width
            table = local.padding(bits, shape, self.query.order, indices.dtype)
            for target, listed in zip(table, (bits, indices), strict=True):
                target[..., groups - wanted.start, ranks] = listed
        return table

    def totals(self, state: State, box: Box) -> State:
        return (state[3],)

    def restore(self, result: Sequence[Array], operands: Sequence[Any]) -> State:
        """A group is known by its members, since `result` may have other numbers for groups."""
        bits, indices = super().restore(result, operands)
        positions = result[1].reshape(-1, *indices.shape[-2:])
        sizes = (positions >= 0).sum(-1).max(0)
        occupied = np.flatnonzero(sizes)
        held = operands[1][positions.max((0, 2))[occupied]].astype(np.int64)
        own = occupied[order := np.argsort(held)]
        return *_listed((bits[..., own, :], indices[..., own, :]), held[order], sizes[own]), 0

    def check_length(self, state: State, n: int) -> None:
        if self.by_offsets:
            check_offsets(state[-1][None], n)

    def _most(self, sizes: Array) -> int:
        return min(self.query.length, int(sizes.max()) if len(sizes) else 0)


def _held_between(offsets: Array, start: int, n: int) -> tuple[Array, Array, Grouping]:
    """The groups that reach into `n` positions from `start`, their sizes there, and the bounds."""
    xp = namespace(offsets)
    first, last = xp.searchsorted(offsets, xp.asarray([start, start + n]), "right").tolist()
    first, last = max(first - 1, 0), min(last, len(offsets) - 1)
    bounds = offsets[first : last + 1].astype(np.int64).clip(start, start + n) - start
    return xp.arange(first, last), xp.diff(bounds), Grouping(last - first, offsets=bounds)


def _held_among(groups: Array, num_groups: int) -> tuple[Array, Array, Grouping]:
    """The groups that occur in `groups`, their sizes, and `groups` as places among those."""
    xp = namespace(groups)
    if len(groups) and num_groups <= 8 * len(groups):  # then counting is quicker than sorting
        bins = groups.clip(-1, num_groups).astype(np.int64) + 1
        sizes = xp.bincount(bins, minlength=num_groups + 2)
        numbers = xp.arange(-1, num_groups + 1)
    else:
        numbers, bins, sizes = xp.unique(groups, return_inverse=True, return_counts=True)
    occurs = (sizes > 0) & (numbers >= 0) & (numbers < num_groups)
    held, places = numbers[occurs].astype(np.int64), xp.where(occurs, occurs.cumsum() - 1, -1)
    return held, sizes[occurs], Grouping(len(held), places[bins])


def _listed(table: Candidates, held: Array, sizes: Array) -> tuple[Array, Array, Array]:
    """The candidates of the groups `held` without the places that their `sizes` leave empty."""
    bits, indices = table
    with on_device_of(bits):
        xp, width = namespace(bits), bits.shape[-1]
        places = xp.flatnonzero(xp.arange(width) < beside(bits, sizes)[:, None])
        flat = *bits.shape[:-2], len(held) * width
        groups = beside(bits, held)[places // max(width, 1)]
        bits, indices = bits.reshape(flat), indices.reshape(flat)
        if len(places) == flat[-1]:
            return bits, indices, groups
        return bits.take(places, -1), indices.take(places, -1), groups
