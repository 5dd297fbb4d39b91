"""The top of the tree where k is large: states stay on their workers, and only winners travel.

Each state sends its ladder to one task, which finds bounds. Each then sends every chunk of the
result only the entries that can belong in it. `dtopk.local.ladders` has the arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from dask.task_spec import Task

from dtopk.arrays import Array, Candidates, on_device_of
from dtopk.core.boxes import Box, counted_from
from dtopk.core.query import Query
from dtopk.graph.steps import cut
from dtopk.graph.tasks import Graph, Step
from dtopk.local import ladders
from dtopk.local.ladders import Packed, Spacing
from dtopk.local.merging import merge
from dtopk.local.transport import sendable
from dtopk.reductions.base import State
from dtopk.reductions.ranking import Ranked

# Dask takes a task of a new name to last half a second, and would move a state to spare it that
# wait. Under one name, the first tasks that read the states show it that the later ones are quick.
_LABEL = "share"
# Over the entries that would fill k windows if they fell at random, since neighbours do not.
SPARE_FOR_WINDOWS = 1.2

Ladder: TypeAlias = tuple[Packed, int]  # with how far its run moves the positions of later runs
Bounds: TypeAlias = tuple[Packed, list[int] | None]  # with the start of each run, unless all are 0
Share: TypeAlias = tuple[Any, ...]  # a `ladders.Share`, and then the totals of its state


class Run(NamedTuple):
    """A state, as a step, or as a function that gives a task which computes it with a ranking."""

    held: Step | None
    again: Callable[[Any], Task] | None = None


def entries_wanted(query: Query) -> float:
    """How many of the best entries of all runs the first bound is for.

    Approximate top-k keeps only one of a window, and different runs may have the same windows.
    """
    if not (windows := query.windows):
        return query.length
    filled = query.length / windows.count
    return SPARE_FOR_WINDOWS * -windows.count * math.log1p(-filled) if filled < 1 else math.inf


class Exchange(NamedTuple):
    graph: Graph
    reduction: Ranked
    rows: Box
    in_order: bool
    on_host: bool

    def roots(self, runs: Sequence[Run], wanted: Sequence[Box]) -> list[Step]:
        """The outputs for the `wanted` boxes of the result, which come in C order."""
        roots, query = [], self.reduction.ranking.query
        (*_, length), everything = self.reduction.answer, [slice(0, query.length)]
        for sides, own in groupby(wanted, lambda box: box[:-1]):
            ranges = [box[-1] for box in own]
            if ranges == [slice(0, length)]:
                roots += self._roots_along_ranks(runs, sides, everything)
            elif query.length == length and not query.windows:
                roots += self._roots_along_ranks(runs, sides, ranges)
            else:  # which entries a search or a window drops is known only from the whole row
                (whole,) = self._roots_along_ranks(runs, sides, everything)
                roots += [self.graph.add(cut, whole, (..., ranks)) for ranks in ranges]
        return roots

    def _roots_along_ranks(
        self, runs: Sequence[Run], sides: Box, ranges: list[slice]
    ) -> list[Step]:
        reduction, add, depth = self.reduction, self.graph.add, len(self.rows)
        query, box = reduction.ranking.query, counted_from(self.rows, sides[:depth]) + sides[depth:]
        box = tuple(slice(None) if math.isnan(side.stop) else side for side in box)
        count = -(-query.length // max(r.stop - r.start for r in ranges))
        part = Part(reduction, box, Spacing.of(query.length, len(runs), count))
        # Beyond those that a bound vouches for, each run may have one gap's entries that reach it.
        slack = (len(runs) + 1) * part.spacing.step
        counts: list[float] = [count for r in ranges for count in (r.start - slack, r.stop)]
        counts[-1] = entries_wanted(query) if query.windows else counts[-1]

        tasks = [run.again(reduction) if run.again else run.held for run in runs]
        rungs = [add(climb, part, state, label=_LABEL) for state in tasks]
        bounds = add(bound, part, counts, *rungs)
        states: list[Any] = [run.held for run in runs]
        for number, (run, own) in enumerate(zip(runs, rungs, strict=True)):
            if run.again:
                task = run.again(Task(None, shorten, part, number, own, bounds))
                states[number] = add(reselect, part, task, own)

        def shares(bounds: Step, upper: int | None, lower: int) -> list[Step]:
            return [
                add(share, part, number, state, own, bounds, upper, lower)
                for number, (state, own) in enumerate(zip(states, rungs, strict=True))
            ]

        roots = []
        for number, ranks in enumerate(ranges):
            sent = shares(bounds, 2 * number if counts[2 * number] > 0 else None, 2 * number + 1)
            options, first = (reduction, ranks, self.in_order), None
            if query.windows:  # a second round, which is empty unless the first fell short
                first = add(winners, *options, *sent, label="collect")
                sent = shares(add(lowered, first, bounds, label="bound"), 0, 1)
            roots.append(add(collect, *options, sides[:depth], self.on_host, first, *sent))
        return roots


class Part(NamedTuple):
    """What the tasks know that exchange the rows in `box` of each state."""

    reduction: Ranked
    box: Box
    spacing: Spacing

    @property
    def query(self) -> Query:
        return self.reduction.ranking.query

    def run(self, state: State) -> Candidates:
        return self.reduction.ranking.candidates(state, self.box)


def climb(part: Part, state: State) -> Ladder:
    with on_device_of(state[0]):
        rungs = ladders.ladder(part.run(state), part.spacing, part.query.order)
    return rungs, part.reduction.shift_after(state)


def bound(part: Part, counts: Sequence[float], *climbed: Ladder) -> Bounds:
    *starts, _ = accumulate((shift for _, shift in climbed), initial=0)
    rungs = [ladders.unpacked(own, at) for (own, _), at in zip(climbed, starts, strict=True)]
    found = ladders.bounds(rungs, part.spacing, part.query.order, counts)
    return ladders.packed(found), starts if any(starts) else None


def shorten(part: Part, number: int, own: Ladder, bounds: Bounds) -> Ranked:
    """The reduction that finds a run again, as far as it can reach the last bound."""
    rungs = ladders.unpacked(own[0], _start_of(number, bounds))
    _, most = ladders.bracket(rungs, part.spacing, part.query.order, _column(bounds, -1))
    return part.reduction.with_k(int(most.max(initial=1)))


def reselect(part: Part, state: State, before: Ladder) -> State:
    """`state`, if it has the ladder that it had in the first pass, on which the bounds rest."""
    with on_device_of(state[0]):
        is_same = ladders.has_ladder(part.run(state), ladders.unpacked(before[0]), part.spacing)
    if not is_same or part.reduction.shift_after(state) != before[1]:
        raise RuntimeError(
            "the input changed between two passes over it; a result this large needs two, so the "
            "input must be the same each time that it is computed, or else persisted"
        )
    return state


def share(
    part: Part,
    number: int,
    state: State,
    own: Ladder,
    bounds: Bounds,
    upper: int | None,
    lower: int,
) -> Share:
    """What run `number` has between two columns of `bounds`."""
    rungs = ladders.unpacked(own[0], start := _start_of(number, bounds))
    with on_device_of(state[0]):
        run = ladders.Sorted(part.run(state), rungs, part.spacing, part.query.order, start)
        entries = run.share(
            None if upper is None else _column(bounds, upper), _column(bounds, lower)
        )
        return *entries, part.reduction.totals(state, part.box)


def winners(reduction: Ranked, ranks: slice, in_order: bool, *shares: Share) -> Candidates:
    ranking, entries = reduction.ranking, [own[:-1] for own in shares]
    with on_device_of(shares[0][0]):
        return ladders.collect(entries, ranking.query, ranks, in_order and ranking.keeps_order)


def lowered(found: Candidates, bounds: Bounds) -> Bounds:
    """The last bound, and the last entry `found` with it, which is padding if those are too few."""
    with on_device_of(found[0]):
        last = ladders.at_ranks(found, np.array([found[0].shape[-1]]))
    bits, indices = (np.concatenate(x, -1) for x in zip(_column(bounds, -1), last, strict=True))
    return ladders.packed((bits, indices)), bounds[1]


def collect(
    reduction: Ranked,
    ranks: slice,
    in_order: bool,
    rows: Box,
    on_host: bool,
    found: Candidates | None,
    *shares: Share,
) -> tuple[Array, ...]:
    """The outputs for those `ranks`. `found` is what an earlier round has given."""
    query = reduction.ranking.query
    with on_device_of(shares[0][0]):
        if found is None:
            found = winners(reduction, ranks, in_order, *shares)
        elif any(own[0].size for own in shares):
            found = merge([found, ladders.joined([own[:-1] for own in shares], query.order)], query)
        outputs = reduction.finalize_ranks(found, rows, ranks, [own[-1] for own in shares])
        return tuple(sendable(x, on_host) for x in outputs)


def _start_of(number: int, bounds: Bounds) -> int:
    return bounds[1][number] if bounds[1] else 0


def _column(bounds: Bounds, number: int) -> Candidates:
    bits, indices = ladders.unpacked(bounds[0])
    return bits[..., number, None], indices[..., number, None]
