"""The tree reduction: select in each chunk, merge, and unpack values and indices from one root."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dtopk import checks, config
from dtopk.arrays import Array, Pair, is_masked
from dtopk.graph import tasks
from dtopk.graph.positions import RowSpace
from dtopk.query import Query

Block: TypeAlias = tuple[int, ...]


def select(
    x: Array, axes: tuple[int, ...], result_axis: int, query: Query, split_every: int | None
) -> Pair:
    """Lazy values and indices for `query` along `axes`, which become the axis `result_axis`."""
    if query.windows and any(x.numblocks[axis] > 1 for axis in axes[1:]):
        # Windows are dealt along the flattened row, so a chunk must be one stretch of it.
        x = x.rechunk({axes[0]: "auto"} | dict.fromkeys(axes[1:], -1))
    row_chunks = [x.chunks[axis] for axis in axes]
    space = RowSpace.of(row_chunks)
    starts = space.starts(row_chunks)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    # Sorted parts that follow each other along the row merge without a sort by index.
    query = query._replace(sorted=query.sorted or any(len(sizes) > 1 for sizes in row_chunks))
    in_order = query.windows is None and all(len(sizes) == 1 for sizes in row_chunks[1:])

    tree = _Tree([x], [x.chunks[axis] for axis in kept], query, split_every, axes, result_axis)
    for row_block in tree.row_blocks():
        leaves = []
        for along in product(*(range(len(sizes)) for sizes in row_chunks)):
            block = dict(zip((*kept, *axes), (*row_block, *along), strict=True))
            chunk = TaskRef((x.name, *(block[axis] for axis in range(x.ndim))))
            origin = tuple(start[i] for start, i in zip(starts, along, strict=True))
            leaves.append(tree.add(tasks.select_in_chunk, chunk, origin, axes, space, query))
        root = tree.merge(leaves, in_order)
        if any(space.stretch):
            root = tree.add(tasks.settle_lengths, root, space, query.k)
        tree.roots[row_block] = root
    return tree.unpack(result_axis, x._meta)


def merge(parts: Sequence[Pair], axis: int, offsets: Sequence[int], query: Query) -> Pair:
    """Lazy values and indices of the best entries of `parts`, some of which are Dask arrays."""
    # Each part has its own length along `axis`. Along the other axes all must be chunked alike.
    labelled: list[Any] = []
    for number, part in enumerate(parts):
        labels = tuple(f"part {number}" if a == axis else a for a in range(part[0].ndim))
        for array in part:
            labelled += [da.asanyarray(array), labels]
    _, arrays = da.unify_chunks(*labelled)

    batch_chunks = [sizes for a, sizes in enumerate(arrays[0].chunks) if a != axis]
    tree = _Tree(arrays, batch_chunks, query, None, axis, offsets)
    for row_block in tree.row_blocks():
        leaves = []
        for values, indices, offset in zip(arrays[::2], arrays[1::2], offsets, strict=True):
            for along in range(values.numblocks[axis]):
                block = _insert(row_block, axis, along)
                chunks = TaskRef((values.name, *block)), TaskRef((indices.name, *block))
                leaves.append(tree.add(tasks.select_in_part, *chunks, axis, offset, query))
        tree.roots[row_block] = tree.merge(leaves, in_order=False)
    metas = [values._meta for values in arrays[::2]]
    return tree.unpack(axis, max(metas, key=is_masked))


class _Tree:
    """Collects the tasks of one reduction, which has a root for each block of rows."""

    def __init__(
        self,
        inputs: Sequence[Array],
        batch_chunks: Sequence[tuple[int, ...]],
        query: Query,
        split_every: int | None,
        *options: object,
    ) -> None:
        if split_every is None:
            split_every = config.get("split-every")
        self.split_every = checks.integer("split_every", split_every, minimum=2)
        self.inputs, self.batch_chunks, self.query = inputs, tuple(batch_chunks), query
        self.token = tokenize([x.name for x in inputs], query, self.split_every, options)
        self.tasks: dict[Any, Task] = {}
        self.roots: dict[Block, TaskRef] = {}

    def row_blocks(self) -> list[Block]:
        return list(product(*(range(len(sizes)) for sizes in self.batch_chunks)))

    def add(self, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        key = (f"{function.__name__}-{self.token}", len(self.tasks))
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def merge(self, level: Sequence[TaskRef], in_order: bool) -> TaskRef:
        while len(level) > 1:
            step = self.split_every
            groups = [level[first : first + step] for first in range(0, len(level), step)]
            level = [
                self.add(tasks.merge_partials, List(*group), self.query, in_order)
                if len(group) > 1
                else group[0]
                for group in groups
            ]
        return level[0]

    def unpack(self, axis: int, meta: Array) -> Pair:
        axis %= len(self.batch_chunks) + 1
        chunks = _insert(self.batch_chunks, axis, (self.query.length,))
        layer = f"topk-{self.token}"
        tree = HighLevelGraph.from_collections(layer, self.tasks, self.inputs)

        def result(kind: str, like: Array, function: Callable[..., Any], *options: Any) -> Array:
            name = f"topk-{kind}-{self.token}"
            keys = {(name, *_insert(block, axis, 0)): root for block, root in self.roots.items()}
            unpack: dict[Any, Task] = {
                key: Task(key, function, root, axis, *options) for key, root in keys.items()
            }
            graph = HighLevelGraph(
                {**tree.layers, name: unpack}, {**tree.dependencies, name: {layer}}
            )
            return da.Array(graph, name, chunks, meta=like)

        masked = is_masked(meta)
        values_meta = meta_from_array(meta, len(chunks))
        indices_meta = np.empty_like(np.asarray(meta) if masked else meta, np.int64, shape=0)
        return (
            result("values", values_meta, tasks.unpack_values, self.query.order, masked),
            result("indices", meta_from_array(indices_meta, len(chunks)), tasks.unpack_indices),
        )


def _insert(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position:])
