"""Lazy nearest neighbours: one search for each pair of chunks, merged by the tree of top-k."""

from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import TaskRef

from dtopk.arrays import Array, Pair, is_dask, is_masked
from dtopk.eager import neighbors as eager
from dtopk.graph import tasks
from dtopk.graph.positions import RowSpace
from dtopk.graph.tree import Tree
from dtopk.query import Query


def nearest(queries: Array, base: Array, metric: str, query: Query, exclude_self: bool) -> Pair:
    """Lazy values and indices, with the rows chunked as those of `queries`."""
    queries, base = _whole_vectors(queries), _whole_vectors(base)
    dtypes = queries.dtype, base.dtype
    space = RowSpace.of(base.chunks[:1])
    (starts,) = space.starts(base.chunks[:1])

    tree = Tree([queries, base], queries.chunks[:1], query, None, "knn", metric, exclude_self)
    for (row,) in tree.row_blocks():
        leaves = []
        for number, start in enumerate(starts):
            chunks = TaskRef((queries.name, row, 0)), TaskRef((base.name, number, 0))
            leaves.append(tree.add(search_chunk, *chunks, dtypes, start, space, metric, query))
        root = tree.merge(leaves, in_order=True)
        if any(space.room):
            root = tree.add(settle_lengths, root, space, query.length, exclude_self)
        tree.roots[row,] = root
    like = np.asarray(base._meta) if is_masked(base._meta) else base._meta
    return tree.unpack(1, np.empty_like(like, query.order.dtype))


def without_self(x: Array, indices: Array) -> Array:
    """The lazy form of `eager.neighbors.without_self`."""
    chunks = x.chunks[0], (x.shape[1] - 1,)
    return da.map_blocks(drop_self, x, indices, chunks=chunks, meta=x._meta)


def search_chunk(
    queries: Array,
    base: Array,
    dtypes: tuple[np.dtype[Any], np.dtype[Any]],
    start: int,
    space: RowSpace,
    metric: str,
    query: Query,
) -> tasks.Partial:
    # A CuPy bfloat16 chunk loses its dtype on the way between workers.
    queries, base = (
        x.view(dtype) if x.dtype.kind == "V" else x
        for x, dtype in zip((queries, base), dtypes, strict=True)
    )
    bits, indices = eager.nearest(queries, base, metric, query)
    return bits, indices + start, space.lengths([start], [len(base)])


def settle_lengths(
    partial: tasks.Partial, space: RowSpace, k: int, exclude_self: bool
) -> tasks.Partial:
    (n,) = space.true_shape(partial[2])
    eager.check_count(k - exclude_self, n, exclude_self)
    return tasks.settle_lengths(partial, space, k)


def drop_self(x: Array, indices: Array, block_info: Any) -> Array:
    (first_query, _), _ = block_info[0]["array-location"]
    return eager.without_self(x, indices, first_query)


def _whole_vectors(x: Array) -> Array:
    if not is_dask(x):
        return da.from_array(x, chunks=("auto" if len(x) else -1, -1), asarray=False)
    if x.numblocks[1] == 1:
        return x
    # Wider chunks get fewer rows, so that they do not outgrow memory.
    return x.rechunk({1: -1} if np.isnan(x.shape[0]) else {0: "auto", 1: -1})
