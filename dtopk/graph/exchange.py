"""The top of the tree where k is large: states stay on their workers, and only winners travel.

Each state sends its ladder to one task, which finds bounds. Each then sends every chunk of the
result only the entries that can belong in it. `dtopk.local.ladders` has the arithmetic.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task

from dtopk.arrays import Array, Candidates, on_device_of
from dtopk.core.boxes import Box, counted_from
from dtopk.graph.tasks import Graph, Step
from dtopk.local import ladders
from dtopk.local.ladders import Ladder, Spacing
from dtopk.local.transport import sendable
from dtopk.reductions.base import State
from dtopk.reductions.ranking import Ranking

# Dask takes a task of a new name to last half a second, and would move a state to spare it that
# wait. Under one name, the first tasks that read the states show it that the later ones are quick.
_LABEL = "share"


class Run(NamedTuple):
    """A state, as a step, or as a function that gives a task which computes it with a ranking."""

    held: Step | None
    again: Callable[[Any], Task] | None = None


class Exchange(NamedTuple):
    graph: Graph
    ranking: Ranking
    rows: Box
    in_order: bool
    on_host: bool

    def roots(self, runs: Sequence[Run], wanted: Sequence[Box]) -> list[Step]:
        """The outputs for the `wanted` boxes of the result, which come in C order."""
        roots = []
        for sides, own in groupby(wanted, lambda box: box[:-1]):
            roots += self._roots_along_ranks(runs, sides, [box[-1] for box in own])
        return roots

    def _roots_along_ranks(
        self, runs: Sequence[Run], sides: Box, ranges: list[slice]
    ) -> list[Step]:
        ranking, add, depth = self.ranking, self.graph.add, len(self.rows)
        k, box = ranking.query.length, counted_from(self.rows, sides[:depth]) + sides[depth:]
        if ranges == [slice(0, ranking.answer[-1])]:
            ranges = [slice(0, k)]  # a search may keep one more than it gives
        spacing = Spacing.of(k, len(runs), -(-k // max(r.stop - r.start for r in ranges)))
        # Beyond those that a bound vouches for, each run may have one gap's entries that reach it.
        slack = (len(runs) + 1) * spacing.step
        counts = [count for r in ranges for count in (r.start - slack, r.stop)]

        tasks = [run.again(ranking) if run.again else run.held for run in runs]
        rungs = [add(climb, ranking, state, box, spacing, label=_LABEL) for state in tasks]
        bounds = add(bound, ranking, spacing, counts, *rungs)
        states: list[Any] = []
        for run, own in zip(runs, rungs, strict=True):
            if run.again:
                task = run.again(Task(None, shorten, ranking, spacing, own, bounds))
                states.append(add(reselect, ranking, task, box, spacing, own))
            else:
                states.append(run.held)

        roots = []
        for number, ranks in enumerate(ranges):
            ends = 2 * number if counts[2 * number] > 0 else None, 2 * number + 1
            shares = [
                add(share, ranking, state, box, spacing, own, bounds, ends)
                for state, own in zip(states, rungs, strict=True)
            ]
            options = ranks, sides[:depth], self.in_order, self.on_host
            roots.append(add(collect, ranking, *options, *shares))
        return roots


def climb(ranking: Ranking, state: State, box: Box, spacing: Spacing) -> Ladder:
    with on_device_of(state[0]):
        return ladders.ladder(ranking.candidates(state, box), spacing)


def bound(ranking: Ranking, spacing: Spacing, counts: Sequence[int], *rungs: Ladder) -> Candidates:
    return ladders.bounds(rungs, spacing, ranking.query, counts)


def shorten(ranking: Ranking, spacing: Spacing, rungs: Ladder, bounds: Candidates) -> Ranking:
    """The ranking that finds a run again, as far as its first rung below the last bound."""
    _, after = ladders.rungs_around(rungs, spacing, ranking.query, _column(bounds, -1))
    return ranking.with_k(min(ranking.query.length, int(after.max())))


def reselect(ranking: Ranking, state: State, box: Box, spacing: Spacing, before: Ladder) -> State:
    """`state`, if it has the ladder that it had in the first pass, on which the bounds rest."""
    *rungs, real = climb(ranking, state, box, spacing)
    count = rungs[0].shape[-1]
    was = before[0][..., :count], before[1][..., :count]
    if not all(
        map(np.array_equal, (*was, before[2].clip(None, state[0].shape[-1])), (*rungs, real))
    ):
        raise RuntimeError(
            "the input changed between two passes over it; a result this large needs two, so the "
            "input must be the same each time that it is computed, or else persisted"
        )
    return state


def share(
    ranking: Ranking,
    state: State,
    box: Box,
    spacing: Spacing,
    rungs: Ladder,
    bounds: Candidates,
    ends: tuple[int | None, int],
) -> ladders.Share:
    upper, lower = None if ends[0] is None else _column(bounds, ends[0]), _column(bounds, ends[1])
    with on_device_of(state[0]):
        run = ranking.candidates(state, box)
        return ladders.share(run, rungs, spacing, ranking.query, upper, lower)


def collect(
    ranking: Ranking, ranks: slice, rows: Box, in_order: bool, on_host: bool, *shares: ladders.Share
) -> tuple[Array, ...]:
    with on_device_of(shares[0][0]):
        found = ladders.collect(shares, ranking.query, ranks, in_order)
        return tuple(sendable(x, on_host) for x in ranking.unpack(found, rows))


def _column(bounds: Candidates, number: int) -> Candidates:
    return bounds[0][..., number, None], bounds[1][..., number, None]
