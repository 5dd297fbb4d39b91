"""Has the task that reads a lazy chunk compute it too.

A state that folds many chunks then stays on its worker, and no chunk is computed ahead of its turn.
It also lets a later pass compute a chunk again, where Dask would keep all chunks from the first.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.core
from dask._task_spec import convert_legacy_graph
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, TaskRef
from dask.utils import ensure_dict

from dtopk.arrays import Array
from dtopk.graph.tasks import ChunkRef

_SHARED = -1  # the owner of a task that several chunks need
MOST_HELD = 4  # persisted chunks behind one chunk; the task of a lane needs them all at once


@dataclass(frozen=True)
class Producer:
    """Computes the operands of one chunk, from its other operands and the results of `shared`."""

    tasks: dict[Any, Any]
    keys: dict[int, Any]  # by the number of the operand
    shared: Sequence[Any]

    def __call__(self, *values: Any) -> list[Any]:
        count = len(values) - len(self.shared)
        given = dict(zip(self.shared, values[count:], strict=True))
        computed = dask.core.get(self.tasks, list(self.keys.values()), given)
        found = dict(zip(self.keys, computed, strict=True))
        return [found.get(number, value) for number, value in enumerate(values[:count])]


def inlined(
    sources: Sequence[ChunkRef], arrays: Sequence[Array], held: Mapping[Any, str], threads: int
) -> Sequence[ChunkRef]:
    """`sources` that compute their own chunks of `arrays`, or as they are if Dask must.

    It must where chunks share computed chunks, as after a `rechunk`, where one gathers many that
    are persisted, and where tasks have annotations, which would be lost. `held` has the worker of
    each result that a cluster holds.
    """
    if len(sources) <= threads:
        return sources  # all are in memory at once anyway, and Dask can share out the work for each
    merged = HighLevelGraph.merge(*(x.dask for x in arrays))
    if any(layer.annotations for layer in merged.layers.values()):
        return sources
    graph, names = convert_legacy_graph(ensure_dict(merged)), {x.name for x in arrays}
    graph = {key: task for key, task in graph.items() if key not in held}
    wanted = [
        {
            number: ref.key
            for number, ref in enumerate(source.arguments)
            if isinstance(ref, TaskRef) and ref.key[0] in names and ref.key in graph  # type: ignore[index]
        }
        for source in sources
    ]
    owners = _owners(graph, [keys.values() for keys in wanted])
    tasks: list[dict[Any, Any]] = [{} for _ in sources]
    for key, owner in owners.items():
        if key in graph and graph[key].block_fusion:  # the scheduler must see a shuffle's barrier
            return sources
        if owner != _SHARED and key in graph:
            tasks[owner][key] = graph[key]
        elif key not in held and not _is_light(key, graph):
            return sources

    needs = [
        list({key for task in own.values() for key in task.dependencies} - own.keys())
        for own in tasks
    ]
    # What many chunks need, such as a mean to subtract, has to go to every worker.
    uses = Counter(key for shared in needs for key in shared if key in held)
    anchors = {key: held[key] for key, count in uses.items() if count * threads <= len(sources)}

    found = []
    for source, keys, own, shared in zip(sources, wanted, tasks, needs, strict=True):
        if len(holders := [anchors[key] for key in shared if key in anchors]) > MOST_HELD:
            return sources
        keys = {number: key for number, key in keys.items() if key in own}
        others = [None if number in keys else x for number, x in enumerate(source.arguments)]
        holder = source.holder or min(holders, default=None)
        arguments, load = [*others, *map(TaskRef, shared)], Producer(own, keys, shared)
        found.append(
            source._replace(arguments=arguments, load=load, holder=holder) if own else source
        )
    return found


def layout_of(sources: Sequence[ChunkRef]) -> str:
    """What `inlined` has decided. An array keeps its name when it is persisted or annotated."""
    return str([(bool(source.load), source.holder) for source in sources])


def _owners(graph: Mapping[Any, Any], wanted: Sequence[Collection[Any]]) -> dict[Any, int]:
    """For each task behind the `wanted` keys, the number of the one chunk that needs it."""
    owners: dict[Any, int] = {}
    for number, keys in enumerate(wanted):
        pending = list(keys)
        while pending:
            key = pending.pop()
            if (owner := owners.get(key)) in (number, _SHARED):
                continue
            owners[key] = number if owner is None else _SHARED
            if key in graph:
                pending += graph[key].dependencies
    return owners


def _is_light(key: Any, graph: Mapping[Any, Any]) -> bool:
    """Whether a shared task is an open file or the like. The keys of chunks are tuples."""
    return key in graph and (not isinstance(key, tuple) or isinstance(graph[key], DataNode))
