"""The functions that workers run in a tree reduction."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from dtopk import local
from dtopk.arrays import Array, is_on_gpu, is_sparse, namespace, with_fill_value
from dtopk.core import checks
from dtopk.core.order import Order
from dtopk.core.query import Query, Within, clipped
from dtopk.graph.positions import Lengths, RowSpace, count_before
from dtopk.graph.transport import sendable
from dtopk.local.candidates import MASKED
from dtopk.local.rows import beside, widened

# Candidates and the chunk lengths behind them. A plain tuple with an array first is what lets
# Dask and dask-cuda see its size and its device, and send it without pickling.
Partial: TypeAlias = tuple[Array, Array, Lengths]
# A chunk's pieces of `starts`, `lengths` and `where`, its true origin in the row, and the true
# shape of the row without its first axis.
ChunkLimits: TypeAlias = Sequence[Any]


def select_in_chunk(
    chunk: Array,
    origin: tuple[int, ...],
    axes: tuple[int, ...],
    space: RowSpace,
    query: Query,
    limits: ChunkLimits | None = None,
) -> Partial:
    box, start = [chunk.shape[axis] for axis in axes], space.flat(origin)
    if query.windows:  # the chunk is contiguous in a known row
        return *local.select_in_stretch(chunk, axes, query, start), {}
    within = _within_chunk(chunk, box, *limits) if limits and 0 not in box else None
    bits, indices = local.select(chunk, axes, query, start, within)
    return bits, space.place(indices, origin, box), space.lengths(origin, box)


def _within_chunk(
    chunk: Array,
    box: Sequence[int],
    starts: Array | None,
    lengths: Array | None,
    where: Array | None,
    origin: Sequence[int],
    inner: Sequence[int],
) -> Within:
    if starts is None and lengths is None:
        return Within(where=where)
    # A sparse chunk's values stand for its device. With an axis, no step below yields a scalar.
    model = chunk.data if is_sparse(chunk) and is_on_gpu(chunk) else chunk
    starts, lengths = (
        a if a is None else beside(model, widened(a))[None] for a in (starts, lengths)
    )
    begins, ends = (
        count_before(namespace(model).array(bound, ndmin=1), origin, box, inner)
        for bound in clipped(starts, lengths, MASKED - 1)
    )
    return Within(begins[0, ...], (ends - begins)[0, ...], where)


def edge_after(edge: int, chunk: Array, axis: int) -> int:
    return edge + int(chunk.shape[axis])


def select_in_part(values: Array, indices: Array, axis: int, offset: int, query: Query) -> Partial:
    return *local.merge([local.from_part(values, indices, axis, offset, query.order)], query), {}


def merge_partials(partials: Sequence[Partial], query: Query, in_order: bool) -> Partial:
    parts = [(bits, indices) for bits, indices, _ in partials]
    if query.windows is None:
        # Padding here would only be carried up the tree, and stand out of order in it.
        query = query._replace(k=min(query.length, sum(bits.shape[-1] for bits, _ in parts)))
    lengths = {chunk: length for *_, seen in partials for chunk, length in seen.items()}
    return *local.merge(parts, query, in_order=in_order), lengths


def pass_on(partial: Partial) -> Partial:
    return partial


def pad(partial: Partial, query: Query) -> Partial:
    bits, indices, lengths = partial
    return *local.pad((bits, indices), query.length, query.order), lengths


def settle_lengths(partial: Partial, space: RowSpace, k: int) -> Partial:
    """Does at the root what the call could not, as it did not know the length of the row."""
    bits, indices, lengths = partial
    checks.count(k, math.prod(space.true_shape(lengths)))
    return bits, space.close_gaps(indices, lengths), {}


def unpack_values(
    partial: Partial, axis: int, on_host: bool, order: Order, fill_value: Any
) -> Array:
    """`fill_value` is None unless the input declares masked chunks."""
    candidates = partial[:2]
    masked = fill_value is not None or local.has_masked(candidates)
    values = local.to_values(candidates, axis, order, masked)
    return sendable(with_fill_value(values, fill_value), on_host)


def unpack_indices(partial: Partial, axis: int, on_host: bool) -> Array:
    candidates = partial[:2]
    return sendable(local.to_indices(candidates, axis, local.has_masked(candidates)), on_host)
