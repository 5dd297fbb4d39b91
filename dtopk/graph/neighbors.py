"""Lazy nearest neighbours: one search for each pair of chunks, merged by the tree of top-k."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import persist
from dask.task_spec import DataNode, TaskRef

from dtopk.arrays import Array, TopK, is_cupy, is_dask, is_masked
from dtopk.core.scoring import Exclusions, Search
from dtopk.graph import tasks
from dtopk.graph.alignment import chunked_like
from dtopk.graph.positions import RowSpace
from dtopk.graph.transport import received, sendable
from dtopk.graph.tree import Tree
from dtopk.local import neighbors as eager


def nearest(
    queries: Array,
    base: Array,
    prepared: Array | Sequence[eager.Part] | None,
    search: Search,
    exclude: Array | None,
    exclude_self: bool,
) -> TopK:
    """Lazy values and indices, with the rows chunked as those of `queries`."""
    if prepared is not None and not is_dask(base):
        base, prepared = _as_one_chunk(base, prepared)
    queries, base = _whole_vectors(queries), _whole_vectors(base)
    where, search = search.where, search._replace(where=None)
    if where is not None:
        where = chunked_like(where, base, {0: 0}, "where and base")
    if exclude is not None:
        exclude = chunked_like(exclude, queries, {0: 0}, "exclude and queries").rechunk({1: -1})
    dtypes = queries.dtype, base.dtype
    space = RowSpace.of(base.chunks[:1])
    (starts,) = space.starts(base.chunks[:1])

    inputs = [queries, base, prepared, where, exclude]
    options = "knn", search.metric, exclude_self, [x is None for x in inputs]
    tree = Tree(
        [x for x in inputs if x is not None], queries.chunks[:1], search.query, None, options
    )
    for block, first in enumerate(accumulate(queries.chunks[0][:-1], initial=0)):
        own, exclusions = _chunk(queries, block), None
        if exclude is not None:
            exclusions = tree.add(list_exclusions, _chunk(exclude, block), own, base.shape[0])
        leaves = []
        for number, start in enumerate(starts):
            part = [_chunk(x, number) for x in (base, prepared, where)]
            asked = search.metric, search.k, start
            leaves.append(tree.add(search_chunk, own, exclusions, *part, dtypes, asked, space))
        root = tree.merge(leaves, in_order=True)
        if any(space.room):
            root = tree.add(settle_lengths, root, space, search.k, exclude_self)
        dtype = eager.result_dtype(*dtypes)
        tree.roots[block,] = tree.add(round_scores, root, dtype, first if exclude_self else None)

    like = np.asarray(base._meta) if is_masked(base._meta) else base._meta
    metas = (np.empty_like(like, x) for x in (eager.result_dtype(*dtypes), np.int64))
    length, on_host = search.k - exclude_self, not is_cupy(like)
    values, indices = (
        tree.result(label, 1, length, meta_from_array(meta, 2), partial(unpack, place, on_host))
        for place, (label, meta) in enumerate(zip(TopK._fields, metas, strict=True))
    )
    return TopK(values, indices)


def prepare(base: Array, metric: str) -> tuple[Array, Array]:
    """The persisted base, and an array whose chunks are the tuples of parts of its chunks."""
    base = _whole_vectors(base)
    prepared = base.map_blocks(prepare_chunk, base.dtype, metric, meta=base._meta)
    base, prepared = persist(base, prepared, optimize_graph=False)
    return base, prepared


def added_bytes(prepared: Array) -> int:
    chunks, meta = ((1,) * prepared.numblocks[0], (1,)), np.empty((0, 0), np.int64)
    return int(prepared.map_blocks(count_bytes, chunks=chunks, meta=meta).sum().compute())


def prepare_chunk(chunk: Array, dtype: np.dtype[Any], metric: str) -> tuple[eager.Part, ...]:
    return tuple(eager.prepare(received(chunk, dtype), metric))


def count_bytes(parts: Sequence[eager.Part]) -> Array:
    return np.array([[eager.added_bytes(parts)]], np.int64)


def list_exclusions(exclude: Array, like: Array, n: int) -> tuple[Any, ...]:
    return tuple(eager.exclusions_of(exclude, like, n))


def search_chunk(
    queries: Array,
    exclusions: tuple[Any, ...] | None,
    base: Array,
    parts: Sequence[eager.Part] | None,
    where: Array | None,
    dtypes: tuple[np.dtype[Any], np.dtype[Any]],
    asked: tuple[str, int, int],
    space: RowSpace,
) -> tasks.Partial:
    metric, k, start = asked
    search = Search(metric, k, Exclusions(*exclusions) if exclusions else None, where, start)
    queries, base = map(received, (queries, base), dtypes)
    return *eager.nearest(queries, base, search, parts), space.lengths([start], [len(base)])


def settle_lengths(
    partial: tasks.Partial, space: RowSpace, k: int, exclude_self: bool
) -> tasks.Partial:
    (n,) = space.true_shape(partial[2])
    eager.check_count(k - exclude_self, n, exclude_self)
    return tasks.settle_lengths(partial, space, k)


def round_scores(
    partial: tasks.Partial, dtype: np.dtype[Any], first_query: int | None
) -> tuple[Array, ...]:
    return tuple(eager.result(partial[:2], dtype, first_query))


def unpack(place: int, on_host: bool, result: tuple[Array, ...]) -> Array:
    return sendable(result[place], on_host)


def _chunk(x: Array | None, number: int) -> TaskRef | None:
    return None if x is None else TaskRef((x.name, number, 0)[: 1 + x.ndim])


def _as_one_chunk(base: Array, parts: Sequence[eager.Part]) -> tuple[Array, Array]:
    """An index in memory, as `prepare` would have made it. Hashing it would cost a search."""
    base = da.from_array(base, -1, name=False, asarray=False)
    name = f"prepared-{base.name}"
    graph = {(name, 0, 0): DataNode((name, 0, 0), tuple(parts))}
    return base, da.Array(graph, name, base.chunks, meta=base._meta)


def _whole_vectors(x: Array) -> Array:
    if not is_dask(x):
        return da.from_array(x, chunks=("auto" if len(x) else -1, -1), asarray=False)
    if not x.shape[0]:  # Dask would leave its chunks as they are, or make them NumPy's
        return x.blocks[0, 0].map_blocks(
            _no_vectors, x.shape[1], chunks=(0, x.shape[1]), meta=x._meta
        )
    if x.numblocks[1] == 1:
        return x
    # Wider chunks get fewer rows, so that they do not outgrow memory.
    return x.rechunk({1: -1} if np.isnan(x.shape[0]) else {0: "auto", 1: -1})


def _no_vectors(chunk: Array, width: int) -> Array:
    return chunk.reshape(0, width)
