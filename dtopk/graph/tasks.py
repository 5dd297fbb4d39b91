"""The functions that workers run in a tree reduction."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from dtopk import checks, eager
from dtopk.arrays import Array, Pair, is_cupy, with_fill_value
from dtopk.gpu.transfer import keep_bfloat16_between_processes
from dtopk.graph.positions import Lengths, RowSpace
from dtopk.order import Order
from dtopk.query import Query

# Candidates and the chunk lengths behind them. A plain tuple with an array first is what lets
# Dask and dask-cuda see its size and its device, and send it without pickling.
Partial: TypeAlias = tuple[Array, Array, Lengths]


def select_in_chunk(
    chunk: Array, origin: tuple[int, ...], axes: tuple[int, ...], space: RowSpace, query: Query
) -> Partial:
    box, start = [chunk.shape[axis] for axis in axes], space.flat(origin)
    bits, indices = eager.select(chunk, axes, query, start)
    if query.windows:  # the chunk is contiguous in a known row, and some windows may be empty
        return bits, eager.shift(indices, start), {}
    return bits, space.place(indices, origin, box), space.lengths(origin, box)


def select_in_part(values: Array, indices: Array, axis: int, offset: int, query: Query) -> Partial:
    return *eager.merge([eager.from_part(values, indices, axis, offset, query.order)], query), {}


def merge_partials(partials: Sequence[Partial], query: Query, in_order: bool) -> Partial:
    parts = [(bits, indices) for bits, indices, _ in partials]
    if query.windows is None:
        # Padding here would only be carried up the tree, and stand out of order in it.
        query = query._replace(k=min(query.length, sum(bits.shape[-1] for bits, _ in parts)))
    lengths = {chunk: length for *_, seen in partials for chunk, length in seen.items()}
    return *eager.merge(parts, query, in_order=in_order), lengths


def pass_on(partial: Partial) -> Partial:
    return partial


def settle_lengths(partial: Partial, space: RowSpace, k: int) -> Partial:
    """Does at the root what the call could not, as it did not know the length of the row."""
    bits, indices, lengths = partial
    checks.count(k, math.prod(space.true_shape(lengths)))
    return bits, space.close_gaps(indices, lengths), {}


def unpack_values(
    partial: Partial, axis: int, on_host: bool, order: Order, fill_value: Any
) -> Array:
    """`fill_value` is None unless the input declares masked chunks."""
    candidates = _candidates(partial, on_host)
    if is_cupy(candidates[0]) and order.dtype.name == "bfloat16":
        keep_bfloat16_between_processes()
    masked = fill_value is not None or eager.has_masked(candidates)
    return with_fill_value(eager.to_values(candidates, axis, order, masked), fill_value)


def unpack_indices(partial: Partial, axis: int, on_host: bool) -> Array:
    candidates = _candidates(partial, on_host)
    return eager.to_indices(candidates, axis, eager.has_masked(candidates))


def _candidates(partial: Partial, on_host: bool) -> Pair:
    """A client without a GPU can neither declare nor receive CuPy arrays, so it gets NumPy's."""
    bits, indices, _ = partial
    return (bits.get(), indices.get()) if on_host and is_cupy(bits) else (bits, indices)
