"""Quantiles near one end of rows that come in several chunks: one pass keeps that end of each."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dtopk import local
from dtopk.arrays import Array, is_masked, namespace, on_device_of
from dtopk.core.boxes import Box, extent
from dtopk.core.order import Order, order_for
from dtopk.core.query import Query
from dtopk.core.ranks import Ranks, has_nan
from dtopk.local.rows import beside
from dtopk.local.transport import received
from dtopk.reductions.base import Chunk, Output, Reduction, Region, State
from dtopk.reductions.narrowing import Settled
from dtopk.reductions.topk import RowRanking

# Up to these sizes, to keep all the winners in one pass is quicker than to count in several.
LARGEST_K, MOST_ENTRIES = 1 << 16, 1 << 22
LARGEST_SHARE = 1 / 8  # of a row


def is_worth_keeping(k: int, rows: float) -> bool:
    return k <= LARGEST_K and k * rows <= MOST_ENTRIES


@dataclass(frozen=True)
class Tail(Reduction):
    """Its state is that of `ranking`, and then how many entries count, without NaN and with it."""

    goal: Reduction
    axes: tuple[int, ...]
    ranks: Ranks
    ranking: RowRanking

    @classmethod
    def of(
        cls, goal: Reduction, order: Order, ranks: Ranks, rows: Box, n: float, padded: bool
    ) -> Self | None:
        """None if the ranks are not all near one end. Rows with a `where` must be `padded`."""
        if math.isnan(n) or not ranks.shares:
            return None
        from_low, from_high = max(ranks.shares), 1 - min(ranks.shares)
        share = min(from_low, from_high)
        k = min(math.ceil(share * n) + 3, int(n))  # no method's pair lies further in
        if share > LARGEST_SHARE or not (k and is_worth_keeping(k, math.prod(extent(rows)))):
            return None
        query = Query(order_for(order.dtype, largest=from_high < from_low), k, padded=padded)
        return cls(goal, goal.axes, ranks, RowRanking(goal.axes, query))

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self.goal.outputs

    @property
    def answer(self) -> tuple[int, ...]:
        return self.goal.answer

    def state_bytes(self, rows: int) -> int:
        return self.ranking.state_bytes(rows)

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        return self.fold([(arrays, at)], [], True, 0)

    def fold(
        self, chunks: Iterable[Chunk], earlier: Sequence[State], in_order: bool, room: int
    ) -> State:
        counts = sum(state[-1] for state in earlier)

        def counted() -> Iterator[Chunk]:
            nonlocal counts
            for (x, where), at in chunks:
                with on_device_of(x):
                    counts = counts + self._counts_of(x, where)
                yield (x,) if where is None else (x, None, None, where), at
                del x, where  # before the next chunk is computed

        best = self.ranking.fold(counted(), [state[:-1] for state in earlier], in_order, room)
        return *best, counts

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        best = self.ranking.combine([state[:-1] for state in states], in_order)
        return *best, sum(state[-1] for state in states)

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        query, xp = self.ranking.query, namespace(state[0])
        bits, _ = local.pad(state[:-1], query.length, query.order)
        counts, competing = state[-1].reshape(2, -1)
        places = self.ranks.of(counts)
        if query.order.largest:
            places = xp.maximum(counts[:, None] - 1 - places, 0)
        found = xp.take_along_axis(bits.reshape(-1, query.length), places, -1)
        return self.goal.finalize(Settled(found, None, counts, competing, bits.shape[:-1]), rows)

    def _counts_of(self, x: Array, where: Array | None) -> Array:
        data, xp = np.asarray(x.data) if is_masked(x) else x, namespace(x)
        within = xp.ones((), bool) if where is None else beside(data, where)
        if is_masked(x):
            within = within > np.ma.getmask(x)
        data = received(data, self.ranking.query.order.dtype)
        with np.errstate(invalid="ignore"):
            counted = data == data if has_nan(data.dtype) else within
        flags = counted if where is None and not is_masked(x) else counted & within, within
        return xp.stack([_count(own, data.shape, self.axes) for own in flags])


def _count(flags: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """Most often all are true, which is far quicker to find out."""
    xp, batch = namespace(flags), [size for axis, size in enumerate(shape) if axis not in axes]
    if flags.all():
        return xp.full(batch, math.prod(shape[axis] for axis in axes), np.int64)
    return xp.asarray(xp.broadcast_to(flags, shape).sum(axes, np.int64))
