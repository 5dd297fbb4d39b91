"""The tasks for a persisted array, each of which takes many chunks.

A *band* is the blocks of rows that become one chunk of the result. They are numbered in C order.
Their rows are stacked, since to merge or to send a small array costs as much as a large one.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from dtopk import local
from dtopk.arrays import Array, is_masked, is_sparse, namespace
from dtopk.core.query import Query
from dtopk.graph.positions import RowSpace
from dtopk.graph.tasks import ChunkLimits, Partial, merge_partials, select_in_chunk

Batches: TypeAlias = dict[int, tuple[int, ...]]  # the shape of the rows of each block, in order
Band: TypeAlias = tuple[Array, Array, Batches]  # the candidates of those blocks, stacked
# A chunk, where it begins in the row, and what of it competes.
Placed: TypeAlias = tuple[Array, tuple[int, ...], ChunkLimits | None]

# Rows only a few times as long as k give little to prune and much to merge, so it pays to copy such
# chunks side by side until rows are this many times k, or the copy has this many bytes.
WORTHWHILE_LENGTH = 128
MOST_COPIED_BYTES = 16 << 20


def select_in_group(
    chunks: Sequence[Array],
    places: Sequence[tuple[int, tuple[int, ...]]],
    axes: tuple[int, ...],
    space: RowSpace,
    query: Query,
    in_order: bool,
    split_every: int,
    limits: Sequence[ChunkLimits] | None = None,
) -> Band:
    """Selects in many chunks. `places` has the number of each one's block, and its origin."""
    by_block: dict[int, list[Placed]] = defaultdict(list)
    for number, (chunk, (block, origin)) in enumerate(zip(chunks, places, strict=True)):
        by_block[block].append((chunk, origin, limits[number] if limits else None))
    # Dask's workers hand freed memory back at once, and fresh pages cost more than a copy.
    room = namespace(chunks[0]).empty(MOST_COPIED_BYTES, np.uint8)
    found: dict[int, list[Partial]] = defaultdict(list)
    for block, placed in by_block.items():
        for run in _runs(placed, axes, query):
            if len(run) == 1:
                chunk, origin, own = run[0]
                found[block].append(select_in_chunk(chunk, origin, axes, space, query, own))
            else:
                found[block].append(_select_side_by_side(run, axes[0], query, room))
            if len(found[block]) == split_every:
                found[block] = [merge_partials(found[block], query, in_order)]
    return _merge_blocks(found, query, in_order)


def merge_bands(bands: Sequence[Band], query: Query) -> Band:
    found = defaultdict(list)
    for band in bands:
        for block, partial in _unstack(band):
            found[block].append(partial)
    return _merge_blocks(found, query, in_order=False)  # the workers' chunks interleave


def join_bands(bands: Sequence[Band], query: Query, grid: tuple[int, ...]) -> Partial:
    """Merges all there is of a band, and lays out its blocks, `grid` of them along each axis."""

    def join(arrays: list[Array]) -> Array:
        concatenate = namespace(arrays[0]).concatenate
        for axis, run in reversed(list(enumerate(grid))):
            arrays = [concatenate(arrays[i : i + run], axis) for i in range(0, len(arrays), run)]
        return arrays[0]

    partials = [partial for _, partial in _unstack(merge_bands(bands, query))]
    return join([bits for bits, *_ in partials]), join([where for _, where, _ in partials]), {}


def _runs(placed: Sequence[Placed], axes: tuple[int, ...], query: Query) -> Iterator[list[Placed]]:
    """The chunks in runs that are worth selecting in together."""
    plain = not any(is_masked(x) or is_sparse(x) or limits for x, _, limits in placed)
    if not plain or len(axes) != 1 or query.windows:
        yield from ([one] for one in placed)
        return
    run: list[Placed] = []
    length = size = 0
    for one in placed:
        width, nbytes = one[0].shape[axes[0]], one[0].nbytes
        length, size = length + width, size + nbytes
        if run and (length > WORTHWHILE_LENGTH * query.length or size > MOST_COPIED_BYTES):
            yield run
            run, length, size = [], width, nbytes
        run.append(one)
    yield run


def _select_side_by_side(run: Sequence[Placed], axis: int, query: Query, room: Array) -> Partial:
    order, xp, shape = query.order, namespace(room), list(run[0][0].shape)
    in_row = np.concatenate([start + np.arange(chunk.shape[axis]) for chunk, (start,), _ in run])
    shape[axis] = len(in_row)
    joined = room.view(order.unsigned)[: math.prod(shape)].reshape(shape)
    xp.concatenate([order.bits(chunk) for chunk, *_ in run], axis, out=joined)
    bits, positions = local.select(order.values(joined), (axis,), query)
    return bits, xp.asarray(in_row)[positions], {}


def _merge_blocks(found: dict[int, list[Partial]], query: Query, in_order: bool) -> Band:
    bits, indices, batches = band = _stack(found, query)
    if query.length == 0 or all(len(partials) == 1 for partials in found.values()):
        return band
    parts: list[Partial] = [(bits, indices, {})]
    if query.k is None:  # unaggregated windows merge place by place
        cuts = [slice(at, at + query.length) for at in range(0, bits.shape[1], query.length)]
        parts = [(bits[:, cut], indices[:, cut], {}) for cut in cuts]
    return *merge_partials(parts, query, in_order)[:2], batches


def _stack(found: dict[int, list[Partial]], query: Query) -> Band:
    """Each block's partials side by side, followed by padding, and the blocks one below another."""
    batches = {block: found[block][0][0].shape[:-1] for block in sorted(found)}
    height = sum(map(math.prod, batches.values()))
    width = max(sum(bits.shape[-1] for bits, *_ in partials) for partials in found.values())
    band = *local.padding(found[min(found)][0][0], (height, width), query.order), batches
    for block, (all_bits, all_indices, _) in _unstack(band):
        stop = 0
        for bits, indices, _ in found[block]:
            start, stop = stop, stop + bits.shape[-1]
            all_bits[..., start:stop], all_indices[..., start:stop] = bits, indices
    return band


def _unstack(band: Band) -> Iterator[tuple[int, Partial]]:
    """Views of each block's rows."""
    bits, indices, batches = band
    stop = 0
    for block, batch in batches.items():
        start, stop, shape = stop, stop + math.prod(batch), (*batch, bits.shape[1])
        yield block, (bits[start:stop].reshape(shape), indices[start:stop].reshape(shape), {})
