"""Collects the tasks of a tree reduction, and turns its roots into Dask arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dtopk.arrays import Array, is_on_gpu
from dtopk.core import checks, config
from dtopk.core.boxes import Block, blocks_of, inserted


class Reduction:
    """It has a root for each block of rows. `options` are all else that its tasks depend on."""

    def __init__(
        self,
        inputs: Sequence[Array],
        batch_chunks: Sequence[tuple[int, ...]],
        split_every: int | None,
        *options: object,
    ) -> None:
        if split_every is None:
            split_every = config.get("split-every")
        self.split_every = checks.integer("split_every", split_every, minimum=2)
        self.inputs, self.batch_chunks = inputs, tuple(batch_chunks)
        names = [(x.name, is_on_gpu(x)) for x in inputs]
        self.token = tokenize(names, self.split_every, options)
        self.tasks: dict[Any, Task] = {}
        self.roots: dict[Block, TaskRef] = {}

    def row_blocks(self) -> list[Block]:
        return blocks_of(self.batch_chunks)

    def add(self, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        key = (f"{function.__name__}-{self.token}", len(self.tasks))
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def narrow(
        self, level: Sequence[TaskRef], merge: Callable[..., Any], *options: Any
    ) -> Sequence[TaskRef]:
        """Merges level by level, until one task can take all that is left."""
        while len(level) > (step := self.split_every):
            groups = [level[first : first + step] for first in range(0, len(level), step)]
            level = [
                self.add(merge, List(*group), *options) if len(group) > 1 else group[0]
                for group in groups
            ]
        return level

    def result(
        self, label: str, axis: int, length: int, meta: Array, unpack: Callable[..., Array]
    ) -> Array:
        """An array with `length` entries along `axis`, whose chunks `unpack` makes of the roots."""
        layer, name = f"topk-{self.token}", f"topk-{label}-{self.token}"
        tree = HighLevelGraph.from_collections(layer, self.tasks, self.inputs)
        keys = {(name, *inserted(block, axis, 0)): root for block, root in self.roots.items()}
        last: dict[Any, Task] = {key: Task(key, unpack, root) for key, root in keys.items()}
        graph = HighLevelGraph({**tree.layers, name: last}, {**tree.dependencies, name: {layer}})
        return da.Array(graph, name, inserted(self.batch_chunks, axis, (length,)), meta=meta)
