"""What the tasks of a tree run. Dask's dashboard shows them by these names."""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

from dtopk.arrays import Array, on_device_of
from dtopk.core.boxes import Box
from dtopk.local.transport import parcelled, sendable
from dtopk.reductions.base import Reduction, Region, State


def select(reduction: Reduction, at: Region, *arrays: Any) -> State:
    with on_device_of(arrays[0]):  # Dask's threads start on GPU 0, wherever the chunks are
        return parcelled(reduction.chunk(arrays, at))


def fold(
    reduction: Reduction,
    in_order: bool,
    room: int,
    loads: Sequence[tuple[Callable[..., Sequence[Any]] | None, int]],
    places: Sequence[Region],
    *values: Any,
) -> State:
    """`loads` says how many `values` each chunk takes. Those that are left are earlier states."""
    left = iter(values)
    arguments, earlier = [list(islice(left, count)) for _, count in loads], list(left)
    chunks = (
        (load(*own) if load else own, at)
        for (load, _), at, own in zip(loads, places, arguments, strict=True)
        if reduction.reads(at)
    )
    is_lazy = any(load for load, _ in loads)
    with on_device_of(next(chain(*arguments, *earlier), None)):
        if len(places) == 1 and not earlier and reduction.reads(places[0]):
            return parcelled(reduction.chunk(*next(chunks)))
        state = reduction.fold(chunks if is_lazy else list(chunks), earlier, in_order, room)
    return parcelled(state)


def merge(reduction: Reduction, in_order: bool, *states: State) -> State:
    with on_device_of(states[0][0]):
        return parcelled(reduction.combine(states, in_order))


def conclude(reduction: Reduction, *states: State) -> Reduction:
    return reduction.following(merge(reduction, False, *states))


def finalize(
    reduction: Reduction, in_order: bool, rows: Box, on_host: bool, *states: State
) -> tuple[Array, ...]:
    with on_device_of(states[0][0]):
        state = reduction.combine(states, in_order) if len(states) > 1 else states[0]
        return tuple(sendable(x, on_host) for x in reduction.finalize(state, rows))


def cut(outputs: Sequence[Array], box: Box) -> tuple[Array, ...]:
    return tuple(x[box].copy() for x in outputs)  # a view would keep the whole result alive
