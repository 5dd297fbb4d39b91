"""`topk` and `approx_topk`: the best entries of each row."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np

from dtopk import local
from dtopk.arrays import (
    Array,
    chunk_of,
    is_cupy,
    is_dask,
    is_on_gpu,
    is_sparse,
    namespace,
    on_device_of,
)
from dtopk.core import checks
from dtopk.core.boxes import as_rows_shape
from dtopk.core.query import Within, clipped
from dtopk.core.requests import Request
from dtopk.local.candidates import MASKED, narrowed
from dtopk.local.positions import unravel
from dtopk.local.rows import beside, widened
from dtopk.reductions import scans
from dtopk.reductions.base import Axes, Chunk, Region, State
from dtopk.reductions.ranking import Ranking, fill_value_of


@dataclass(frozen=True)
class RowRanking(Ranking):
    """Its operands are `x`, and then the three arrays of a `Within`, if it has one."""

    has_ranges: bool = False  # `starts` or `lengths` is given
    span: range | None = None  # of the row, that holds all those ranges

    @classmethod
    def of(
        cls, x: Array, axes: tuple[int, ...], request: Request, within: Within | None = None
    ) -> Self:
        shape = as_rows_shape(x.shape, axes)
        padded = within is not None or is_sparse(chunk_of(x))
        query = request.query(shape, x.dtype, padded)
        has_ranges = within is not None and not (within.starts is None and within.lengths is None)
        span = _span_of(within, shape[-1]) if within and has_ranges and is_dask(x) else None
        return cls(axes, query, has_ranges, span, fill_value=fill_value_of(x))

    def layout(self, ndim: int) -> Mapping[str, Axes]:
        batch = [axis for axis in range(ndim) if axis not in self.axes]
        return {"x": range(ndim), "starts": batch, "lengths": batch, "where": range(ndim)}

    @property
    def needs_contiguous_chunks(self) -> bool:
        return self.query.windows is not None  # they are dealt along the flattened row

    @property
    def is_shiftable(self) -> bool:
        return not self.has_ranges

    @property
    def reach(self) -> range | None:
        return self.span

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        x, *limits = arrays
        within, box = Within(*limits) if limits else None, [x.shape[axis] for axis in self.axes]
        if box == list(at.row_shape):
            return local.select(x, self.axes, self.query, 0, within)
        query = self.query._replace(sorted=True)
        if query.windows:
            return local.select_in_stretch(x, self.axes, query, at.start)
        if within and self.has_ranges:
            within = None if 0 in box else _within_chunk(x, within, box, at)
        bits, indices = local.select(x, self.axes, query, 0, within)
        with on_device_of(indices):
            return bits, in_row(indices, box, at, query.padded)

    def scan(
        self, chunks: Iterable[Chunk], earlier: Sequence[State], in_order: bool
    ) -> Iterator[State]:
        if self.query.windows or self.query.padded or self.query.length == 0:
            return super().scan(chunks, earlier, in_order)
        if isinstance(chunks, Sequence) and (is_cupy(chunks[0][0][0]) or not in_order):
            return chain(earlier, scans.by_shares(self, chunks))
        if in_order:
            return chain(earlier, scans.pooled(self, chunks))
        return super().scan(chunks, earlier, in_order)

    def check_length(self, state: State, n: int) -> None:
        if not (self.query.clamped or self.query.padded):
            checks.count(self.query.k, n)
        checks.index_dtype(self.query.index_dtype, n)


def _span_of(within: Within, n: float) -> range | None:
    """Only where the host can tell without computing anything."""
    if math.isnan(n) or any(is_dask(a) or is_cupy(a) for a in within[:2]):
        return None
    starts, lengths = (a if a is None else widened(a) for a in within[:2])
    begins, ends = clipped(starts, lengths, int(n))
    return range(int(np.min(begins, initial=int(n))), int(np.max(ends, initial=0)))


def in_row(indices: Array, box: Sequence[int], at: Region, padded: bool = False) -> Array:
    """Positions in the row, from `indices` into the chunk of shape `box`, which may change."""
    # A step along one of the chunk's axes also skips what the row has beyond the next one's end.
    lines, moves = indices, at.start
    for axis in reversed(range(1, len(box) if indices.size else 0)):
        lines = (lines & MASKED - 1) // box[axis]
        if gap := (at.row_shape[axis] - box[axis]) * math.prod(at.row_shape[axis + 1 :]):
            moves = moves + lines * gap
    indices += (indices >= 0) * moves if padded else moves
    return narrowed(indices, math.prod(at.row_shape))


def _within_chunk(chunk: Array, within: Within, box: Sequence[int], at: Region) -> Within:
    """`within`, with its ranges counted in the chunk."""
    # A sparse chunk's values stand for its device. With an axis, no step below yields a scalar.
    model = chunk.data if is_sparse(chunk) and is_on_gpu(chunk) else chunk
    starts, lengths = (a if a is None else beside(model, widened(a))[None] for a in within[:2])
    begins, ends = (
        _count_before(namespace(model).array(bound, ndmin=1), box, at)
        for bound in clipped(starts, lengths, MASKED - 1)
    )
    return Within(begins[0, ...], (ends - begins)[0, ...], within.where)


def _count_before(positions: Array, box: Sequence[int], at: Region) -> Array:
    """How many entries of the chunk of shape `box` lie before each of `positions` in the row.

    So a range of the row becomes one of the chunk, even where that is not contiguous in the row.
    """
    count, inside = 0, True
    for dimension, coordinate in enumerate(unravel(positions, at.row_shape)):
        offset = coordinate - at.origin[dimension]
        count = count + inside * offset.clip(0, box[dimension]) * math.prod(box[dimension + 1 :])
        inside = inside & (offset >= 0) & (offset < box[dimension])
    return count
