"""Contents with other columns of the input beside the winners: `--keep`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, whole
from dtopk.core.missing import is_missing
from dtopk.io.columns import SideColumn
from dtopk.jobs.outputs import cells
from dtopk.jobs.outputs.contents import Column, Contents, Field
from dtopk.jobs.outputs.encoding import field_for, for_npz, for_store, for_table
from dtopk.jobs.spec import Result, Spec, positions_along
from dtopk.reductions.groups import GroupRanking

if TYPE_CHECKING:
    import xarray as xr


class Kept(NamedTuple):
    """It travels to workers, which read it at the winners of their own blocks."""

    column: SideColumn
    axis: int  # of what the job reduces


class Keeping(Contents):
    """`contents`, followed by the `kept` columns."""

    def __init__(self, contents: Contents, kept: Sequence[tuple[str, Kept]]) -> None:
        super().__init__(spec := contents.spec)
        self.dims, self._contents, self._kept = contents.dims, contents, dict[str, Kept]()
        for name, column in kept:
            if name in self.reserved:
                raise ValueError(
                    f"cannot keep {name!r}: the result already uses that name; "
                    f"rename the column, as in my_{name}={name}"
                )
            self._kept[name] = column
        (self._positions,) = (n for n, out in enumerate(spec.outputs) if out.is_position)

    @property
    def reserved(self) -> set[str]:
        return self._contents.reserved | self._kept.keys()

    @cached_property
    def blanks(self) -> dict[str, Any]:
        return dict(self._contents.blanks) | {
            name: field.fill_value
            for name, field in self._fields.items()
            if isinstance(field.fill_value, np.integer) and "_FillValue" not in field.attributes
        }

    @property
    def verbatim(self) -> Mapping[str, str]:
        return self._contents.verbatim

    @property
    def hides_missing(self) -> bool:
        return self._contents.hides_missing

    def fields(self) -> dict[str, Field]:
        return self._contents.fields() | self._fields

    def encoder(
        self, rows: Box, recall: Callable[..., Array] | None = None
    ) -> Callable[[Result], dict[str, Array]]:
        """`recall` supplies entries that an earlier result holds, which are then not read."""
        axes, own = self.spec.output_axes, self._contents.encoder(rows)
        return partial(_encode, own, self._fetcher(rows), recall, self._fields, axes)

    def columns(self, result: Result, as_text: bool) -> dict[str, Column]:
        fetched = self._fetcher(whole(result[0].shape[: len(self.spec.batch)]))(result)
        kept = {
            name: for_table(*found, self._kept[name].column.attributes, as_text)
            for name, found in fetched.items()
        }
        return self._contents.columns(result, as_text) | kept

    def extras(self, result: Result) -> dict[str, Array]:
        arrays, spec = self._contents.extras(result), self.spec
        for name, found in self._fetcher(whole(spec.batch))(result).items():
            array = for_npz(name, _spread(*found, result[0].shape))
            arrays[name] = array.transpose(spec.output_axes)
        return arrays

    def frame(self) -> "xr.Dataset":
        return self._contents.frame()

    def begin_store(self, path: Path) -> None:
        self._contents.begin_store(path)

    @cached_property
    def _fields(self) -> dict[str, Field]:
        fields, spec = {}, self.spec
        may_be_padded = self.hides_missing or _may_be_padded(spec)
        for name, (column, axis) in self._kept.items():
            dtype = cells.as_numpy(column.take(np.empty(0, np.int64))).dtype
            has_gaps = column.is_nullable or (axis not in spec.kept and may_be_padded)
            fields[name] = field_for(name, dtype, column.attributes, has_gaps)
        return fields

    def _fetcher(self, rows: Box) -> "_Fetcher":
        spec = self.spec
        row = {axis: spec.shape[axis] for axis in spec.reduction.axes}
        box = dict(zip(spec.kept, rows, strict=True))
        return _Fetcher(self._kept, self._positions, box, row, self.hides_missing)


class _Fetcher(NamedTuple):
    kept: Mapping[str, Kept]
    positions: int  # which of the outputs holds them
    rows: Mapping[int, slice]  # by axis
    row: Mapping[int, int]  # the length of each axis of the row
    hides_missing: bool

    def __call__(self, result: Result) -> dict[str, tuple[Array, Any]]:
        """For each column, the place of each winner among its entries, and those entries."""
        found = self.along_axes(result)
        return {
            name: (found[axis][0], column.take(found[axis][1]))
            for name, (column, axis) in self.kept.items()
        }

    def along_axes(self, result: Result) -> dict[int, tuple[Array, Array]]:
        """For each axis of a column, the place of each winner among some positions, and those."""
        axes, positions = {kept.axis for kept in self.kept.values()}, result[self.positions]
        if self.hides_missing:
            positions = np.where(is_missing(result[0]), -1, positions)
        return {axis: self._along(axis, positions) for axis in axes}

    def _along(self, axis: int, positions: Array) -> tuple[Array, Array]:
        if side := self.rows.get(axis):
            places = np.indices(positions.shape, sparse=True)[list(self.rows).index(axis)]
            return places, np.arange(side.start, side.start + places.size)
        return _distinct(positions_along(axis, positions, self.row), self.row[axis])


def _may_be_padded(spec: Spec) -> bool:
    reduction = spec.reduction
    if isinstance(reduction, GroupRanking):
        numbers = spec.arguments[1]
        sizes = np.bincount(numbers + 1, minlength=reduction.num_groups + 1)[1:]
        return bool((sizes < spec.answer[-1]).any())
    return spec.inputs[0].is_sparse or "exclude_shards" in spec.options


def _distinct(positions: Array, length: int) -> tuple[Array, Array]:
    """The place of each among the distinct ones, masked for padding, and those in ascending order.

    `numpy.unique` would take twice the memory.
    """
    dtype = np.int32 if max(length, positions.size) < 2**31 else np.int64
    positions = positions.astype(dtype, copy=False)
    order = np.argsort(positions, axis=None)
    ascending = positions.ravel()[order]
    is_new = ascending >= 0
    is_new[1:] &= ascending[1:] != ascending[:-1]
    places = np.empty(positions.shape, dtype)
    places.reshape(-1)[order] = is_new.cumsum(dtype=dtype)
    places -= 1
    if is_new.all():
        return places, ascending
    return np.ma.masked_array(places, places < 0), ascending[is_new]


def _spread(places: Array, entries: Any, shape: tuple[int, ...]) -> Array:
    """The entry of each winner, masked where there is none."""
    entries = cells.as_numpy(entries)
    padded = np.ma.concatenate([entries, np.ma.masked_array(np.zeros(1, entries.dtype), True)])
    return padded[np.broadcast_to(np.ma.filled(places, -1), shape)]


def _encode(
    others: Callable[[Result], dict[str, Array]],
    fetch: _Fetcher,
    recall: Callable[..., Array] | None,
    fields: Mapping[str, Field],
    axes: tuple[int, ...],
    result: Result,
) -> dict[str, Array]:
    arrays, found = others(result), fetch.along_axes(result)
    for name, (column, axis) in fetch.kept.items():
        (places, positions), field = found[axis], fields[name]
        # The entry at each of the positions, and after them that for padding.
        table = np.zeros(len(positions) + 1, field.dtype)
        is_new = np.append(np.ones(len(positions), bool), np.ma.is_masked(places))
        if recall:
            is_new[:-1] = ~recall(name, axis, positions, table)
        wanted = positions[is_new[:-1]]
        order = np.append(np.arange(len(wanted)), np.full(int(is_new[-1]), -1))
        table[is_new] = for_store(name, _spread(order, column.take(wanted), order.shape), field)
        rows = np.broadcast_to(np.ma.filled(places, -1), result[0].shape)
        arrays[name] = table[rows].transpose(axes)
    return arrays
