"""Runs a reduction on rows whose length Dask does not know until it has computed the chunks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from dtopk import local
from dtopk.arrays import Array, Candidates
from dtopk.core.boxes import Box
from dtopk.reductions.base import Region, State
from dtopk.reductions.ranking import Wrapping


@dataclass(frozen=True)
class Unsized(Wrapping):
    """Its state is that of `inner`, followed by the number of entries that each row has had.

    If it `shifts`, every chunk is read as if it began the row, and positions are put right as
    neighbouring states meet. So no chunk has to wait for the lengths of those before it.
    """

    shifts: bool
    operand: int  # one that spans the row
    axes: tuple[int, ...]  # of the row, in that operand

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        n = math.prod(arrays[self.operand].shape[axis] for axis in self.axes)
        return *self.inner.chunk(arrays, at), n

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        *starts, n = accumulate((state[-1] for state in states), initial=0)
        inner = [
            (state[0], local.shift(state[1], start), *state[2:-1]) if self.shifts else state[:-1]
            for state, start in zip(states, starts, strict=True)
        ]
        return *self.inner.combine(inner, in_order), n

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        self.inner.check_length(state[:-1], state[-1])
        return tuple(self.inner.finalize(state[:-1], rows))

    def totals(self, state: State, box: Box) -> State:
        return *self.inner.totals(state[:-1], box), state[-1]

    def shift_after(self, state: State) -> int:
        return int(state[-1]) if self.shifts else 0

    def finalize_ranks(
        self, found: Candidates, rows: Box, ranks: slice, totals: Sequence[State]
    ) -> tuple[Array, ...]:
        inner, n = [own[:-1] for own in totals], sum(own[-1] for own in totals)
        self.inner.check_length(inner[0], n)
        if self.ranking.query.clamped:
            real = slice(max(0, n - ranks.start))
            found = found[0][..., real], found[1][..., real]
        return tuple(self.inner.finalize_ranks(found, rows, ranks, inner))
