"""The question of `dtopk run`: the best entries of each row, or of each group in it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from dtopk import local
from dtopk.arrays import Array, TopK
from dtopk.core import boxes, checks
from dtopk.core.boxes import Box, are_contiguous, extent, whole
from dtopk.core.order import Order, order_for
from dtopk.core.query import Grouping, Query
from dtopk.graph.positions import RowSpace
from dtopk.io.inputs import Input
from dtopk.jobs.spec import INDICES, Candidates, Division, Question
from dtopk.native import approximation
from dtopk.reductions.base import Output

# What a core could compute in the time that one entry takes to join the winners, or to leave them.
_OPERATIONS_PER_CANDIDATE = 500


class Ranking(Question):
    def __init__(self, data: Input, axes: tuple[int, ...], options: dict[str, Any]) -> None:
        self.options, self.inputs = options, [data]
        is_masked = any(shard.may_be_masked for shard in data.shards)
        self.outputs = Output("values", data.dtype, is_masked=is_masked), INDICES
        self._data, self._axes = data, axes
        self._kept = [axis for axis in range(data.ndim) if axis not in axes]
        self._row = tuple(data.shape[axis] for axis in axes)
        self.batch = tuple(data.shape[axis] for axis in self._kept)
        self.axis = axes[0] if len(axes) == 1 else len(self.batch)
        self._query = self._checked_query()
        self.answer = (self._query.length,)

    def _checked_query(self) -> Query:
        options, data = self.options, self._data
        order, k = order_for(data.dtype, options["largest"], options["nan"]), options["k"]
        if "recall_target" not in options:
            return Query(
                order, checks.count(k, math.nan if self._is_padded else math.prod(self._row))
            )
        if self._is_padded:
            raise ValueError("--recall-target takes neither a sparse input nor --groupby")
        target, override = options["recall_target"], options["reduction_input_size_override"]
        k, windows = approximation(
            data.shape, self._axes, k, target, True, override, options["seed"]
        )
        return Query(order, k, windows=windows)

    @property
    def _is_padded(self) -> bool:
        return self._data.is_sparse

    @property
    def operations(self) -> float:
        """Of a row in random order, about `k ln(n / k)` entries are among the best so far."""
        if not self.size or self._data.host_only:
            return 0
        passing = 1 + math.log(max(1, math.prod(self._row) / math.prod(self.answer)))
        return self.size * passing * _OPERATIONS_PER_CANDIDATE

    def division(self, size: int, device: str) -> Division:
        grid = boxes.grid_of(self._data.chunks(size, self._axes))
        along = tuple(grid[axis] for axis in self._axes)
        if self._query.windows and not are_contiguous(boxes.chunks_of(along)):
            # Windows are dealt along the flattened row, so a part must be contiguous in it.
            slices = max(1, math.prod(boxes.widest(along)) // math.prod(self._row[1:]))
            along = boxes.even_grid(self._row, (slices, *self._row[1:]))
        parts = boxes.cut(whole(self._row), along)

        def parts_of(band: Box) -> Iterator[Callable[[], Candidates]]:
            for part in parts:
                box = dict(zip((*self._kept, *self._axes), (*band, *part), strict=True))
                read = self._data.reader(tuple(box[axis] for axis in sorted(box)), device)
                yield self._task(read, part)

        bands = tuple(grid[axis] for axis in self._kept)
        is_contiguous = are_contiguous(boxes.chunks_of(along))
        return Division(bands, parts_of, *self._merge_and_finish(is_contiguous))

    def _task(self, read: Callable[[], Array], part: Box) -> Callable[[], Candidates]:
        return partial(_select, read, self._axes, self._row, part, self._query)

    def _merge_and_finish(self, is_contiguous: bool) -> tuple[Any, Any]:
        in_order = is_contiguous and not self._query.windows
        return partial(_merge, self._query, in_order), partial(_finish, self._query)


class GroupRanking(Ranking):
    """Candidates come with the numbers of their groups, since a part usually holds few of them."""

    def __init__(
        self, data: Input, axis: int, options: dict[str, Any], groups: Array, count: int
    ) -> None:
        super().__init__(data, (axis,), options)
        self._groups, self.answer = groups, (count, *self.answer)

    @property
    def _is_padded(self) -> bool:
        return True

    def _task(self, read: Callable[[], Array], part: Box) -> Callable[[], Candidates]:
        return partial(
            _select_in_groups, read, self.axis, self._groups[part], part[0].start, self._query
        )

    def _merge_and_finish(self, is_contiguous: bool) -> tuple[Any, Any]:
        return partial(_merge_groups, self._query), partial(
            _finish_groups, self._query, self.answer[0]
        )


def _select(
    read: Callable[[], Array], axes: tuple[int, ...], row: tuple[int, ...], part: Box, query: Query
) -> Candidates:
    space, origin = RowSpace(row, (None,) * len(row)), [side.start for side in part]
    if query.windows:
        return local.select_in_stretch(read(), axes, query, space.flat(origin))
    bits, indices = local.select(read(), axes, query)
    return bits, space.place(indices, origin, extent(part))


def _merge(query: Query, in_order: bool, parts: Sequence[Any]) -> Candidates:
    if not query.windows:  # padding would only be carried up the tree
        query = query._replace(k=min(query.length, sum(bits.shape[-1] for bits, _ in parts)))
    return local.merge(parts, query, in_order=in_order)


def _finish(query: Query, band: Box, candidates: Any) -> TopK:
    candidates = local.pad(candidates, query.length, query.order)
    masked = local.has_masked(candidates)
    values = local.to_values(candidates, -1, query.order, masked)
    return TopK(values, local.to_indices(candidates, -1, masked))


def _select_in_groups(
    read: Callable[[], Array], axis: int, groups: Array, start: int, query: Query
) -> Candidates:
    held = np.unique(groups[groups >= 0])
    grouping = Grouping(len(held), np.where(groups < 0, -1, np.searchsorted(held, groups)))
    bits, indices = local.select_in_groups(read(), axis, query, grouping)
    return bits, local.shift(indices, start), held


def _merge_groups(query: Query, parts: Sequence[Candidates]) -> Candidates:
    """Only groups that lie in several parts need a merge. Where they are consecutive, few do."""
    held, counts = np.unique(np.concatenate([part[2] for part in parts]), return_counts=True)
    merged = _spread(parts, held, query.order)
    if len(shared := held[counts > 1]):
        rivals = [_spread([part], shared, query.order) for part in parts]
        for array, best in zip(merged, local.merge(rivals, query, in_order=True), strict=True):
            array[..., np.flatnonzero(counts > 1), :] = best
    return *merged, held


def _finish_groups(query: Query, count: int, band: Box, candidates: Candidates) -> TopK:
    return _finish(query, band, _spread([candidates], np.arange(count), query.order))


def _spread(parts: Sequence[Candidates], wanted: Array, order: Order) -> tuple[Array, Array]:
    """Candidates for each of the `wanted` groups: those of a part that holds it, or padding."""
    *batch, _, k = parts[0][0].shape
    spread = local.padding(parts[0][0], (*batch, len(wanted), k), order)
    for *candidates, held in parts:
        _, to, source = np.intersect1d(wanted, held, assume_unique=True, return_indices=True)
        for array, part in zip(spread, candidates, strict=True):
            array[..., to, :] = part[..., source, :]
    return spread
