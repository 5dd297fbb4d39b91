"""Parquet, through pyarrow: a column of numbers, or of lists of one length."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, extent
from dtopk.io.errors import as_damage, needing
from dtopk.io.formats.catalog import ArrayInfo, Lookup, Shard, choose
from dtopk.io.sources.chunking import overlap, steps
from dtopk.io.sources.source import Source
from dtopk.io.storage import spool
from dtopk.io.storage.paths import Place

with needing("parquet", "Parquet"):
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

_BATCH_BYTES = 1 << 20  # decoding takes several times the memory of the numbers
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a row group's column whole


@dataclass(frozen=True, kw_only=True, eq=False)
class Parquet(Source):
    """Nulls are NaN or NaT. Integers and bools have flags beside them if any is null."""

    groups: tuple[int, ...]  # the rows of each row group
    has_flags: bool

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return 1, *self.stored_shape[1:]

    @property
    def may_be_masked(self) -> bool:
        return self.has_flags

    def cut(self, axis: int, step: int) -> tuple[int, ...]:
        if axis:
            return super().cut(axis, step)
        return tuple(size for rows in self.groups for size in steps(rows, step))

    def read_into(self, box: Box, out: Array) -> Array | None:
        out[...] = block = self.read(box)
        return np.ma.getmaskarray(block) if np.ma.isMaskedArray(block) else None

    def fetch(self, box: Box) -> Array:
        rows = self.buffers.empty((*extent(box[:1]), *self.stored_shape[1:]), self._cell)
        row_bytes = math.prod(self.stored_shape[1:]) * self._cell.itemsize
        starts = list(accumulate(self.groups, initial=0))
        for group in range(bisect_right(starts, box[0].start) - 1, len(self.groups)):
            if starts[group] >= box[0].stop:
                break
            target, wanted = overlap(box[0], starts[group], starts[group + 1])
            if target.stop > target.start:
                spool.read_into(
                    (self.token, group),
                    partial(self._decode, group, max(1, _BATCH_BYTES // row_bytes)),
                    self.groups[group] * row_bytes,
                    wanted.start * row_bytes,
                    rows[target].reshape(-1).view(np.uint8),
                )
        rows = rows[:, *box[1:]]
        if not self.has_flags:
            return rows
        values, null = rows["value"].copy(), rows["null"].copy()
        return np.ma.masked_array(values, null, fill_value=0) if null.any() else values

    @property
    def _cell(self) -> np.dtype[Any]:
        return np.dtype([("value", self.stored), ("null", bool)]) if self.has_flags else self.stored

    def _decode(self, group: int, rows: int) -> Iterator[Array]:
        with _opened(self.place) as file:
            for batch in file.iter_batches(rows, [group], [self.key], use_threads=False):
                values, null = _numbers(batch.column(self.key), self.stored_shape[1:], self.stored)
                if self.has_flags:
                    cells = np.empty(values.shape, self._cell)
                    cells["value"], cells["null"] = values, False if null is None else null
                    values = cells
                elif null is not None:
                    blank = np.array("NaT" if self.stored.kind in "mM" else "nan", self.stored)
                    values = np.where(null, blank, values)
                yield np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _numbers(column: Any, widths: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """A column's numbers, and which of them are null, or None if none is."""
    column = _storage(column)
    if not widths:
        null = column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None
        values = column.drop_null().to_numpy(zero_copy_only=False).astype(dtype, copy=False)
        return (values, None) if null is None else (_spread(values, ~null, 0), null)
    lengths = pc.list_value_length(column).drop_null().to_numpy()
    if (odd := lengths[lengths != widths[0]]).size:
        raise ValueError(f"its lists differ in length: some have {widths[0]}, and some {odd[0]}")
    values, null = _numbers(column.flatten(), widths[1:], dtype)
    values = values.reshape(len(lengths), *widths)
    null = None if null is None else null.reshape(values.shape)
    if not column.null_count:
        return values, null
    present = column.is_valid().to_numpy(zero_copy_only=False)
    null = np.zeros(values.shape, bool) if null is None else null
    return _spread(values, present, 0), _spread(null, present, True)


def _spread(rows: Array, present: Array, blank: int) -> Array:
    spread = np.full((len(present), *rows.shape[1:]), blank, rows.dtype)
    spread[present] = rows
    return spread


def _storage(column: Any) -> Any:
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


@contextmanager
def _opened(place: Place) -> Iterator[Any]:
    # pyarrow reads a local file without Python's lock.
    with place.open() if place.is_remote else pa.OSFile(str(place)) as stream:
        try:
            with as_damage("it", pa.ArrowInvalid):
                yield pq.ParquetFile(
                    stream,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
        except OSError as error:
            if error.errno or type(error) is not OSError:
                raise
            raise ValueError(f"it is truncated or damaged ({error})") from error


def _layout(kind: Any) -> tuple[list[int | None], np.dtype[Any]]:
    """The length of each level of lists, where the type has one, and the dtype of their entries."""
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_dictionary(kind):
        return _layout(kind.value_type)
    if hasattr(kind, "value_type"):
        widths, dtype = _layout(kind.value_type)
        return [getattr(kind, "list_size", None), *widths], dtype
    tests = "is_integer", "is_floating", "is_boolean", "is_timestamp", "is_duration", "is_date"
    if any(getattr(pa.types, test)(kind) for test in tests):
        # Not `to_numpy` of an empty array, which would load pandas.
        if pa.types.is_date(kind):
            return [], np.dtype("M8[ms]" if pa.types.is_date64(kind) else "M8[D]")
        if hasattr(kind, "unit"):
            return [], np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
        return [], np.dtype(kind.to_pandas_dtype())
    return [], np.dtype(object)


def open_shard(place: Place, lookup: Lookup) -> Shard:
    with _opened(place) as file:
        schema, about = file.schema_arrow, file.metadata
        layouts = {field.name: _layout(field.type) for field in schema}
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        entries = {
            name: ArrayInfo((1,), dtype, (name,) if name in index else None)
            for name, (_, dtype) in layouts.items()
        }
        key = choose(lookup.key, entries)
        widths, dtype = layouts[key]
        if dtype.hasobject:
            raise ValueError(f"its column {key!r} is {schema.field(key).type}, not numbers")
        leaf = next(
            number
            for number in range(about.num_columns)
            if f"{about.schema.column(number).path}.".startswith(f"{key}.")
        )
        groups = [about.row_group(number) for number in range(about.num_row_groups)]
        columns = [group.column(leaf) for group in groups if group.num_rows]
        shape = about.num_rows, *_widths(file, key, widths)
    counts = [column.statistics and column.statistics.null_count for column in columns]
    return Shard(
        Parquet(
            place=place,
            key=key,
            stored_shape=shape,
            stored=dtype,
            groups=tuple(group.num_rows for group in groups),
            has_flags=dtype.kind in "biu" and any(count != 0 for count in counts),
            compressed_bytes=sum(column.total_compressed_size for column in columns) or None,
        )
    )


def _widths(file: Any, key: str, declared: list[int | None]) -> list[int]:
    """The lengths of the first lists. A file without any has the length 0."""
    found = declared
    for batch in file.iter_batches(16, columns=[key], use_threads=False) if None in found else ():
        column, found = batch.column(key), []
        for _ in declared:
            lengths = pc.list_value_length(column := _storage(column)).drop_null()
            found.append(lengths[0].as_py() if len(lengths) else None)
            column = column.flatten()
        if None not in found:
            break
    return [width or 0 for width in found]
