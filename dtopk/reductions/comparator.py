"""XLA's top-k under a caller's comparator, in which all the operands travel together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box
from dtopk.local.comparator import ComparatorQuery, best_entries, merge_entries
from dtopk.local.transport import received, sendable
from dtopk.reductions.base import Axes, Output, Reduction, Region, State


@dataclass(frozen=True)
class Comparison(Reduction):
    """Its state and its outputs are the winners' positions, and then each operand there."""

    axes: tuple[int, ...]
    query: ComparatorQuery
    operands: tuple[Output, ...]
    length: int

    @property
    def outputs(self) -> tuple[Output, ...]:
        return Output("indices", np.dtype(np.int64), -1, is_position=True), *self.operands

    @property
    def answer(self) -> tuple[int, ...]:
        return (self.length,)

    def layout(self, ndim: int) -> Mapping[str, Axes]:
        return {operand.name: range(ndim) for operand in self.operands}

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        operands = [received(x, out.dtype) for x, out in zip(arrays, self.operands, strict=True)]
        return tuple(map(sendable, best_entries(operands, self.axes[0], self.query, at.start)))

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        return tuple(map(sendable, merge_entries(states, self.query)))

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        return state

    @property
    def needs_order(self) -> bool:
        return True  # ties go to the earlier state
