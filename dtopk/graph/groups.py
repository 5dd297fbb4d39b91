"""Lazy `group_topk`: a tree for each block of rows and each run of groups.

A chunk answers only for the groups from its least to its greatest, and where the host knows those,
it joins only the trees of their runs. So consecutive groups cost what their results take.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import dask.array as da
import dask.config
import numpy as np
from dask.task_spec import List, TaskRef
from dask.utils import parse_bytes

from dtopk import local
from dtopk.arrays import Array, TopK, is_cupy, is_dask, namespace, on_device_of
from dtopk.core.boxes import inserted
from dtopk.core.query import Grouping, Query
from dtopk.graph import tasks
from dtopk.graph.alignment import Companion, as_lazy, chunk_at, edges_along
from dtopk.graph.tree import Tree
from dtopk.local.rows import widened

# Candidates of shape `(*batch, groups, k)`, and the number of the first of those groups.
Span: TypeAlias = tuple[Array, Array, int]


def lazy_groups(
    x: Array, axis: int, query: Query, grouping: Grouping, split_every: int | None
) -> TopK:
    x = as_lazy(x, [(grouping.groups, [axis])])
    if grouping.groups is None:
        members = da.asanyarray(grouping.offsets).rechunk(-1)
    else:
        members = Companion("groups", grouping.groups, x, [axis]).array
    batch_chunks = [sizes for a, sizes in enumerate(x.chunks) if a != axis]
    runs = _runs(grouping.num_groups, batch_chunks, query.length)
    readers = _readers(grouping, x.chunks[axis], runs)
    by_offsets, sizes = grouping.groups is None, tuple(map(len, runs))
    query = query._replace(sorted=query.sorted or x.numblocks[axis] > 1)
    tree = Tree([x, members], [*batch_chunks, sizes], query, split_every, axis, by_offsets, sizes)

    for *row_block, number in tree.row_blocks():
        if number == 0:
            edges = edges_along(tree, x, inserted(tuple(row_block), axis, 0), axis)
        run, leaves = runs[number], []
        for along in readers[number]:
            chunk = chunk_at(x, inserted(tuple(row_block), axis, along))
            options = edges[along], axis, query, grouping.num_groups, run, by_offsets
            leaves.append(tree.add(select_in_chunk, chunk, chunk_at(members, [along]), *options))
        last = List(*tree.narrow(leaves, merge_spans, query))
        root = tree.add(fill_run, last, query, run)
        if by_offsets and (is_dask(grouping.offsets) or isinstance(edges[-1], TaskRef)):
            root = tree.add(check_offsets, root, chunk_at(members, [0]), edges[-1])
        tree.roots[*row_block, number] = root
    values, indices = tree.unpack(x.ndim, x._meta)
    return TopK(*(da.moveaxis(a, (-2, -1), (axis, axis + 1)) for a in (values, indices)))


def _runs(num_groups: int, batch_chunks: Sequence[Sequence[float]], k: int) -> list[range]:
    """The groups of each chunk of the result, which is no larger than Dask likes."""
    rows = math.prod(max(sizes) for sizes in batch_chunks if not math.isnan(sum(sizes)))
    entries = parse_bytes(dask.config.get("array.chunk-size")) // np.dtype(np.int64).itemsize
    step = max(1, int(entries // max(1, rows * k)))
    return [range(at, min(at + step, num_groups)) for at in range(0, num_groups or 1, step)]


def _readers(grouping: Grouping, sizes: Sequence[int], runs: Sequence[range]) -> list[list[int]]:
    """For each run, the chunks that may hold some of it. One at least gives the batch's shape."""
    if math.isnan(sum(sizes)) or any(is_dask(a) or is_cupy(a) for a in grouping):
        return [list(range(len(sizes)))] * len(runs)
    _, groups, offsets = grouping
    spans = [
        _span_of_offsets(widened(offsets), begin, end)
        if groups is None
        else _span_of_groups(widened(groups[begin:end]))
        for begin, end in pairwise(accumulate(sizes, initial=0))
    ]
    return [
        [along for along, span in enumerate(spans) if _overlap(span, run)] or [0] for run in runs
    ]


def _span_of_groups(groups: Array) -> range:
    greatest = int(groups.max()) if groups.size else -1
    if greatest < 0:
        return range(0)
    return range(int(namespace(groups).where(groups < 0, greatest, groups).min()), greatest + 1)


def _span_of_offsets(offsets: Array, begin: int, end: int) -> range:
    """The groups that may hold a position from `begin` up to `end`."""
    xp = namespace(offsets)
    first, last = xp.searchsorted(offsets, xp.asarray([begin, end - 1]), "right").tolist()
    return range(first - 1, last if begin < end else 0)


def _overlap(left: range, right: range) -> range:
    return range(max(left.start, right.start), min(left.stop, right.stop)) or range(0)


def select_in_chunk(
    chunk: Array,
    members: Array,
    origin: int,
    axis: int,
    query: Query,
    num_groups: int,
    run: range,
    by_offsets: bool,
) -> Span:
    """`members` is all the offsets, or the groups of this chunk."""
    members, n = widened(members), chunk.shape[axis]
    if by_offsets:
        local.check_offsets(members, math.nan)
        span = _overlap(_span_of_offsets(members, origin, origin + n), run)
        offsets = members[span.start : span.stop + 1].astype(np.int64).clip(origin, origin + n)
        grouping = Grouping(len(span), offsets=offsets - origin)
    else:
        if len(members) != n:
            raise ValueError(f"a chunk of x is {n} long, but its chunk of groups {len(members)}")
        local.check_groups(members, num_groups)
        span = _overlap(_span_of_groups(members), run)
        grouping = Grouping(
            len(span), members.clip(-1, None) - span.start if span.start else members
        )
    bits, indices = local.select_in_groups(chunk, axis, query, grouping)
    return bits, local.shift(indices, origin), span.start


def merge_spans(spans: Sequence[Span], query: Query, run: range | None = None) -> Span:
    """Joins spans that follow each other along the row, into one over `run` or over them all."""
    held = [(range(first, first + b.shape[-2]), b, i) for b, i, first in spans if b.shape[-2]]
    if run is None:
        first = min((span.start for span, *_ in held), default=0)
        run = range(first, max((span.stop for span, *_ in held), default=0))
    model = spans[0][0]
    with on_device_of(model):
        merged = local.padding(model, (*model.shape[:-2], len(run), query.length), query.order)
        # Between two of these cuts, every group has candidates from the same spans.
        cuts = sorted({end for span, *_ in held for end in (span.start, span.stop)})
        for low, high in pairwise(cuts):
            parts = [
                (_some(bits, span, low, high), _some(indices, span, low, high))
                for span, bits, indices in held
                if low in span
            ]
            if parts:
                best = local.merge(parts, query, in_order=True) if parts[1:] else parts[0]
                for target, found in zip(merged, best, strict=True):
                    _some(target, run, low, high)[...] = found
    return *merged, run.start


def _some(array: Array, span: range, low: int, high: int) -> Array:
    return array[..., low - span.start : high - span.start, :]


def fill_run(spans: Sequence[Span], query: Query, run: range) -> tasks.Partial:
    return *merge_spans(spans, query, run)[:2], {}


def check_offsets(partial: tasks.Partial, offsets: Array, n: int) -> tasks.Partial:
    """Does at the root what the call could not, as it lacked the offsets or the row's length."""
    local.check_offsets(offsets, n)
    return partial
