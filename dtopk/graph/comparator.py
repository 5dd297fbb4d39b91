"""The tree reduction under a caller's comparator, up which all the operands travel together."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import List, TaskRef

from dtopk.arrays import Array, is_cupy, namespace
from dtopk.core.boxes import inserted
from dtopk.graph.blocks import without_spare_chunks
from dtopk.graph.reduction import Reduction
from dtopk.graph.transport import received, sendable
from dtopk.local.comparator import ComparatorQuery, Entries, best_entries, merge_entries


def chunked_alike(arrays: Sequence[Array]) -> list[Array]:
    labels = tuple(range(arrays[0].ndim))
    lazy = [without_spare_chunks(da.asanyarray(x)) for x in arrays]
    return list(da.unify_chunks(*(a for x in lazy for a in (x, labels)))[1])


def lazy_best_entries(
    operands: Sequence[Array], axis: int, query: ComparatorQuery, length: int
) -> list[Array]:
    """Each of `operands`, which are chunked alike, at the `length` winners along `axis`."""
    dtypes, batch_chunks = [x.dtype for x in operands], list(operands[0].chunks)
    sizes = batch_chunks.pop(axis)
    starts = list(accumulate(sizes, initial=0))
    occupied = [along for along, size in enumerate(sizes) if size] or [0]

    tree = Reduction(operands, batch_chunks, None, axis, query)
    for block in tree.row_blocks():
        leaves = []
        for along in occupied:
            chunks = List(*(TaskRef((x.name, *inserted(block, axis, along))) for x in operands))
            leaves.append(tree.add(compare_in_chunk, chunks, dtypes, axis, query, starts[along]))
        last = tree.narrow(leaves, merge_chunks, query)
        tree.roots[block] = tree.add(merge_chunks, List(*last), query) if last[1:] else last[0]

    results = []
    for number, x in enumerate(operands, start=1):
        unpack = partial(_unpack, number=number, axis=axis, on_host=not is_cupy(x._meta))
        results.append(tree.result(f"operand-{number}", axis, length, x._meta, unpack))
    return results


def compare_in_chunk(
    chunks: Sequence[Array],
    dtypes: Sequence[np.dtype[Any]],
    axis: int,
    query: ComparatorQuery,
    start: int,
) -> Entries:
    operands = [received(x, dtype) for x, dtype in zip(chunks, dtypes, strict=True)]
    return tuple(map(sendable, best_entries(operands, axis, query, start)))


def merge_chunks(parts: Sequence[Entries], query: ComparatorQuery) -> Entries:
    return tuple(map(sendable, merge_entries(parts, query)))


def _unpack(entries: Entries, number: int, axis: int, on_host: bool) -> Array:
    values = sendable(entries[number], on_host)
    return namespace(values).moveaxis(values, -1, axis)
