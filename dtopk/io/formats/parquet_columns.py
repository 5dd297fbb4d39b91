"""A Parquet column of any type, across shards, as pyarrow reads it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dtopk.arrays import Array
from dtopk.core.arrow import to_arrow
from dtopk.io.formats.parquet import opened
from dtopk.io.sources.chunking import split
from dtopk.io.sources.source import Source
from dtopk.io.storage.paths import each

_ROWS_AT_ONCE = 1 << 17
_MOST_THREADS = 8


class _Part(NamedTuple):
    """The column in one file."""

    source: Source  # another column of that file
    type: Any
    groups: list[int]  # the rows of each row group
    is_nullable: bool
    is_int96: bool


@dataclass(frozen=True)
class ParquetColumn:
    name: str
    parts: Sequence[_Part]
    type: Any
    axis = 0

    @classmethod
    def of(cls, sources: Sequence[Source], name: str) -> Self:
        parts = each(lambda source: _part(source, name), sources, sources[0].place.is_remote)
        types = {_takeable(part.type): part.source.path for part in parts}
        if len(types) > 1:  # as where only some writers encoded it
            types = {t.value_type if pa.types.is_dictionary(t) else t: p for t, p in types.items()}
        try:
            schemas = [pa.schema([(name, kind)]) for kind in types]
            return cls(name, parts, pa.unify_schemas(schemas, promote_options="permissive")[0].type)
        except pa.ArrowException:
            found = ", and ".join(f"{kind} in {path}" for kind, path in types.items())
            raise ValueError(f"the column {name!r} is {found}") from None

    @property
    def is_nullable(self) -> bool:
        return any(part.is_nullable for part in self.parts)

    @property
    def is_int96(self) -> bool:
        return any(part.is_int96 for part in self.parts)

    @property
    def attributes(self) -> Mapping[str, Any]:
        return {}

    def read(self) -> Any:
        """Text stays in the dictionaries in which Parquet stores it."""
        is_text = pa.types.is_string(self.type) or pa.types.is_large_string(self.type)
        kind = pa.dictionary(pa.int32(), self.type) if is_text else self.type

        def read(file: Any, group: int, _: Array) -> Iterator[Any]:
            table = file.read_row_group(group, [self.name], use_threads=False)
            yield from table[self.name].chunks

        firsts = np.cumsum([0, *(n for part in self.parts for n in part.groups if n)])[:-1]
        return self._gather(read, firsts, kind, read_dictionary=[self.name] if is_text else None)

    def take(self, positions: Array) -> Any:
        def take(file: Any, group: int, wanted: Array) -> Iterator[Any]:
            start = 0
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], [self.name], use_threads=False):
                first, last = np.searchsorted(wanted, [start, start + len(batch)])
                entries = batch[self.name]
                yield entries.cast(_takeable(entries.type)).take(
                    to_arrow(wanted[first:last] - start)
                )
                if last == len(wanted):
                    return
                start += len(batch)

        return self._gather(take, positions, self.type)

    def _gather(
        self, read: Callable[..., Iterator[Any]], positions: Array, kind: Any, **options: Any
    ) -> Any:
        """What `read` makes of each row group that holds one of `positions`."""

        def footer(part: _Part) -> Any:
            with part.source.reading(), opened(part.source.place) as file:
                return file.metadata

        def work(part: _Part, about: Any, group: int, wanted: Array) -> list[Any]:
            source = part.source
            with source.reading(), opened(source.place, metadata=about.result(), **options) as file:
                arrays = [array.cast(kind) for array in read(file, group, wanted)]
            pa.default_memory_pool().release_unused()  # or gaps between the winners add up
            return arrays

        tasks, lengths = [], [sum(part.groups) for part in self.parts]
        with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS), "dtopk-column") as pool:
            for part, own in zip(self.parts, split(positions, lengths), strict=True):
                about = pool.submit(footer, part) if own.size else None
                for group, wanted in enumerate(split(own, part.groups)):
                    if wanted.size:
                        tasks.append(pool.submit(work, part, about, group, wanted))
            return pa.chunked_array([array for task in tasks for array in task.result()], kind)


def has_column(source: Source, name: str) -> bool:
    with source.reading(), opened(source.place) as file:
        return name in file.schema_arrow.names


def _part(source: Source, name: str) -> _Part:
    with source.reading(), opened(source.place) as file:
        schema, about = file.schema_arrow, file.metadata
        if (count := schema.names.count(name)) != 1:
            problem = "several columns" if count else "no column"
            raise ValueError(f"it has {problem} {name!r}; it has {', '.join(schema.names)}")
        leaf = next(n for n, path in enumerate(file.reader.column_paths) if path[0] == name)
    groups = [about.row_group(number) for number in range(about.num_row_groups)]
    statistics = (group.column(leaf).statistics for group in groups if group.num_rows)
    field = schema.field(name)
    return _Part(
        source,
        field.type,
        [group.num_rows for group in groups],
        field.nullable and any(not known or known.null_count != 0 for known in statistics),
        about.schema.column(leaf).physical_type == "INT96" and pa.types.is_timestamp(field.type),
    )


def _takeable(kind: Any) -> Any:
    """Arrow cannot take from views, and a joined dictionary may outgrow narrow indices."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.string() if pa.types.is_string_view(kind) else pa.binary()
    return kind
