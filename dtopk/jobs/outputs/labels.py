"""The contents of a labelled output: the dataset that xarray's accessor gives.

Workers find each label's *place* in its coordinate. So a label is encoded for a file or turned into
text once, however often it wins.
"""

import datetime
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dtopk.arrays import Array
from dtopk.core.boxes import Box, whole
from dtopk.core.missing import BLANK_ATTRIBUTE, blank_for, exceeds_float64, is_missing
from dtopk.io.shards.labels import VALID_RANGE, Labels
from dtopk.jobs.outputs.cells import coarsest
from dtopk.jobs.outputs.contents import Column, Contents, Field, encoded
from dtopk.jobs.spec import Result, Spec
from dtopk.labelled import dates
from dtopk.labelled.selection import Selection
from dtopk.local.positions import ravel, unravel
from dtopk.reductions.base import Output


class Labelled(Contents):
    """The output "values" becomes the input's variable, and positions become its labels there."""

    def __init__(self, spec: Spec, selection: Selection, labels: Labels) -> None:
        super().__init__(spec)
        self._selection, self._attributes = selection, labels.attrs
        self._batch_dims = [dim for dim in selection.dims if dim not in selection.row]
        self._answer_dims = selection.answer_dims[: len(spec.answer)]
        self.dims = list(map(str, spec.spliced(self._batch_dims, self._answer_dims)))
        self._outputs = {
            str(selection.by) if output.name == "values" else output.name: output
            for output in spec.outputs
            if not output.is_position
        }
        coords = selection.with_positions(labels.coords)
        self._kept = selection.kept(coords)
        self._along = {
            str(name): label
            for name, label in coords.variables.items()
            if name != selection.by and selection.row.keys() & set(label.dims)
            if any(output.is_position for output in spec.outputs)
        }

    @property
    def reserved(self) -> set[str]:
        return {*self.dims, *self._outputs, *self._along, *map(str, self._kept.variables)}

    @cached_property
    def blanks(self) -> dict[str, Any]:
        """Without indices, nothing but a blank tells padding from an entry."""
        groups, spec = self._selection.groups, self.spec
        is_short = groups and groups.any_shorter_than(spec.answer[-1])
        has_positions = any(output.is_position for output in spec.outputs)
        is_padded = has_positions and (is_short or spec.inputs[0].is_sparse)
        return {
            name: self._blank_of(output)
            for name, output in self._outputs.items()
            if output.dtype.kind in "biu" and (output.is_masked or is_padded)
        } | {
            name: table.data[-1]
            for name, table in self._tables.items()
            if self.hides_missing and table.dtype.kind in "iu" and "_FillValue" not in table.attrs
        }

    @property
    def verbatim(self) -> dict[str, str]:
        return {out.name: name for name, out in self._outputs.items() if name not in self.blanks}

    def fields(self) -> dict[str, Field]:
        others = (name for name in self._kept.coords if name not in self._kept.dims)
        named = {"coordinates": " ".join(map(str, [*self._along, *others]))}
        own = _plain(self._attributes)
        if not all(shard.decoding.gaps for shard in self.spec.inputs[0].shards):
            # The input's format ignored this range, but netCDF would mask a winner outside it.
            own = {name: value for name, value in own.items() if name not in VALID_RANGE}
        return {
            name: self._field(name, output, own | named if output.name == "values" else named)
            for name, output in self._outputs.items()
        } | {
            name: Field(t.dtype, _plain(t.attrs), t.data[-1] if self.hides_missing else None)
            for name, t in self._tables.items()
        }

    def encoder(self, rows: Box) -> Callable[[Result], dict[str, Array]]:
        tables = {name: table.data for name, table in self._tables.items()}
        blanks = {name: blank for name, blank in self.blanks.items() if name not in tables}
        encode = partial(encoded, self.names, blanks, self.spec.output_axes)
        return partial(_fields, self._finder(rows), tables, encode)

    def columns(self, result: Result, as_text: bool) -> dict[str, Column]:
        dims, shape = [*self._batch_dims, *self._answer_dims], result[0].shape
        grid = dict(zip(dims, np.indices(shape, sparse=True), strict=True))
        counted = {
            dim: xr.Variable([dim], np.arange(n)) for dim, n in zip(dims, shape, strict=True)
        }
        columns = {
            str(name): _column(label, _places(label.sizes, grid), as_text)
            for name, label in {**counted, **self._kept.variables}.items()
            if set(label.dims) <= grid.keys()
        }
        arrays, places = self._finder(whole(shape[: len(self._batch_dims)]))(result)
        columns |= {name: _column(self._along[name], places[name], as_text) for name in places}
        return columns | dict(zip(self._outputs, map(Column, arrays), strict=True))

    def frame(self) -> xr.Dataset:
        frame = self._kept.copy()
        if groups := self._selection.groups:
            frame = frame.assign_coords({groups.dim: _without_objects(groups.labels)})
        frame = frame.assign_coords(
            {name: dates.with_blanks(dates.savable(v)) for name, v in frame.variables.items()}
        )
        frame.attrs = _plain(frame.attrs)
        for variable in frame.variables.values():
            variable.attrs, variable.encoding = _plain(variable.attrs), _time_encoding(variable)
        return frame

    @property
    def hides_missing(self) -> bool:
        data = self.spec.inputs[0]
        return data.dtype.kind not in "biu" or bool(self._selection.groups or data.host_only)

    @cached_property
    def _tables(self) -> dict[str, xr.Variable]:
        return {name: _storable(label, self.hides_missing) for name, label in self._along.items()}

    def _finder(self, rows: Box) -> "_Finder":
        sizes = {name: dict(label.sizes) for name, label in self._along.items()}
        box = dict(zip(self._batch_dims, rows, strict=True))
        return _Finder(self.spec.outputs, box, self._selection.row, sizes)


class _Finder(NamedTuple):
    """Finds the labels of a block of rows. It travels to workers, and so holds only sizes."""

    outputs: Sequence[Output]
    rows: Mapping[Hashable, slice]
    row: Mapping[Hashable, int]
    label_sizes: Mapping[str, Mapping[Hashable, int]]

    def __call__(self, result: Result) -> tuple[list[Array], dict[str, Array]]:
        """The outputs besides positions, and each label's places, all masked where missing."""
        pairs = list(zip(self.outputs, result, strict=True))
        arrays = [array for output, array in pairs if not output.is_position]
        positions = next((array for output, array in pairs if output.is_position), None)
        if positions is None:
            return arrays, {}
        arrays = [
            np.ma.masked_where(positions < 0, a) if a.dtype.kind in "biu" else a for a in arrays
        ]
        absent = positions < 0
        for array in arrays:
            absent = absent | is_missing(array)
        counts = zip(self.rows.items(), np.indices(positions.shape, sparse=True), strict=False)
        grid = {dim: side.start + count for (dim, side), count in counts}
        grid |= zip(self.row, unravel(positions.clip(0), list(self.row.values())), strict=True)
        sizes = self.label_sizes.items()
        return arrays, {name: np.ma.masked_array(_places(s, grid), absent) for name, s in sizes}


def _fields(
    find: _Finder, tables: Mapping[str, Array], encode: Callable[..., Any], result: Result
) -> dict[str, Array]:
    arrays, places = find(result)
    labels = (
        np.asarray(table[places[name].filled(-1)], table.dtype) for name, table in tables.items()
    )
    return dict(encode([*arrays, *labels]))


def _without_objects(labels: xr.Variable) -> xr.Variable:
    """Files have no type for Python's dates and times of day, which groups may be named by."""
    first = labels.data[0] if labels.size else None
    if not isinstance(first, datetime.date | datetime.time):
        return labels
    dtype = "M8[s]" if isinstance(first, datetime.date) else str
    return xr.Variable(labels.dims, labels.data.astype(dtype), labels.attrs)


def _places(sizes: Mapping[Hashable, int], grid: Mapping[Hashable, Array]) -> Array:
    """Where the entries at `grid` stand in a flattened label of `sizes`."""
    return np.asarray(ravel([grid[dim] for dim in sizes], list(sizes.values())))


def _column(label: xr.Variable, places: Array, as_text: bool) -> Column:
    flat = label.to_numpy().ravel()
    if flat.dtype == object or BLANK_ATTRIBUTE in label.attrs:
        absent = pd.isna(flat) if flat.dtype == object else flat == label.attrs[BLANK_ATTRIBUTE]
        places = np.ma.masked_where(absent[np.asarray(places)], places) if absent.any() else places
    return Column(places, _for_a_table(label, as_text))


def _storable(label: xr.Variable, has_gaps: bool) -> xr.Variable:
    """The labels in a row as a file holds them, followed by a blank if one is needed."""
    flat = xr.Variable("place", label.to_numpy().ravel(), label.attrs, _time_encoding(label))
    if is_time := flat.dtype.kind in "mM":
        flat = xr.conventions.encode_cf_variable(dates.savable(flat))
    elif dates.holds_calendar_dates(flat):
        flat = dates.as_numbers(flat)
    data = flat.data
    attributes = {name: value for name, value in flat.attrs.items() if name != "_FillValue"}
    if data.dtype.kind in "OSUT":
        return xr.Variable("place", np.append(_as_strings(data), ""), attributes)
    if has_gaps and data.dtype.kind in "iu" and exceeds_float64(data):
        if is_time:  # xarray decodes these without rounding, and NaT has this number anyway
            attributes["_FillValue"] = np.int64(np.iinfo(np.int64).min)
        data = np.append(data, attributes.get("_FillValue", blank_for(data.dtype)))
    elif has_gaps:
        data = np.append(data, np.float32(np.nan))
    table = xr.Variable("place", data, attributes)
    return table if is_time else dates.with_blanks(table)


def _for_a_table(label: xr.Variable, as_text: bool) -> Array:
    """The labels in a row: numbers, dates, or strings in an array of objects."""
    labels = label.to_numpy().ravel()
    if dates.holds_calendar_dates(label):
        return np.array([date.isoformat() for date in labels], str if as_text else object)
    if labels.dtype.kind in "OSUT":
        return _as_strings(labels)
    return coarsest(labels) if as_text and labels.dtype.kind in "mM" else labels


def _as_strings(labels: Array) -> Array:
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels]
    return np.where(pd.isna(labels.astype(object)), "", np.array(texts, object))


def _time_encoding(variable: xr.Variable) -> dict[str, Any]:
    """The rest of an encoding is about the input's own storage."""
    return {
        name: value for name, value in variable.encoding.items() if name in ("units", "calendar")
    }


def _plain(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Without the record of a job, where the input is itself a result."""
    return {name: value for name, value in attributes.items() if name != "dtopk"}
