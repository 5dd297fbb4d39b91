"""Contents with other columns of the input beside the winners: `--keep`, and `--groupby`."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, whole
from dtopk.core.missing import blank_for, exceeds_float64, is_missing
from dtopk.io.columns import SideColumn
from dtopk.jobs.outputs import cells
from dtopk.jobs.outputs.contents import Bare, Column, Contents, Field, filled, row_numbers
from dtopk.jobs.outputs.tables import widened
from dtopk.jobs.spec import Result, Spec
from dtopk.local.positions import unravel
from dtopk.reductions.groups import GroupRanking
from dtopk.tables.keys import is_arrow

if TYPE_CHECKING:
    import xarray as xr

_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_VARIABLE_NAME = re.compile(r"(?!zarr\.json$|__|(draft|finished)-)\w([^/\\\x00-\x1f]*[^/\\\s])?")


class Kept(NamedTuple):
    """It travels to workers, which read it at the winners of their own blocks."""

    column: SideColumn
    axis: int  # of what the job reduces


class Grouped(Bare):
    """The groups' `keys` label an axis of the result, which is called `name`."""

    def __init__(self, spec: Spec, name: str, keys: Any, about: Mapping[str, Any]) -> None:
        super().__init__(spec)
        self._others = super().reserved - (set() if spec.batch else {"row"})
        _check_free(name, self._others)
        self.dims[spec.axis] = self._name = name
        self._keys, self._attributes = keys, dict(about)

    @property
    def reserved(self) -> set[str]:
        return self._others | {self._name}

    def columns(self, result: Result, as_text: bool) -> dict[str, Column]:
        columns, (*batch, groups, _) = super().columns(result, as_text), result[0].shape
        del columns["row"]
        rows = {"row": Column(row_numbers(self.spec, (*batch, 1, 1)))} if batch else {}
        keys = _column(np.arange(groups)[:, None], self._keys, self._attributes, as_text)
        return rows | {self._name: keys} | columns

    def extras(self, result: Result) -> dict[str, Array]:
        return {self._name: _for_npz(self._name, cells.as_numpy(self._keys))}

    def frame(self) -> "xr.Dataset":
        import xarray as xr

        keys = cells.as_numpy(self._keys)
        field = _field(self._name, keys.dtype, self._attributes, has_gaps=False)
        stored = widened(_stored(self._name, keys, field))
        return xr.Dataset(coords={self._name: (self._name, stored, field.attributes)})

    def begin_store(self, path: Path) -> None:
        Contents.begin_store(self, path)


class Keeping(Contents):
    """`contents`, followed by the `kept` columns."""

    def __init__(self, contents: Contents, kept: Sequence[tuple[str, Kept]]) -> None:
        super().__init__(spec := contents.spec)
        self.dims, self._contents, self._kept = contents.dims, contents, dict[str, Kept]()
        for name, column in kept:
            _check_free(name, self.reserved)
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
            name: _column(*found, self._kept[name].column.attributes, as_text)
            for name, found in fetched.items()
        }
        return self._contents.columns(result, as_text) | kept

    def extras(self, result: Result) -> dict[str, Array]:
        arrays, spec = self._contents.extras(result), self.spec
        for name, found in self._fetcher(whole(spec.batch))(result).items():
            array = _for_npz(name, _spread(*found, result[0].shape))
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
            is_padded = axis not in spec.kept and may_be_padded
            fields[name] = _field(name, dtype, column.attributes, is_padded or column.is_nullable)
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
        if len(self.row) > 1:
            along = unravel(positions.clip(0), list(self.row.values()))[list(self.row).index(axis)]
            positions = np.where(positions < 0, -1, along)
        return _distinct(positions, self.row[axis])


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


def _check_free(name: str, reserved: Collection[str]) -> None:
    if name in reserved:
        raise ValueError(f"the result has a column or an array {name!r} already")


def _counts_dates(about: Mapping[str, Any]) -> bool:
    """Dates of a calendar that NumPy lacks are read as numbers."""
    return "calendar" in about and " since " in str(about.get("units"))


def _column(places: Array, entries: Any, about: Mapping[str, Any], as_text: bool) -> Column:
    if _counts_dates(about) and entries.dtype.kind in "iuf":
        from dtopk.labelled import dates  # xarray loads slower than most jobs run

        entries = dates.as_text(entries, str(about["units"]), str(about["calendar"]))
    if as_text:
        entries = cells.for_text(entries)
    if is_arrow(entries):
        return Column(places, entries)
    absent = np.append(np.ma.getmaskarray(entries), True)[np.ma.filled(places, -1)]
    padded = np.concatenate([np.asarray(entries), np.zeros(1, entries.dtype)])
    if padded.dtype == object:
        padded[-1] = ""
    return Column(np.ma.masked_array(np.asarray(places), absent), padded)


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
        table[is_new] = _stored(name, _spread(order, column.take(wanted), order.shape), field)
        arrays[name] = table[np.broadcast_to(np.ma.filled(places, -1), result[0].shape)].transpose(
            axes
        )
    return arrays


def _field(name: str, dtype: np.dtype[Any], about: Mapping[str, Any], has_gaps: bool) -> Field:
    """How netCDF and Zarr hold a column. Dates are numbers there, as CF has them."""
    if not _VARIABLE_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a variable; write a .parquet, .csv or .npz instead")
    if dtype.kind in "mM":
        dtype = widened(np.empty(0, dtype)).dtype
        units = _UNITS[np.datetime_data(dtype)[0]]
        dates = {"units": f"{units} since 1970-01-01", "calendar": "proleptic_gregorian"}
        own = dates if dtype.kind == "M" else {"units": units, "dtype": str(dtype)}
        nat = np.int64(np.iinfo(np.int64).min)
        return Field(np.dtype(np.int64), {**about, **own, "_FillValue": nat}, nat)
    if _counts_dates(about) and (dtype.kind == "f" or (has_gaps and dtype.kind in "iu")):
        return _field_of_calendar(about)
    if has_gaps and dtype.kind in "biu":
        blank = blank_for(dtype)
        return Field(blank.dtype, dict(about), blank)
    return Field(dtype, dict(about))


def _field_of_calendar(about: Mapping[str, Any]) -> Field:
    import xarray as xr

    from dtopk.labelled.dates import with_blanks

    blank = with_blanks(xr.Variable((), np.nan, dict(about)))
    return Field(blank.dtype, blank.attrs, blank.data[()])


def _stored(name: str, array: Array, field: Field) -> Array:
    if array.dtype == object:
        return np.ma.filled(array, "")
    if array.dtype.kind in "mM":
        return widened(filled(name, array)).view(np.int64)
    if array.dtype.kind == "f" and field.fill_value is not None:
        array = np.ma.masked_array(array, is_missing(array))
    return filled(name, array, field.fill_value)


def _for_npz(name: str, array: Array) -> Array:
    """Without objects, which NumPy would pickle, and with NaN for gaps if that rounds nothing."""
    if array.dtype == object:
        return np.ma.filled(array, "").astype(str)
    is_long = array.dtype.kind in "iu" and array.itemsize == 8
    if is_long and np.ma.is_masked(array) and not exceeds_float64(array):
        array = array.astype(np.float64)
    return filled(name, array)
