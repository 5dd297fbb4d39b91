"""Brings Dask arrays of vectors into the chunks that a search takes, and prepares an index's."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import persist
from dask.task_spec import DataNode

from dtopk.arrays import Array, is_dask
from dtopk.graph.alignment import INLINE_BYTES
from dtopk.local import neighbors
from dtopk.local.transport import received


def operands(queries: Array, base: Array, prepared: Any) -> tuple[Array, Array, Array | None]:
    if prepared is not None and not is_dask(base):
        base, prepared = _as_one_chunk(base, prepared)
    few = not is_dask(queries) and queries.nbytes <= INLINE_BYTES
    return queries if few else _whole_vectors(queries), _whole_vectors(base), prepared


def prepare(base: Array, metric: str) -> tuple[Array, Array]:
    """The persisted base, and an array whose chunks are the tuples of parts of its chunks."""
    base = _whole_vectors(base)
    prepared = base.map_blocks(prepare_chunk, base.dtype, metric, meta=base._meta)
    base, prepared = persist(base, prepared, optimize_graph=False)
    return base, prepared


def added_bytes(prepared: Array) -> int:
    chunks, meta = ((1,) * prepared.numblocks[0], (1,)), np.empty((0, 0), np.int64)
    return int(prepared.map_blocks(count_bytes, chunks=chunks, meta=meta).sum().compute())


def prepare_chunk(chunk: Array, dtype: np.dtype[Any], metric: str) -> tuple[neighbors.Part, ...]:
    return tuple(neighbors.prepare(received(chunk, dtype), metric))


def count_bytes(parts: Sequence[neighbors.Part]) -> Array:
    return np.array([[neighbors.added_bytes(parts)]], np.int64)


def _as_one_chunk(base: Array, parts: Sequence[neighbors.Part]) -> tuple[Array, Array]:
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
