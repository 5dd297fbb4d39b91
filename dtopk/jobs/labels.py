"""The contents of a labelled output: the dataset that xarray's accessor gives.

The accessor's code fetches each label's *place* in its coordinate. So a label is encoded for a file
or turned into text once, however often it wins.
"""

import datetime
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from dtopk.arrays import Array, TopK
from dtopk.core.boxes import Box
from dtopk.io.shards.labels import Labels
from dtopk.io.sources.decoding import exceeds_float64
from dtopk.jobs.contents import Contents, Field, as_json, in_output_order
from dtopk.jobs.spec import Question
from dtopk.jobs.tables import Column
from dtopk.labelled import dates
from dtopk.labelled.selection import Selection

if TYPE_CHECKING:
    import zarr


class Labelled(Contents):
    def __init__(self, question: Question, selection: Selection, labels: Labels) -> None:
        super().__init__(question)
        self.dims = list(map(str, selection.result_dims))
        self._selection, self._attributes = selection, labels.attrs
        self._batch_dims = [dim for dim in selection.dims if dim not in selection.row]
        coords = selection.with_positions(labels.coords)
        self._kept = selection.kept(coords)
        self._along = {
            str(name): label
            for name, label in coords.variables.items()
            if name != selection.by and selection.row.keys() & set(label.dims)
        }

    def fields(self) -> dict[str, Field]:
        others = (name for name in self._kept.coords if name not in self._kept.dims)
        named = {"coordinates": " ".join(map(str, [*self._along, *others]))}
        dtype, attributes = self.question.dtype, _plain(self._attributes) | named
        if (blank := self._blank) is not None:
            dtype = blank.dtype
            attributes |= {"_FillValue": blank} if dtype.kind in "iu" else {}
        ranked = Field(dtype, attributes, blank)
        return {str(self._selection.by): ranked} | {
            name: Field(
                table.dtype, _plain(table.attrs), table.data[-1] if self._has_gaps else None
            )
            for name, table in self._tables.items()
        }

    def encoder(self, rows: Box) -> Callable[[TopK], dict[str, Array]]:
        tables = {name: table.data for name, table in self._tables.items()}
        return partial(
            _fields,
            str(self._selection.by),
            self._blank,
            self._finder(rows),
            tables,
            self.question.output_axes,
            self.dims,
        )

    def columns(self, result: TopK, rows: Box, as_text: bool) -> dict[str, Column]:
        answer = self.dims[self.question.axis :][: len(self.question.answer)]
        sizes = dict(zip([*self._batch_dims, *answer], result.indices.shape, strict=True))
        corner = {dim: slice(size) for dim, size in sizes.items()}

        def column(label: xr.Variable, places: xr.Variable) -> Column:
            places = places.isel(corner, missing_dims="ignore").set_dims(list(sizes))
            return Column(places.data, _for_a_table(label, as_text))

        kept = {dim: xr.Variable([dim], np.arange(size)) for dim, size in sizes.items()}
        columns = {
            str(name): column(label, _places(label))
            for name, label in {**kept, **self._kept.variables}.items()
            if set(label.dims) <= sizes.keys()
        }
        found = self._finder(rows)(in_output_order(self.question.output_axes, result))
        columns |= {name: column(self._along[name], found[name]) for name in self._along}
        values = np.asarray(result.values)
        if np.ma.is_masked(result.values):
            places = np.where(result.values.mask, -1, np.arange(values.size).reshape(values.shape))
            return columns | {str(self._selection.by): Column(places, values.ravel())}
        return columns | {str(self._selection.by): Column(values)}

    def frame(self) -> xr.Dataset:
        frame = self._kept.copy()
        if groups := self._selection.groups:
            frame = frame.assign_coords({groups.dim: _without_objects(groups.labels)})
        frame = frame.assign_coords({name: dates.savable(v) for name, v in frame.variables.items()})
        frame.attrs = _plain(frame.attrs)
        for variable in frame.variables.values():
            variable.attrs, variable.encoding = _plain(variable.attrs), _time_encoding(variable)
        return frame

    def begin_store(self, path: Path) -> None:
        from zarr.storage import LocalStore

        frame = self.frame()
        frame.attrs = as_json(frame.attrs)
        for variable in frame.variables.values():
            variable.attrs = as_json(variable.attrs)
        # xarray would hand a path to Zarr as text, which takes that for a URL.
        frame.to_zarr(LocalStore(path), zarr_format=3, consolidated=False)

    def end_store(self, group: "zarr.Group") -> None:
        import zarr

        for name in self._tables:
            array: Any = group[name]
            self.mend(name, array, array.attrs)
        zarr.consolidate_metadata(group.store)  # xarray warns of a store without

    def mend(self, name: str, array: Array, attributes: Any) -> None:
        if name in self._along and dates.holds_calendar_dates(self._along[name]):
            dates.keep_readable(array, attributes, dates.least_of(self._tables[name].data))

    @property
    def _has_gaps(self) -> bool:
        """Whether a winner can be missing, so that its labels need a blank."""
        (data,) = self.question.inputs
        return data.dtype.kind not in "biu" or bool(self._selection.groups or data.host_only)

    @cached_property
    def _blank(self) -> Any:
        """What stands for a missing integer, where its own number would not read as missing."""
        (data,) = self.question.inputs
        if not any(
            s.may_be_masked and (s.decoding.wide or not s.decoding.gaps) for s in data.shards
        ):
            return None
        if data.dtype.itemsize < 8:
            return np.promote_types(data.dtype, np.float32).type(np.nan)
        return data.dtype.type(np.iinfo(data.dtype).min or np.iinfo(data.dtype).max)

    @cached_property
    def _tables(self) -> dict[str, xr.Variable]:
        return {name: _storable(label, self._has_gaps) for name, label in self._along.items()}

    def _finder(self, rows: Box) -> Callable[[TopK], dict[Hashable, xr.Variable]]:
        """Gives the place of each winner's labels, or -1."""
        box = dict(zip(self._batch_dims, rows, strict=True))
        places: dict[Hashable, xr.Variable] = {
            name: _places(label).isel(box, missing_dims="ignore")
            for name, label in self._along.items()
        }
        return partial(self._selection.found, places, blank=-1)


def _fields(
    name: str,
    blank: Any,
    find: Callable[[TopK], dict[Hashable, xr.Variable]],
    tables: Mapping[str, Array],
    axes: tuple[int, ...],
    dims: list[str],
    result: TopK,
) -> dict[str, Array]:
    result = in_output_order(axes, result)
    found = find(result)
    labels = {label: tables[label][found[label].transpose(*dims).data] for label in tables}
    values = (
        result.values if blank is None else np.ma.filled(result.values.astype(blank.dtype), blank)
    )
    return {name: np.asarray(values)} | labels


def _without_objects(labels: xr.Variable) -> xr.Variable:
    """Files have no type for Python's dates and times of day, which groups may be named by."""
    first = labels.data[0] if labels.size else None
    if not isinstance(first, datetime.date | datetime.time):
        return labels
    dtype = "M8[s]" if isinstance(first, datetime.date) else str
    return xr.Variable(labels.dims, labels.data.astype(dtype), labels.attrs)


def _places(label: xr.Variable) -> xr.Variable:
    return xr.Variable(label.dims, np.arange(label.size).reshape(label.shape))


def _storable(label: xr.Variable, has_gaps: bool) -> xr.Variable:
    """The labels in a row as a file holds them, followed by a blank if one is needed."""
    flat = xr.Variable("place", label.to_numpy().ravel(), label.attrs, _time_encoding(label))
    if dates.holds_calendar_dates(flat):
        flat = dates.as_numbers(flat)
    elif flat.dtype.kind in "mM":
        flat = xr.conventions.encode_cf_variable(dates.savable(flat))
    data = flat.data
    attributes = {name: value for name, value in flat.attrs.items() if name != "_FillValue"}
    if data.dtype.kind in "OSUT":
        return xr.Variable("place", np.append(_as_strings(data), ""), attributes)
    if has_gaps and data.dtype.kind in "iu" and exceeds_float64(data):
        limits = np.iinfo(data.dtype)
        attributes["_FillValue"] = blank = data.dtype.type(limits.min or limits.max)
        data = np.append(data, blank)
    elif has_gaps:
        data = np.append(data, np.float32(np.nan))
    return xr.Variable("place", data, attributes)


def _for_a_table(label: xr.Variable, as_text: bool) -> Array:
    """The labels in a row: numbers, dates, or strings in an array of objects."""
    labels = label.to_numpy().ravel()
    if dates.holds_calendar_dates(label):
        return np.array([date.isoformat() for date in labels], str if as_text else object)
    if labels.dtype.kind in "OSUT":
        return _as_strings(labels)
    if as_text and labels.dtype.kind in "mM":  # without the zeros that all of them end in
        coarse = (labels.astype(f"{labels.dtype.kind}8[{unit}]") for unit in ("D", "s", "ms", "us"))
        return next((c for c in coarse if np.array_equal(c, labels, equal_nan=True)), labels)
    return labels


def _as_strings(labels: Array) -> Array:
    return np.array(
        [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels], object
    )


def _time_encoding(variable: xr.Variable) -> dict[str, Any]:
    """The rest of an encoding is about the input's own storage."""
    return {
        name: value for name, value in variable.encoding.items() if name in ("units", "calendar")
    }


def _plain(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Without the record of a job, where the input is itself a result."""
    return {name: value for name, value in attributes.items() if name != "dtopk"}
