"""`topk_logprobs`: the best logits of each row, normalised by a softmax over all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtopk.arrays import Array, is_masked, namespace, on_device_of
from dtopk.core import softmax
from dtopk.core.boxes import Box
from dtopk.local.softmax import select
from dtopk.reductions.base import Output, Reduction, Region, State
from dtopk.reductions.topk import RowRanking, in_row


@dataclass(frozen=True)
class Logprobs(Reduction):
    """Its state is the candidates of `ranking`, and then each row's peak and sum."""

    ranking: RowRanking  # whose query has a temperature

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", self.ranking.axes)

    @property
    def outputs(self) -> tuple[Output, ...]:
        logits, indices = self.ranking.outputs
        return logits._replace(dtype=self.ranking.query.value_dtype), indices

    @property
    def answer(self) -> tuple[int, ...]:
        return self.ranking.answer

    @property
    def is_shiftable(self) -> bool:
        return True

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        (x,) = arrays
        bits, indices, peaks, sums = select(x, self.axes, self.ranking.query)
        with on_device_of(x):
            return bits, in_row(indices, [x.shape[axis] for axis in self.axes], at), peaks, sums

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        candidates = self.ranking.combine([state[:2] for state in states], in_order)
        xp, temperature = namespace(states[0][0]), self.ranking.query.temperature
        with on_device_of(states[0][0]), np.errstate(all="ignore"):
            peaks, sums = (xp.concatenate([state[i] for state in states], -1) for i in (2, 3))
            peak = peaks.max(-1, keepdims=True)
            sums = (sums * softmax.weights(peaks, peak, temperature)).sum(-1, keepdims=True)
        return *candidates, peak, sums

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        (bits, _, _, sums), query = state, self.ranking.query
        with on_device_of(bits):
            logits, indices = self.ranking.finalize(state[:2], rows)
            values = softmax.logprobs(bits, sums[..., 0], query.order, query.temperature)
        return np.ma.masked_array(values, logits.mask) if is_masked(logits) else values, indices

    def check_length(self, state: State, n: int) -> None:
        self.ranking.check_length(state[:2], n)
