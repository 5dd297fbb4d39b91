"""netCDF-3, in its classic, 64-bit offset and 64-bit data forms: a header, and then raw numbers.

The netCDF library does not say where a variable lies. It reads on one thread, takes no object
store, and gives zeros for what a truncated file lacks.
"""

import math
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import whole
from dtopk.io.formats.catalog import ArrayInfo, Lookup, Shard, choose, coordinates_of
from dtopk.io.sources.decoding import Decoding, simplified
from dtopk.io.sources.raw import RawSource
from dtopk.io.storage.errors import as_damage, check_length
from dtopk.io.storage.paths import Place

_TYPES = ("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")
_DTYPES = {number: np.dtype(name) for number, name in enumerate(_TYPES, 1)}


class _Variable(NamedTuple):
    name: str
    dims: list[tuple[str, int]]  # the length of the unlimited one is 0
    attrs: dict[str, Any]
    dtype: np.dtype[Any]
    offset: int

    @property
    def has_records(self) -> bool:
        return bool(self.dims) and self.dims[0][1] == 0

    @property
    def record_bytes(self) -> int:
        return math.prod(length for _, length in self.dims[1:]) * self.dtype.itemsize


class _Header:
    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._left = stream, size
        version = self._bytes(4)[3]
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8
        self.records = self._count()
        self.is_streamed = self.records == 256**self._count_bytes - 1
        self._dims = [(self._name(), self._count()) for _ in self._list()]
        self.attrs = self._attrs()
        self.variables = [self._variable() for _ in self._list()]

    def _bytes(self, count: int) -> bytes:
        padded = count + -count % 4
        if (left := self._left - padded) < 0:
            raise ValueError("the file ends inside the header")
        self._left = left
        return self._stream.read(padded)[:count]

    def _number(self, size: int) -> int:
        return int.from_bytes(self._bytes(size))

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _list(self) -> range:
        self._number(4)  # says of what, which its place says too
        return range(self._count())

    def _name(self) -> str:
        return self._bytes(self._count()).decode()

    def _attrs(self) -> dict[str, Any]:
        attrs = {}
        for _ in self._list():
            name, dtype = self._name(), _DTYPES[self._number(4)]
            data = self._bytes(self._count() * dtype.itemsize)
            numbers = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
            attrs[name] = data.replace(b"\0", b"") if dtype.kind == "S" else numbers
        return simplified(attrs)

    def _variable(self) -> _Variable:
        name, dims = self._name(), [self._dims[self._count()] for _ in range(self._count())]
        attrs, dtype = self._attrs(), _DTYPES[self._number(4)]
        self._count()  # its size, which overflows for large variables
        return _Variable(name, dims, attrs, dtype, self._number(self._offset_bytes))


def open_shard(place: Place, lookup: Lookup) -> Shard:
    with place.open() as stream, as_damage("its header", ValueError, LookupError):
        header = _Header(stream, lookup.size)
    # The variables along the unlimited dimension take turns, each padded unless it is alone.
    growing = [variable for variable in header.variables if variable.has_records]
    sizes = [variable.record_bytes for variable in growing]
    pitch = sizes[0] if len(sizes) == 1 else sum(size + -size % 4 for size in sizes)
    records = header.records
    if header.is_streamed and pitch:
        records = (lookup.size - growing[0].offset) // pitch

    sources, entries = {}, {}
    for variable in header.variables:
        sources[variable.name] = source = RawSource(
            place=place,
            key=variable.name,
            stored_shape=tuple(length or records for _, length in variable.dims),
            stored=variable.dtype,
            offset=variable.offset,
            pitch=pitch if variable.has_records else None,
        )
        check_length(lookup.size, source.end if source.stored_bytes else 0)
        dims = tuple(name for name, _ in variable.dims)
        load = partial(_load, source)
        entries[variable.name] = ArrayInfo(source.shape, source.stored, dims, variable.attrs, load)
    key = choose(lookup.key, entries, lookup.ndim)
    entry = entries[key]
    source = replace(sources[key], decoding=Decoding.of(entry.attrs, entry.dtype, netcdf=True))
    coords = coordinates_of(key, entries, header.attrs) if lookup.labelled else {}
    return Shard(source, entry.dims, entry.attrs, coords, header.attrs, text=lookup.text_of(entry))


def _load(source: RawSource) -> Array:
    return np.array(source.read(whole(source.shape)))
