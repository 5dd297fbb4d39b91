"""The tree reduction: select in each chunk, merge, and unpack values and indices from one root."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.task_spec import List, TaskRef

from dtopk.arrays import Array, TopK, is_cupy, is_masked, is_on_gpu, is_sparse
from dtopk.core.boxes import Block, are_contiguous, blocks_of, inserted
from dtopk.core.query import Query, Within
from dtopk.graph import persisted, placement, tasks
from dtopk.graph.blocks import without_spare_chunks
from dtopk.graph.limits import Limits
from dtopk.graph.positions import RowSpace
from dtopk.graph.reduction import Reduction


def select(
    x: Array,
    axes: tuple[int, ...],
    result_axis: int,
    query: Query,
    split_every: int | None,
    within: Within | None = None,
) -> TopK:
    """Lazy values and indices for `query` along `axes`, which become the axis `result_axis`."""
    if query.windows and not are_contiguous([x.chunks[axis] for axis in axes]):
        # Windows are dealt along the flattened row, so a chunk must be contiguous in it.
        entries = math.prod(x.chunksize[axis] for axis in axes)
        slices = max(1, entries // max(1, math.prod(x.shape[axis] for axis in axes[1:])))
        x = without_spare_chunks(x).rechunk({axes[0]: slices} | dict.fromkeys(axes[1:], -1))
    limits = within and Limits(x, axes, within)
    x, *companions = (limits.x, *limits.arrays) if limits else (x,)
    given = within and [array is not None for array in within]
    row_chunks = [x.chunks[axis] for axis in axes]
    space = RowSpace.of(row_chunks)
    starts = space.starts(row_chunks)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    batch_chunks = [x.chunks[axis] for axis in kept]
    # Sorted parts that follow each other along the row merge without a sort by index.
    query = query._replace(sorted=query.sorted or any(len(sizes) > 1 for sizes in row_chunks))
    in_order = query.windows is None and are_contiguous(row_chunks)

    def chunks_of(tree: Tree, row_block: Block) -> Iterator[tuple[Block, tuple[int, ...], Any]]:
        """The chunks to read of a block of rows, where each begins in the row, and its limits."""
        origins = {}
        for along in blocks_of(row_chunks):
            block = dict(zip((*kept, *axes), (*row_block, *along), strict=True))
            origin = tuple(start[i] for start, i in zip(starts, along, strict=True))
            origins[tuple(block[axis] for axis in range(x.ndim))] = origin
        wanted = limits.of_chunks(tree, list(origins)) if limits else dict.fromkeys(origins)
        return ((block, origins[block], own) for block, own in wanted.items())

    def chunk_by_chunk() -> Tree:
        tree = Tree([x, *companions], batch_chunks, query, split_every, axes, result_axis, given)
        for row_block in tree.row_blocks():
            leaves = [
                tree.add(tasks.select_in_chunk, _ref(x, block), origin, axes, space, query, own)
                for block, origin, own in chunks_of(tree, row_block)
            ]
            root = tree.merge(leaves, in_order)
            if any(space.room):
                needed = 0 if query.clamped or query.padded else query.k
                root = tree.add(tasks.settle_lengths, root, space, needed)
            tree.roots[row_block] = root
        return tree

    def worker_by_worker(held: dict[Block, str]) -> Tree:
        runs_by_axis = placement.runs(batch_chunks, query.length)
        joined = [
            tuple(sum(sizes[run.start : run.stop]) for run in runs)
            for sizes, runs in zip(batch_chunks, runs_by_axis, strict=True)
        ]
        # The same keys must not name other groups once chunks have moved.
        layout = axes, result_axis, given, str(sorted(held.items()))
        tree = Tree([x, *companions], joined, query, split_every, *layout)
        options = axes, space, query, in_order, tree.split_every
        for number, band in zip(tree.row_blocks(), product(*runs_by_axis), strict=True):
            places, own_limits = {}, {}
            for rows, row_block in enumerate(product(*band)):
                for block, origin, own in chunks_of(tree, row_block):
                    places[block], own_limits[block] = (rows, origin), own
            leaves = []
            for group in placement.groups(x, list(places), held):
                chunks, where = List(*(_ref(x, b) for b in group)), [places[b] for b in group]
                owns = List(*(own_limits[b] for b in group)) if limits else None
                leaves.append(tree.add(persisted.select_in_group, chunks, where, *options, owns))
            last = List(*tree.narrow(leaves, persisted.merge_bands, query))
            root = tree.add(persisted.join_bands, last, query, tuple(map(len, band)))
            tree.roots[number] = tree.padded(root)
        return tree

    held = placement.holders(x)
    return (worker_by_worker(held) if held else chunk_by_chunk()).unpack(result_axis, x._meta)


def merge(
    parts: Sequence[tuple[Array, Array]], axis: int, offsets: Sequence[int], query: Query
) -> TopK:
    """Lazy values and indices of the best entries of `parts`, some of which are Dask arrays."""
    # Each part has its own length along `axis`. Along the other axes all must be chunked alike.
    labelled: list[Any] = []
    for number, part in enumerate(parts):
        labels = tuple(f"part {number}" if a == axis else a for a in range(part[0].ndim))
        for array in part:
            labelled += [without_spare_chunks(da.asanyarray(array)), labels]
    _, arrays = da.unify_chunks(*labelled)

    batch_chunks = [sizes for a, sizes in enumerate(arrays[0].chunks) if a != axis]
    tree = Tree(arrays, batch_chunks, query, None, axis, offsets)
    for row_block in tree.row_blocks():
        leaves = []
        for values, indices, offset in zip(arrays[::2], arrays[1::2], offsets, strict=True):
            for along in range(values.numblocks[axis]):
                block = inserted(row_block, axis, along)
                chunks = _ref(values, block), _ref(indices, block)
                leaves.append(tree.add(tasks.select_in_part, *chunks, axis, offset, query))
        tree.roots[row_block] = tree.merge(leaves, in_order=False)
    metas = [values._meta for values in arrays[::2]]
    return tree.unpack(axis, max(metas, key=is_masked))


class Tree(Reduction):
    """A reduction of candidates, which ends in values and indices."""

    def __init__(
        self,
        inputs: Sequence[Array],
        batch_chunks: Sequence[tuple[int, ...]],
        query: Query,
        split_every: int | None,
        *options: object,
    ) -> None:
        super().__init__(inputs, batch_chunks, split_every, query, *options)
        self.query = query

    def merge(self, leaves: Sequence[TaskRef], in_order: bool) -> TaskRef:
        """The root over `leaves`. If the query is `padded`, they may hold fewer than k in all."""
        if len(leaves) == 1 and not self.query.padded:
            # Dask does not fuse a task with its chunk's producer if two others depend on it.
            return self.add(tasks.pass_on, leaves[0])
        root, *others = self.narrow(leaves, tasks.merge_partials, self.query, in_order)
        if others:
            root = self.add(tasks.merge_partials, List(root, *others), self.query, in_order)
        return self.padded(root)

    def padded(self, root: TaskRef) -> TaskRef:
        return self.add(tasks.pad, root, self.query) if self.query.padded else root

    def unpack(self, axis: int, meta: Array) -> TopK:
        if is_sparse(meta):
            meta = meta.data if is_on_gpu(meta) else np.empty(0, meta.dtype)
        ndim, length, masked = len(self.batch_chunks) + 1, self.query.length, is_masked(meta)
        where: dict[str, Any] = {"axis": axis, "on_host": not is_cupy(meta)}
        fill_value = meta.fill_value if masked else None
        values = partial(
            tasks.unpack_values, **where, order=self.query.order, fill_value=fill_value
        )
        indices = partial(tasks.unpack_indices, **where)
        indices_meta = np.empty_like(np.asarray(meta) if masked else meta, np.int64, shape=0)
        return TopK(
            self.result("values", axis, length, meta_from_array(meta, ndim), values),
            self.result("indices", axis, length, meta_from_array(indices_meta, ndim), indices),
        )


def _ref(x: Array, block: Block) -> TaskRef:
    return TaskRef((x.name, *block))
