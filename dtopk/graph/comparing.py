"""The tree reduction under a caller's comparator, up which all the operands travel together."""

from collections.abc import Sequence
from itertools import accumulate, product
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dtopk import checks, config
from dtopk.arrays import Array, is_cupy, namespace
from dtopk.eager import comparing
from dtopk.eager.comparing import Contest, Entries
from dtopk.gpu.transfer import keep_bfloat16_between_processes


def chunked_alike(arrays: Sequence[Array]) -> list[Array]:
    labels = tuple(range(arrays[0].ndim))
    return list(da.unify_chunks(*(a for x in arrays for a in (da.asanyarray(x), labels)))[1])


def select(operands: Sequence[Array], axis: int, contest: Contest, length: int) -> list[Array]:
    """Each of `operands`, which are chunked alike, at the `length` winners along `axis`."""
    split_every = checks.integer("split_every", config.get("split-every"), minimum=2)
    token = tokenize([(x.name, is_cupy(x._meta)) for x in operands], axis, contest, split_every)
    dtypes, sizes = [x.dtype for x in operands], operands[0].chunks[axis]
    starts = list(accumulate(sizes, initial=0))
    occupied = [along for along, size in enumerate(sizes) if size] or [0]
    chunks = tuple((length,) if a == axis else c for a, c in enumerate(operands[0].chunks))

    tasks: dict[Any, Task] = {}

    def add(function: Any, *arguments: Any) -> TaskRef:
        key = (f"compare{function.__name__}-{token}", len(tasks))
        tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    roots = {}
    for block in product(*(range(len(c)) for c in chunks)):
        level = []
        for along in occupied:
            here = [TaskRef((x.name, *block[:axis], along, *block[axis + 1 :])) for x in operands]
            level.append(add(_select, List(*here), dtypes, axis, contest, starts[along]))
        while len(level) > 1:
            groups = [level[at : at + split_every] for at in range(0, len(level), split_every)]
            level = [add(_merge, List(*group), contest) for group in groups]
        roots[block] = level[0]

    layer = f"compare-{token}"
    tree = HighLevelGraph.from_collections(layer, tasks, operands)
    results = []
    for number, x in enumerate(operands, start=1):
        name, on_host = f"compare-operand-{number}-{token}", not is_cupy(x._meta)
        unpack: dict[Any, Task] = {
            (name, *block): Task((name, *block), _unpack, root, number, axis, on_host)
            for block, root in roots.items()
        }
        graph = HighLevelGraph({**tree.layers, name: unpack}, {**tree.dependencies, name: {layer}})
        results.append(da.Array(graph, name, chunks, meta=x._meta))
    return results


def _select(
    chunks: Sequence[Array],
    dtypes: Sequence[np.dtype[Any]],
    axis: int,
    contest: Contest,
    start: int,
) -> Entries:
    # A CuPy bfloat16 chunk from another process may have arrived as raw bytes.
    operands = [x.view(t) if is_cupy(x) else x for x, t in zip(chunks, dtypes, strict=True)]
    return _sendable(comparing.select(operands, axis, contest, start))


def _merge(parts: Sequence[Entries], contest: Contest) -> Entries:
    return _sendable(comparing.merge(parts, contest))


def _unpack(entries: Entries, number: int, axis: int, on_host: bool) -> Array:
    values = _sendable(entries)[number]
    if on_host and is_cupy(values):  # a client without a GPU declares NumPy chunks
        values = values.get()
    return namespace(values).moveaxis(values, -1, axis)


def _sendable(entries: Entries) -> Entries:
    if any(is_cupy(x) and x.dtype.name == "bfloat16" for x in entries):
        keep_bfloat16_between_processes()
    return entries
