"""Runs a ranking on several small blocks of rows as if they were one.

To merge or to send a small array costs as much as a large one, so their candidates are stacked.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from dtopk import local
from dtopk.arrays import Array, Candidates
from dtopk.core.boxes import Box, extent
from dtopk.reductions.base import Chunk, Output, Reduction, Region, State
from dtopk.reductions.ranking import Ranking

Place: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]  # the corner and the shape of a block


@dataclass(frozen=True)
class Stacked(Reduction):
    """Its state is the candidates of some blocks, one below another, and the place of each."""

    inner: Ranking

    @property
    def outputs(self) -> tuple[Output, ...]:
        return self.inner.outputs

    @property
    def answer(self) -> tuple[int, ...]:
        return self.inner.answer

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        return self.fold([(arrays, at)], [], True, 0)

    def fold(
        self, chunks: Iterable[Chunk], earlier: Sequence[State], in_order: bool, room: int
    ) -> State:
        blocks: dict[Place, list[Chunk]] = defaultdict(list)  # `merge` has each once for each part
        for arrays, at in chunks:
            blocks[tuple(side.start for side in at.rows), extent(at.rows)].append((arrays, at))
        found = {place: self.inner.fold(own, [], in_order, room) for place, own in blocks.items()}
        state = self._stack(found, list(found))
        return self.combine([*earlier, state], in_order) if earlier else state

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        found = defaultdict(list)
        for state in states:
            for place, candidates in _unstack(state):
                found[place].append(candidates)
        # Layer i has each block's i-th candidates, so that one merge serves all the blocks.
        layers = [
            self._stack(
                {place: own[i] for place, own in found.items() if i < len(own)}, list(found)
            )
            for i in range(max(map(len, found.values())))
        ]
        if len(layers) == 1:
            return layers[0]
        return *self.inner.combine([layer[:2] for layer in layers], in_order), tuple(found)

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        table = local.padding(state[0], (*extent(rows), state[0].shape[1]), self.inner.query.order)
        for (corner, shape), (bits, indices) in _unstack(state):
            starts = [start - side.start for start, side in zip(corner, rows, strict=True)]
            box = tuple(slice(at, at + size) for at, size in zip(starts, shape, strict=True))
            table[0][box], table[1][box] = bits, indices
        return self.inner.finalize(table, rows)

    def _stack(self, found: Mapping[Place, Candidates], places: Sequence[Place]) -> State:
        """A state for `places`, which has padding where nothing was `found`."""
        height = sum(math.prod(shape) for _, shape in places)
        widest = max((bits for bits, _ in found.values()), key=lambda bits: bits.shape[-1])
        shape = height, widest.shape[-1]
        state = *local.padding(widest, shape, self.inner.query.order), tuple(places)
        for place, views in _unstack(state):
            for view, own in zip(views, found.get(place, ()), strict=False):
                view[..., : own.shape[-1]] = own
        return state


def _unstack(state: State) -> Iterator[tuple[Place, Candidates]]:
    """Views of each block's rows."""
    bits, indices, places = state
    stop = 0
    for place in places:
        start, stop, shape = stop, stop + math.prod(place[1]), (*place[1], bits.shape[1])
        yield place, (bits[start:stop].reshape(shape), indices[start:stop].reshape(shape))
