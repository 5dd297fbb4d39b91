"""`topk_logprobs`: the best logits of each row, normalised by a softmax over all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtopk.arrays import Array, Candidates, is_masked, namespace, on_device_of
from dtopk.core import softmax
from dtopk.core.boxes import Box
from dtopk.local.softmax import select
from dtopk.reductions.base import Output, Region, State
from dtopk.reductions.ranking import Wrapping
from dtopk.reductions.topk import RowRanking, in_row


@dataclass(frozen=True)
class Logprobs(Wrapping):
    """Its state is the candidates of `inner`, and then each row's peak and sum."""

    inner: RowRanking  # whose query has a temperature

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", self.inner.axes)

    @property
    def outputs(self) -> tuple[Output, ...]:
        logits, indices = self.inner.outputs
        return logits._replace(dtype=self.inner.query.value_dtype), indices

    @property
    def is_shiftable(self) -> bool:
        return True

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        (x,) = arrays
        bits, indices, peaks, sums = select(x, self.axes, self.inner.query)
        with on_device_of(x):
            return bits, in_row(indices, [x.shape[axis] for axis in self.axes], at), peaks, sums

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        return *self.inner.combine([state[:2] for state in states], in_order), *self._summed(states)

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        (bits, indices, peaks, sums), query = state, self.inner.query
        with on_device_of(bits):
            logits, indices = self.inner.unpack((bits, indices), rows)
            values = softmax.logprobs(bits, sums[..., 0], query.order, query.temperature, peaks)
        return np.ma.masked_array(values, logits.mask) if is_masked(logits) else values, indices

    def totals(self, state: State, box: Box) -> State:
        return state[2][box], state[3][box]

    def finalize_ranks(
        self, found: Candidates, rows: Box, ranks: slice, totals: Sequence[State]
    ) -> tuple[Array, ...]:
        return self.finalize((*found, *self._summed(totals)), rows)

    def check_length(self, state: State, n: int) -> None:
        self.inner.check_length(state[:2], n)

    def _summed(self, states: Sequence[State]) -> tuple[Array, Array]:
        """One peak and one sum for those with which `states` end."""
        xp, temperature = namespace(states[0][0]), self.inner.query.temperature
        with on_device_of(states[0][0]), np.errstate(all="ignore"):
            peaks, sums = (xp.concatenate([state[i] for state in states], -1) for i in (-2, -1))
            peak = peaks.max(-1, keepdims=True)
            return peak, (sums * softmax.weights(peaks, peak, temperature)).sum(-1, keepdims=True)
