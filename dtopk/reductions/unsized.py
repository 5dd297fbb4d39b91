"""Runs a reduction on rows whose length Dask does not know until it has computed the chunks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from dtopk import local
from dtopk.arrays import Array
from dtopk.core.boxes import Box
from dtopk.reductions.base import Output, Reduction, Region, State


@dataclass(frozen=True)
class Unsized(Reduction):
    """Its state is that of `inner`, followed by the number of entries that each row has had.

    If it `shifts`, every chunk is read as if it began the row, and positions are put right as
    neighbouring states meet. So no chunk has to wait for the lengths of those before it.
    """

    inner: Reduction
    shifts: bool
    operand: int  # one that spans the row
    axes: tuple[int, ...]  # of the row, in that operand

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self.inner.outputs

    @property
    def answer(self) -> tuple[int, ...]:
        return self.inner.answer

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
        return self.inner.finalize(state[:-1], rows)
