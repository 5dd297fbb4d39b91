"""A lazy array of the tasks that read its chunks.

Dask is imported only where a graph is built, since a small job builds none.
"""

import uuid
from collections.abc import Callable, Sequence

from dtopk.arrays import Array
from dtopk.core.boxes import Chunks, blocks_of


def read_blocks(readers: Sequence[Callable[[], Array]], chunks: Chunks, meta: Array) -> Array:
    """A lazy array whose chunks, in C order, are what `readers` return."""
    import dask.array as da
    from dask.task_spec import Task

    name = f"read-{uuid.uuid4().hex}"  # not a hash, as a file may have changed under its name
    keys = [(name, *block) for block in blocks_of(chunks)]
    graph = {key: Task(key, read) for key, read in zip(keys, readers, strict=True)}
    return da.Array(graph, name, chunks, meta=meta)
