"""NumPy's `.npz`, in which SciPy also saves its sparse arrays."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, extent, whole
from dtopk.io.formats import npy
from dtopk.io.formats.catalog import ArrayInfo, Lookup, Shard, choose
from dtopk.io.sources.raw import RawSource
from dtopk.io.sources.source import Source
from dtopk.io.sources.sparse import CsrSource, SparseSource
from dtopk.io.storage import spool
from dtopk.io.storage.errors import as_damage, needing
from dtopk.io.storage.paths import Place

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the two fields that follow it
_PIECE_BYTES = 4 << 20
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, struct.error


@dataclass(frozen=True, kw_only=True, eq=False)
class Uncompressed(RawSource):
    """The task that reads the last number also tests the checksum, which takes all the bytes.

    So a job tests it once, and a preview of the first rows reads only those.
    """

    def fetch(self, box: Box) -> Array:
        self._test(box)
        return super().fetch(box)

    def fetch_into(self, box: Box, out: Array) -> None:
        out[...] = self.fetch(box)

    def _test(self, box: Box) -> None:
        if tuple(part.stop for part in box) == self.stored_shape:
            for _ in _pieces(self, 0):
                pass


@dataclass(frozen=True, kw_only=True, eq=False)
class Deflated(Source):
    header_bytes: int

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return 1, *self.stored_shape[1:]

    def fetch(self, box: Box) -> Array:
        rows = self.buffers.empty((*extent(box[:1]), *self.stored_shape[1:]), self.stored)
        row_bytes = math.prod(self.stored_shape[1:]) * self.stored.itemsize
        spool.read_into(
            self.token,
            lambda: _pieces(self, self.header_bytes),
            self.stored_shape[0] * row_bytes,
            box[0].start * row_bytes,
            rows.reshape(-1).view(np.uint8),
        )
        return rows[:, *box[1:]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Unordered(SparseSource):
    """COO, DIA and BSR, whose rows are found only by reading all of it."""

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return self.stored_shape

    def fetch(self, box: Box) -> Array:
        import scipy.sparse

        with self.place.open() as file, as_damage("it", *_DAMAGE):
            return scipy.sparse.csr_array(scipy.sparse.load_npz(file))[box]


def _pieces(source: Source, skipped: int) -> Iterator[bytes]:
    """A member's bytes through `zipfile`, which tests their checksum when it comes to the end."""
    with (
        source.place.open() as file,
        as_damage("it", *_DAMAGE),
        zipfile.ZipFile(file) as archive,
        archive.open(f"{source.key}.npy") as member,
    ):
        member.read(skipped)
        while piece := member.read(_PIECE_BYTES):
            yield piece


def open_shard(place: Place, lookup: Lookup) -> Shard:
    with place.open() as file, as_damage("it", *_DAMAGE), zipfile.ZipFile(file) as archive:
        if any(name.endswith(("zarr.json", ".zarray")) for name in archive.namelist()):
            url = place if place.is_remote else f"file://{place}"
            raise ValueError(f"it is a zipped Zarr store; name it as zip::{url}")
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if lookup.key is None and {"format", "shape", "data"} <= set(names):
            return Shard(_sparse(place, archive, lookup.size))
        key = choose(lookup.key, dict.fromkeys(names, ArrayInfo((1,), np.dtype(float))))
        source = _member(place, archive, key)
    entry = ArrayInfo(source.shape, source.stored, load=lambda: source.read(whole(source.shape)))
    return Shard(source, text=lookup.text_of(entry))


def _member(place: Place, archive: zipfile.ZipFile, key: str) -> Source:
    member = archive.getinfo(f"{key}.npy")
    with archive.open(member) as stream:
        fields: dict[str, Any] = npy.layout(stream) | {"place": place, "key": key}
        header = stream.tell()
    if member.file_size - header < math.prod(fields["stored_shape"]) * fields["stored"].itemsize:
        raise ValueError(f"its array {key!r} is truncated")
    if member.compress_type != zipfile.ZIP_STORED:
        return Deflated(header_bytes=header, compressed_bytes=member.compress_size, **fields)
    start = member.header_offset + _LOCAL_HEADER.size
    start += sum(_LOCAL_HEADER.unpack(place.read(member.header_offset, start)))
    return Uncompressed(offset=start + header, **fields)


def _sparse(place: Place, archive: zipfile.ZipFile, size: int) -> Source:
    def load(name: str) -> Array:
        with archive.open(f"{name}.npy") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    layout, shape = load("format").astype(str).item(), tuple(load("shape").tolist())
    if layout in ("csr", "csc"):
        parts = (_member(place, archive, name) for name in CsrSource.PARTS)
        return CsrSource.of(place, None, layout, shape, *parts)
    with needing("sparse", "a sparse array"):
        import scipy.sparse  # noqa: F401
    data = _member(place, archive, "data")
    return Unordered(
        place=place,
        stored_shape=SparseSource.checked(shape),
        stored=data.stored,
        entries=math.prod(data.shape),
        compressed_bytes=size,
    )
