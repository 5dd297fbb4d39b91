"""Parquet, through pyarrow: a column of numbers, or of lists of one length."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, extent
from dtopk.io.formats import arrow
from dtopk.io.formats.catalog import ArrayInfo, Lookup, Shard, choose
from dtopk.io.sources.chunking import overlap, steps
from dtopk.io.sources.decoding import Decoding, check_nanoseconds, is_beyond_nanoseconds
from dtopk.io.sources.source import Source
from dtopk.io.storage import spool
from dtopk.io.storage.errors import as_damage, needing
from dtopk.io.storage.paths import Place

with needing("parquet", "Parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_BATCH_BYTES = 1 << 20  # decoding takes several times the memory of the numbers
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a row group's column whole


@dataclass(frozen=True, kw_only=True, eq=False)
class TableColumn(Source):
    """Nulls are NaN or NaT. Integers and bools have flags beside them if any is null."""

    groups: tuple[int, ...]  # the rows of each row group
    has_flags: bool
    uncounted: tuple[int, ...] = ()  # the row groups to look into, if the footer counts no null

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return 1, *self.stored_shape[1:]

    @property
    def is_table(self) -> bool:
        return True

    @property
    def may_be_masked(self) -> bool:
        return self.has_flags and self.dtype.kind in "biu"

    def has_masked(self) -> bool:
        rows = max(1, _BATCH_BYTES // max(1, math.prod(self.stored_shape[1:])))
        batches = (batch for group in self.uncounted for batch in self._batches(group, rows))
        with self.reading():
            return self.may_be_masked and (not self.uncounted or any(map(np.ma.is_masked, batches)))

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
                    (self.token, self.stored, group),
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
        for numbers in self._batches(group, rows):
            values, null = numbers.data, np.ma.getmask(numbers)
            if self.has_flags:
                values = np.empty(values.shape, self._cell)
                values["value"], values["null"] = numbers.data, null
            elif null.any():
                if self.stored.kind in "biu":
                    raise ValueError("it is damaged: it has nulls, though its footer counts none")
                blank = np.array("NaT" if self.stored.kind in "mM" else "nan", self.stored)
                values = np.where(null, blank, values)
            yield np.ascontiguousarray(values).reshape(-1).view(np.uint8)

    def _batches(self, group: int, rows: int, **options: Any) -> Iterator[Array]:
        with opened(self.place, **options) as file:
            for batch in file.iter_batches(rows, [group], [self.key], use_threads=False):
                yield arrow.numbers(batch.column(self.key), self.stored_shape[1:], self.stored)


@dataclass(frozen=True, kw_only=True, eq=False)
class Int96Column(TableColumn):
    """Timestamps as Spark and Hive write them. In nanoseconds, pyarrow wraps far dates around."""

    @property
    def may_need_width(self) -> bool:
        return True

    def needs_width(self, box: Box) -> bool:
        return is_beyond_nanoseconds(self.widened().fetch(box))

    def widened(self) -> Self:
        return replace(self, stored=np.dtype("M8[us]"))

    def _batches(self, group: int, rows: int, **options: Any) -> Iterator[Array]:
        unit, _ = np.datetime_data(self.stored)
        if unit == "ns":
            for dates in self.widened()._batches(group, rows):
                check_nanoseconds(dates.compressed())
        yield from super()._batches(group, rows, coerce_int96_timestamp_unit=unit)


@contextmanager
def opened(place: Place, **options: Any) -> Iterator[Any]:
    # pyarrow reads a local file without Python's lock.
    with place.open() if place.is_remote else pa.OSFile(str(place)) as stream:
        try:
            with as_damage("it", pa.ArrowInvalid):
                yield pq.ParquetFile(
                    stream,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    **options,
                )
        except OSError as error:
            if error.errno or type(error) is not OSError:
                raise
            raise ValueError(f"it is truncated or damaged ({error})") from error


def open_shard(place: Place, lookup: Lookup) -> Shard:
    with opened(place) as file:
        schema, about = file.schema_arrow, file.metadata
        layouts = {field.name: arrow.layout(field.type) for field in schema}
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        entries = {
            name: ArrayInfo(
                (1,) * (1 + len(widths)), arrow.dtype_of(kind), (name,) if name in index else None
            )
            for name, (widths, kind) in layouts.items()
        }
        key = choose(lookup.key, entries, lookup.ndim)
        (widths, kind), dtype = layouts[key], entries[key].dtype
        if dtype.hasobject:
            raise ValueError(f"its column {key!r} is {schema.field(key).type}, not numbers")
        # The footer lists the leaves of nested columns. Their dotted paths would be ambiguous.
        leaf, *others = (n for n, path in enumerate(file.reader.column_paths) if path[0] == key)
        if others:
            raise ValueError(f"it has several columns named {key!r}")
        groups = [about.row_group(number) for number in range(about.num_row_groups)]
        columns = [group.column(leaf) for group in groups if group.num_rows]
        shape = sum(group.num_rows for group in groups), *_widths(file, key, widths)
    counts = [column.statistics and column.statistics.null_count for column in columns]
    is_int96 = about.schema.column(leaf).physical_type == "INT96"
    source = (Int96Column if is_int96 else TableColumn)(
        place=place,
        key=key,
        stored_shape=shape,
        stored=dtype,
        decoding=Decoding(decimals=getattr(kind, "scale", 0)),
        groups=tuple(group.num_rows for group in groups),
        has_flags=dtype.kind in "biu" and any(count != 0 for count in counts),
        uncounted=tuple(range(len(groups))) if None in counts and not any(counts) else (),
        compressed_bytes=sum(column.total_compressed_size for column in columns) or None,
    )
    return Shard(source)


def _widths(file: Any, key: str, declared: list[int | None]) -> list[int]:
    """The lengths of the first lists. A file without any has the length 0."""
    found = declared
    for batch in file.iter_batches(16, columns=[key], use_threads=False) if None in found else ():
        if None not in (found := arrow.first_lengths(batch.column(key), len(declared))):
            break
    return [width or 0 for width in found]
