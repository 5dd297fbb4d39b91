"""The top of the tree where k is large: states stay on their workers, and only winners travel.

Each state sends its ladder to one task, which finds bounds. Each then sends every chunk of the
result only the entries that can belong in it. `dtopk.local.ladders` has the arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from dask.task_spec import Task

from dtopk.arrays import Array, Candidates, on_device_of
from dtopk.core.boxes import Box, counted_from, extent
from dtopk.core.query import Query
from dtopk.graph.steps import cut
from dtopk.graph.tasks import Graph, Step
from dtopk.local import ladders
from dtopk.local.ladders import Packed, Spacing
from dtopk.local.merging import merge
from dtopk.local.transport import parcelled, sendable
from dtopk.reductions.base import State
from dtopk.reductions.ranking import Ranked

# Dask takes a task of a new name to last half a second, and would move a state to spare it that
# wait. Under one name, the first tasks that read the states show it that the later ones are quick.
_LABEL = "share"
# A factor on the entries that would fill k windows by chance, as winners often come in clumps.
SPARE_FOR_WINDOWS = 1.2
# Rows share their ladders' tasks while those have at most so many rungs, which one task sorts.
MOST_RUNGS = 1 << 17
FEW_RUNS = 8  # that can all send each other their ladders in the time of a round

Share: TypeAlias = tuple[Any, ...]  # a `ladders.Share`, and then the totals of its state


class Kept:
    """A state that stays behind when what holds it is sent or spilled."""

    def __init__(self, state: State | None = None) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()


class Ladder(NamedTuple):
    rungs: Packed
    shift: int  # what its run adds to the positions of later runs
    kept: Kept


class Bounds(NamedTuple):
    entries: Packed
    starts: list[int] | None  # of the runs, unless all are 0

    def start_of(self, number: int) -> int:
        return self.starts[number] if self.starts else 0

    def column(self, number: int, rows: Box = ()) -> Candidates:
        bits, indices = ladders.unpacked(self.entries)
        return bits[*rows, ..., number, None], indices[*rows, ..., number, None]


class Run(NamedTuple):
    """A state, as a step, or as a function that gives a task which computes it with a ranking."""

    held: Step | None
    again: Callable[[Any], Task] | None = None
    is_persisted: bool = False  # the step reads only chunks that its worker holds


def entries_wanted(query: Query) -> float:
    """How many of the best entries of all runs the first bound is for.

    Approximate top-k keeps only one of a window, and different runs may have the same windows.
    """
    if not (windows := query.windows):
        return query.length
    filled = query.length / windows.count
    return SPARE_FOR_WINDOWS * -windows.count * math.log1p(-filled) if filled < 1 else math.inf


class Part(NamedTuple):
    """The rows in `box` of each state, which have their ladders made together."""

    reduction: Ranked
    box: Box
    spacing: Spacing

    @property
    def query(self) -> Query:
        return self.reduction.ranking.query

    def run(self, state: State) -> Candidates:
        return self.reduction.ranking.candidates(state, self.box)


class _Bounded(NamedTuple):
    """The steps that give the state and the ladder of each run, and the bounds of a `part`."""

    part: Part
    runs: Sequence[tuple[Any, Step]]
    bounds: Step
    counts: Sequence[float]  # that the upper and the lower bound of each range of ranks are for


class Exchange(NamedTuple):
    graph: Graph
    reduction: Ranked
    rows: Box
    in_order: bool
    on_host: bool

    def roots(self, runs: Sequence[Run], wanted: Sequence[Box]) -> list[Step]:
        """The outputs for the `wanted` boxes of the result, which come in C order."""
        roots, query, depth = [], self.reduction.ranking.query, len(self.rows)
        whole, everything = [slice(0, self.reduction.answer[-1])], [slice(0, query.length)]
        # Which entries a search or a window drops is known only from the whole row.
        is_divisible = whole == everything and not query.windows
        shared = None
        if all(box[-1] == whole[0] for box in wanted) and (rungs := self._shared_rungs(runs)):
            is_light = len(runs) <= FEW_RUNS and 2 * (len(runs) - 1) * rungs <= query.length
            at_once = is_light and len(wanted) == 1 and all(run.is_persisted for run in runs)
            shared = self._bounded(runs, (), everything, at_once)
        for sides, own in groupby(wanted, lambda box: box[:-1]):
            ranges, rows = [box[-1] for box in own], sides[:depth]
            box = counted_from(self.rows, rows) + sides[depth:]
            box = tuple(slice(None) if math.isnan(side.stop) else side for side in box)
            exchanged = ranges if is_divisible else everything
            bounded, within = (shared, box) if shared else (self._bounded(runs, box, exchanged), ())
            found = [self._root(bounded, within, rows, *each) for each in enumerate(exchanged)]
            if not is_divisible and ranges != whole:
                found = [self.graph.add(cut, found[0], (..., ranks)) for ranks in ranges]
            roots += found
        return roots

    def _shared_rungs(self, runs: Sequence[Run]) -> int:
        """How many a row has if all chunks of the result can share their ladders, and else 0.

        That takes fewer tasks, and lets Dask spread the roots, as all get ready together.
        """
        *groups, k = self.reduction.answer
        if groups or self.reduction.ranking.query.windows or not all(run.held for run in runs):
            return 0
        rungs = len(runs) * len(Spacing.of(k, len(runs), 1).ranks(k))
        return rungs if rungs * math.prod(extent(self.rows)) <= MOST_RUNGS else 0

    def _bounded(
        self, runs: Sequence[Run], box: Box, ranges: Sequence[slice], at_once: bool = False
    ) -> _Bounded:
        """`at_once` saves two steps of the scheduler, which are most of a modest result's time.

        The task that makes a state then gives its ladder, and each run finds the bounds itself.
        """
        reduction, add, query = self.reduction, self.graph.add, self.reduction.ranking.query
        count = -(-query.length // max(r.stop - r.start for r in ranges))
        part = Part(reduction, box, Spacing.of(query.length, len(runs), count))
        # Beyond those that a bound vouches for, each run may have one gap's entries that reach it.
        slack = (len(runs) + 1) * part.spacing.step
        counts: list[float] = [count for r in ranges for count in (r.start - slack, r.stop)]
        counts[-1] = entries_wanted(query) if query.windows else counts[-1]

        states: list[Any] = [run.again(reduction) if run.again else run.held for run in runs]
        if at_once:
            states = [self.graph.tasks[step.key] for step in states]
        rungs = [add(climb, part, state, at_once, label=_LABEL) for state in states]
        bounds: Any = (partial(Task, None) if at_once else add)(bound, part, counts, *rungs)
        for number, (run, own) in enumerate(zip(runs, rungs, strict=True)):
            if run.again:
                task = run.again(Task(None, shorten, part, number, own, bounds))
                states[number] = add(reselect, part, task, own)
            elif at_once:
                states[number] = Task(None, recall, own, states[number].func, *states[number].args)
        return _Bounded(part, list(zip(states, rungs, strict=True)), bounds, counts)

    def _root(self, bounded: _Bounded, within: Box, rows: Box, number: int, ranks: slice) -> Step:
        """For range `number` of the ranks of `rows`, which lie `within` those that are bounded."""
        (part, runs, bounds, counts), add = bounded, self.graph.add

        def shares(bounds: Step, *ends: int | None) -> list[Step]:
            return [add(share, part, within, n, *run, bounds, *ends) for n, run in enumerate(runs)]

        sent = shares(bounds, 2 * number if counts[2 * number] > 0 else None, 2 * number + 1)
        options, first = (self.reduction, ranks, self.in_order), None
        if part.query.windows:  # a second round, which is empty unless the first fell short
            first = add(winners, *options, *sent, label="collect")
            sent = shares(add(lowered, first, bounds, label="bound"), 0, 1)
        return add(collect, *options, rows, self.on_host, first, *sent)


def climb(part: Part, state: State, keeps: bool) -> Ladder:
    with on_device_of(state[0]):
        rungs = ladders.ladder(part.run(state), part.spacing, part.query.order)
    return Ladder(rungs, part.reduction.shift_after(state), Kept(state if keeps else None))


def recall(own: Ladder, make: Callable[..., State], *arguments: Any) -> State:
    return own.kept.state or make(*arguments)


def bound(part: Part, counts: Sequence[float], *climbed: Ladder) -> Bounds:
    *starts, _ = accumulate((own.shift for own in climbed), initial=0)
    rungs = [ladders.unpacked(own.rungs, at) for own, at in zip(climbed, starts, strict=True)]
    found = ladders.bounds(rungs, part.spacing, part.query.order, counts)
    return Bounds(ladders.packed(found), starts if any(starts) else None)


def shorten(part: Part, number: int, own: Ladder, bounds: Bounds) -> Ranked:
    """The reduction that finds a run again, as far as it can reach the last bound."""
    rungs = ladders.unpacked(own.rungs, bounds.start_of(number))
    _, most = ladders.bracket(rungs, part.spacing, part.query.order, bounds.column(-1))
    return part.reduction.with_k(int(most.max(initial=1)))


def reselect(part: Part, state: State, before: Ladder) -> State:
    """`state`, if it has the ladder that it had in the first pass, on which the bounds rest."""
    with on_device_of(state[0]):
        is_same = ladders.has_ladder(part.run(state), ladders.unpacked(before.rungs), part.spacing)
    if not is_same or part.reduction.shift_after(state) != before.shift:
        raise RuntimeError(
            "the input changed between two passes over it; a result this large needs two, so the "
            "input must be the same each time that it is computed, or else persisted"
        )
    return state


def share(
    part: Part,
    rows: Box,
    number: int,
    state: State,
    own: Ladder,
    bounds: Bounds,
    upper: int | None,
    lower: int,
) -> Share:
    """What some `rows` of run `number` have between two columns of `bounds`."""
    ends = None if upper is None else bounds.column(upper, rows), bounds.column(lower, rows)
    rungs = ladders.unpacked(own.rungs, start := bounds.start_of(number))
    with on_device_of(state[0]):
        run, rungs = ((bits[rows], indices[rows]) for bits, indices in (part.run(state), rungs))
        entries = ladders.Sorted(run, rungs, part.spacing, part.query.order, start).share(*ends)
        return parcelled((*entries, part.reduction.totals(state, part.box + rows)))


def winners(reduction: Ranked, ranks: slice, in_order: bool, *shares: Share) -> Candidates:
    ranking, entries = reduction.ranking, [own[:-1] for own in shares]
    with on_device_of(shares[0][0]):
        return ladders.collect(entries, ranking.query, ranks, in_order and ranking.keeps_order)


def lowered(found: Candidates, bounds: Bounds) -> Bounds:
    """The last bound, and the last entry `found` with it, which is padding if those are too few."""
    with on_device_of(found[0]):
        last = ladders.at_ranks(found, np.array([found[0].shape[-1]]))
    bits, indices = (np.concatenate(x, -1) for x in zip(bounds.column(-1), last, strict=True))
    return bounds._replace(entries=ladders.packed((bits, indices)))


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
