"""The blocks of an array, and a lazy array of the tasks that read them.

Dask is imported only where a graph is built, since a small job builds none.
"""

import uuid
from collections.abc import Callable, Sequence

from dtopk.arrays import Array
from dtopk.core.boxes import Chunks, blocks_of


def without_spare_chunks(x: Array) -> Array:
    """`x` with one chunk along each axis of length 0 or 1, as Dask's own alignment assumes."""
    wanted = [
        sizes.index(max(sizes)) if len(sizes) > 1 and sum(sizes) <= 1 else slice(None)
        for sizes in x.chunks
    ]
    return x.blocks[*wanted] if any(isinstance(block, int) for block in wanted) else x


def read_blocks(readers: Sequence[Callable[[], Array]], chunks: Chunks, meta: Array) -> Array:
    """A lazy array whose chunks, in C order, are what `readers` return."""
    import dask.array as da
    from dask.task_spec import Task

    name = f"read-{uuid.uuid4().hex}"  # not a hash, as a file may have changed under its name
    keys = [(name, *block) for block in blocks_of(chunks)]
    graph = {key: Task(key, read) for key, read in zip(keys, readers, strict=True)}
    return da.Array(graph, name, chunks, meta=meta)
