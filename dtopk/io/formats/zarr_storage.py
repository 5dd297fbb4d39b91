"""Where the chunks of a Zarr array lie, and the quickest way to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Block, Box
from dtopk.io.sources.source import Source
from dtopk.io.sources.tiles import Codec, Location, TiledSource, undo
from dtopk.io.storage.errors import as_damage, check_length
from dtopk.io.storage.paths import Place, each, retrying

_COMPRESSORS = {"blosc", "bz2", "crc32c", "gzip", "lz4", "zlib", "zstd"}
_ABSENT = 2**64 - 1  # in the index of a shard
_ASSUMED_RATIO = 2  # for a guess of the stored size, which only a listing would tell
# Before fsspec 2026.9, a zip archive says with KeyError that it lacks a file.
_NO_SUCH_FILE = FileNotFoundError, IsADirectoryError, NotADirectoryError, KeyError


def store_of(place: Place) -> Any:
    from zarr.storage import FsspecStore, LocalStore

    if not place.is_remote:
        return LocalStore(place.root, read_only=True)
    return FsspecStore.from_url(
        place.root, dict(place.options), read_only=True, allowed_exceptions=_NO_SUCH_FILE
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class InStore(Source):
    @property
    def folder(self) -> Place:
        return self.place / (self.key or "").strip("/")

    def holders(self) -> list[Place]:
        return [self.folder]

    def local_holders(self) -> list[Path]:
        if (path := self.place.on_disk()) is None:
            return []
        return [(path / self.folder.name if path.is_dir() else path).resolve()]


@dataclass(frozen=True, kw_only=True, eq=False)
class ByZarr(InStore):
    """For codecs that only Zarr's own pipeline knows."""

    tile: tuple[int, ...]

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return self.tile

    def fetch(self, box: Box) -> Array:
        import zarr

        # An array opened elsewhere would read as all fill values on a host that cannot see it.
        data = retrying(zarr.open_array, store_of(self.place), path=self.key or "", mode="r")
        return retrying(data.__getitem__, box)


@dataclass(frozen=True, kw_only=True, eq=False)
class ZarrChunks(TiledSource, InStore):
    """A file for each tile."""

    codecs: tuple[Codec, ...]
    naming: str  # a format that makes the name of a file of its numbers along the stored axes
    metadata: str  # the name of the file that shows the array to be there
    is_whole: bool = False  # whether its writer left out no chunk

    def locate(self, tiles: Sequence[Block]) -> list[Location | None]:
        folder = self.folder
        return [
            Location(folder / self.naming.format(*tile), 0, None, self.codecs) for tile in tiles
        ]

    def check_absence(self) -> None:
        if self.is_whole:
            raise FileNotFoundError("this result of dtopk has lost a chunk, or has been replaced")
        (self.folder / self.metadata).size()


@dataclass(frozen=True, kw_only=True, eq=False)
class ZarrShards(ZarrChunks):
    """A file for each box of tiles, with an index of them."""

    tiles_in_shard: tuple[int, ...]
    index_is_first: bool
    index_has_checksum: bool

    def locate(self, tiles: Sequence[Block]) -> list[Location | None]:
        def shard_and_spot(tile: Block) -> tuple[Block, Block]:
            shard, spot = zip(*map(divmod, tile, self.tiles_in_shard), strict=True)
            return shard, spot

        spots = [shard_and_spot(tile) for tile in tiles]
        files = {shard: self.folder / self.naming.format(*shard) for shard, _ in spots}
        read = each(self._index, files.values(), self.place.is_remote)
        indexes = dict(zip(files, read, strict=True))
        found = [(files[shard], indexes[shard][spot].tolist()) for shard, spot in spots]
        return [None if at == _ABSENT else Location(f, at, n, self.codecs) for f, (at, n) in found]

    def _index(self, file: Place) -> Array:
        shape = (*self.tiles_in_shard, 2)
        length = 8 * math.prod(shape) + 4 * self.index_has_checksum
        try:
            size = file.size() or 0
        except FileNotFoundError:
            return np.full(shape, _ABSENT, np.uint64)
        check_length(size, length)
        file.read_into(0 if self.index_is_first else size - length, data := np.empty(length, "u1"))
        with as_damage("one of its shards", Exception):
            data = undo({"id": "crc32c"}, data) if self.index_has_checksum else data
        return data.view("<u8").reshape(shape)


def source_of(place: Place, key: str | None, data: Any) -> Source:
    about = data.metadata.to_dict()
    common = {"place": place, "key": key, "stored_shape": data.shape, "tile": data.chunks}
    if data.compressors:
        common["compressed_bytes"] = max(1, data.nbytes // _ASSUMED_RATIO)
    is_standard = (
        data.dtype.kind in "biufmM" and data.ndim and not about.get("storage_transformers")
    )
    layout = (
        (_version_2 if about["zarr_format"] == 2 else _version_3)(data) if is_standard else None
    )
    if layout is None:
        return ByZarr(stored=data.dtype, **common)
    fill = np.zeros((), data.dtype) if data.fill_value is None else data.fill_value
    return (ZarrShards if "tiles_in_shard" in layout else ZarrChunks)(fill=fill, **common | layout)


def _version_2(data: Any) -> dict[str, Any] | None:
    about, axes = data.metadata, list(range(data.ndim))
    codecs = [compressor.get_config() for compressor in data.compressors]
    if data.filters or any(codec["id"] not in _COMPRESSORS for codec in codecs):
        return None
    layout = {"stored": data.dtype, "codecs": tuple(codecs), "metadata": ".zarray"}
    if about.order == "F" and data.ndim > 1:
        axes.reverse()
        layout |= {"order": tuple(axes), "stored_shape": data.shape[::-1]}
        layout |= {"tile": data.chunks[::-1]}
    return layout | {"naming": about.dimension_separator.join(f"{{{axis}}}" for axis in axes)}


def _version_3(data: Any) -> dict[str, Any] | None:
    about = data.metadata.to_dict()
    codecs, layout = about["codecs"], {"metadata": "zarr.json"}
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        codecs, (index_bytes, *checks) = sharding["codecs"], sharding["index_codecs"]
        if _byte_order(index_bytes) != "<" or checks not in ([], [{"name": "crc32c"}]):
            return None
        sharded: dict[str, Any] = {
            "tiles_in_shard": tuple(map(int.__floordiv__, data.shards, data.chunks)),
            "index_is_first": sharding["index_location"] == "start",
            "index_has_checksum": bool(checks),
        }
        layout |= sharded
    order, names = _byte_order(codecs[0]), [codec["name"] for codec in codecs[1:]]
    names = [
        name.removeprefix("numcodecs.") if name != "numcodecs.crc32c" else "" for name in names
    ]
    encoding = about["chunk_key_encoding"]
    if not order or not _COMPRESSORS.issuperset(names) or encoding["name"] not in ("default", "v2"):
        return None
    words = ["c"] * (encoding["name"] == "default") + ["{}"] * data.ndim
    return layout | {
        "stored": data.dtype.newbyteorder(order),
        "codecs": tuple({"id": name} for name in reversed(names)),
        "naming": encoding["configuration"]["separator"].join(words),
    }


def _byte_order(codec: dict[str, Any]) -> str | None:
    """That of the codec `bytes`, or None for any other."""
    if codec["name"] != "bytes":
        return None
    return ">" if codec.get("configuration", {}).get("endian") == "big" else "<"
