"""The formats of nearest-neighbour benchmarks, which have no signature.

In `.fvecs` and its kin each vector follows its own length. `.fbin` and its kin begin with the
number of vectors and their length. All are little-endian, and lengths take four bytes.
"""

import struct
from dataclasses import dataclass, replace

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box
from dtopk.io.formats.catalog import Lookup, Shard, refuse_key
from dtopk.io.sources.raw import RawSource
from dtopk.io.sources.source import Source
from dtopk.io.storage.errors import check_length
from dtopk.io.storage.paths import Place

DTYPES = {
    "fvecs": "<f4",
    "ivecs": "<i4",
    "bvecs": "u1",
    "fbin": "<f4",
    "f16bin": "<f2",
    "ibin": "<i4",
    "u8bin": "u1",
    "i8bin": "i1",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Vecs(Source):
    records: RawSource  # with each length as the first columns

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return self.records.stored_grain[0], self.stored_shape[1]

    def fetch(self, box: Box) -> Array:
        records = self.records.fetch((box[0], slice(0, self.records.shape[1])))
        width, first = self.stored_shape[1], 4 // self.stored.itemsize
        lengths = records[:, :first].view("<i4")[:, 0]
        if (odd := np.flatnonzero(lengths != width)).size:
            raise ValueError(
                f"its vectors differ in length: number {box[0].start + odd[0]} has "
                f"{lengths[odd[0]]} entries, and the first has {width}"
            )
        return records[:, first:][:, box[1]]


def open_shard(place: Place, lookup: Lookup) -> Shard:
    refuse_key(lookup.key)
    if not lookup.size:
        raise ValueError("it is empty: it may have been truncated")
    name = str(lookup.format)
    return Shard((_open_vecs if name.endswith("vecs") else _open_bin)(place, lookup.size, name))


def _open_vecs(place: Place, size: int, name: str) -> Source:
    check_length(size, 4)
    dtype, (width,) = np.dtype(DTYPES[name]), struct.unpack("<i", place.read(0, 4))
    record = 4 + width * dtype.itemsize
    if width <= 0 or size % record:
        raise ValueError(
            f"it is truncated, or not {name}: {size} bytes do not divide into vectors "
            f"of length {width}"
        )
    shape = size // record, record // dtype.itemsize
    records = RawSource(place=place, stored_shape=shape, stored=dtype, offset=0)
    return Vecs(place=place, stored_shape=(shape[0], width), stored=dtype, records=records)


def _open_bin(place: Place, size: int, name: str) -> Source:
    check_length(size, 8)
    shape = struct.unpack("<II", place.read(0, 8))
    source = RawSource(place=place, stored_shape=shape, stored=np.dtype(DTYPES[name]), offset=8)
    # A file of true neighbours has their distances after their numbers.
    with_distances = replace(source, offset=source.end).end if name == "ibin" else None
    if size not in (source.end, with_distances):
        problem = "truncated, or not" if size < source.end else "not"
        raise ValueError(
            f"it is {problem} {name}: it has {size} bytes, but {shape[0]} vectors "
            f"of length {shape[1]} take {source.end}"
        )
    return source
