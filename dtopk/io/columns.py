"""Other columns or 1-D variables of an input's files, of any type, to be read at its winners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import whole
from dtopk.io.formats.catalog import Shard
from dtopk.io.inputs import Input
from dtopk.io.shards.dtypes import widened
from dtopk.io.shards.labels import decoded_attributes
from dtopk.io.sources.chunking import split
from dtopk.io.sources.decoding import text
from dtopk.io.sources.source import Source
from dtopk.io.storage.paths import each

_ENTRIES_AT_ONCE = 1 << 20
_DESCRIPTIVE = {"calendar", "long_name", "standard_name", "units"}


class SideColumn(Protocol):
    """It runs along `axis` of its input. It gives Arrow's arrays for Parquet, and else NumPy's."""

    @property
    def axis(self) -> int: ...

    @property
    def is_nullable(self) -> bool:
        """Whether an entry may be null or masked."""

    @property
    def attributes(self) -> Mapping[str, Any]: ...

    def read(self) -> Any:
        """All entries, for grouping."""

    def take(self, positions: Array) -> Any:
        """The entries at ascending `positions`. It reads only the pieces that hold one."""


def open_column(data: Input, name: str, axes: Sequence[int]) -> SideColumn:
    """Where only its length says which axis it runs along, the `axes` of the row come first."""
    numbers = range(len(data.shards))
    is_table = all(source.is_table for source in data.shards)
    axis = 0 if is_table else _axis_of(data.open_sibling(0, name), data, name, axes)
    if axis == data.axis:
        return _open(data, numbers, name, axis)
    first, *others = (_open(data, [number], name, axis) for number in numbers)
    expected = first.read() if others else None
    for other, source in zip(others, data.shards[1:], strict=True):
        if not _are_equal(other.read(), expected):
            raise ValueError(
                f"{name!r} differs between {data.path} and {source.path}, which are joined along "
                "another axis than its own"
            )
    return first


def _open(data: Input, numbers: Sequence[int], name: str, axis: int) -> SideColumn:
    sources = [data.shards[number] for number in numbers]
    if all(source.is_table for source in sources):
        from dtopk.io.formats.parquet_columns import ParquetColumn, has_column
        from dtopk.io.formats.partitions import PartitionColumn

        paths, lengths = [s.path for s in sources], [s.shape[0] for s in sources]
        partition = PartitionColumn.of(paths, lengths, name)
        if partition and not has_column(sources[0], name):
            return partition
        column = ParquetColumn.of(sources, name)
        if not column.is_int96:  # whose dates our own reader keeps from wrapping around
            return column
    shards = widened(each(partial(data.open_sibling, key=name), numbers, data.is_remote))
    for shard, source in zip(shards, sources, strict=True):
        if (shape := _shape_of(shard)) != (source.shape[axis],):
            raise _misfit(name, shape, source)
        if (_dtype_of(shard), _units_of(shard)) != (_dtype_of(shards[0]), _units_of(shards[0])):
            raise ValueError(
                f"{name!r} has another dtype or other units in {source.path} than in {data.path}"
            )
    parts = [shard.source if shard.text is None else _as_text(shard.text) for shard in shards]
    attributes = {n: v for n, v in decoded_attributes(shards[0]).items() if n in _DESCRIPTIVE}
    return Variable(axis, parts, _dtype_of(shards[0]), attributes)


@dataclass(frozen=True)
class Variable:
    axis: int
    parts: Sequence[Source | Array]  # one for each shard; text is in memory already
    dtype: np.dtype[Any]
    attributes: Mapping[str, Any]

    @property
    def is_nullable(self) -> bool:
        return any(isinstance(part, Source) and part.may_be_masked for part in self.parts)

    def read(self) -> Array:
        return self._joined(
            [p.read(whole(p.shape)) if isinstance(p, Source) else p for p in self.parts]
        )

    def take(self, positions: Array) -> Array:
        found = []
        lengths = [part.shape[0] for part in self.parts]
        for part, own in zip(self.parts, split(positions, lengths), strict=True):
            if not isinstance(part, Source):
                found.append(part[own])
                continue
            step = -(-_ENTRIES_AT_ONCE // part.grain[0]) * part.grain[0]
            for near in np.split(own, np.flatnonzero(np.diff(own // step)) + 1) if own.size else ():
                found.append(part.read((slice(int(near[0]), int(near[-1]) + 1),))[near - near[0]])
        return self._joined(found)

    def _joined(self, pieces: Sequence[Array]) -> Array:
        library = np.ma if any(map(np.ma.is_masked, pieces)) else np
        return library.concatenate([np.empty(0, self.dtype), *pieces])


def _axis_of(shard: Shard, data: Input, name: str, axes: Sequence[int]) -> int:
    shape, source = _shape_of(shard), data.shards[0]
    if shard.dims and shard.dims[0] in data.dims:
        return data.dims.index(shard.dims[0])
    if shard.dims and data.has_named_dims:
        raise ValueError(
            f"{name!r} of {source.path} runs along {shard.dims[0]!r}, which is none of the "
            f"dimensions {data.dims}"
        )
    for axis in [0] if source.is_table else [*axes, *range(data.ndim)]:
        if shape == (source.shape[axis],):
            return axis
    raise _misfit(name, shape, source)


def _are_equal(one: Any, other: Any) -> bool:
    if not isinstance(one, np.ndarray):
        return bool(one.to_pylist() == other.to_pylist())
    same = np.ma.filled((one == other) | ((one != one) & (other != other)), True)
    return bool(same.all()) and np.array_equal(np.ma.getmaskarray(one), np.ma.getmaskarray(other))


def _misfit(name: str, shape: tuple[int, ...], source: Source) -> ValueError:
    return ValueError(
        f"{name!r} of {source.path} has shape {shape}, but must have one entry for each position "
        f"along an axis of the input, of shape {source.shape}"
    )


def _shape_of(shard: Shard) -> tuple[int, ...]:
    shape = shard.source.shape
    return shape[:1] if _is_letters(shard.text) else shape


def _dtype_of(shard: Shard) -> np.dtype[Any]:
    return shard.source.dtype if shard.text is None else np.dtype(object)


def _units_of(shard: Shard) -> tuple[str, str]:
    attributes = decoded_attributes(shard)
    return text(attributes, "units"), text(attributes, "calendar")


def _is_letters(array: Array) -> bool:
    """netCDF's classic text has a last axis that runs through the letters."""
    return array is not None and array.dtype == "S1" and array.ndim == 2


def _as_text(array: Array) -> Array:
    if _is_letters(array):
        array = np.ascontiguousarray(array).view(f"S{array.shape[1]}")[:, 0]
    words = array.tolist()
    return np.array(
        [w.decode(errors="backslashreplace") if isinstance(w, bytes) else w for w in words], object
    )
