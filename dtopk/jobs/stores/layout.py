"""The Zarr files of a result, made in memory so that the store decides when each one appears.

Zarr can name the chunks of an array in several ways. Successive results in one store, its
*generations*, take three of these in turn. So a new result is written beside the old one and
that of a competing run, and replacing the root's metadata switches readers from one to the other.
"""

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import zarr
from zarr.buffer.cpu import Buffer
from zarr.codecs import ZstdCodec
from zarr.storage import MemoryStore, StorePath

from dtopk.arrays import Array
from dtopk.core.boxes import Block, Box, whole
from dtopk.jobs.outputs.contents import Contents, as_json
from dtopk.jobs.stores.replacement import files_in

Metadata: TypeAlias = dict[str, Any]  # what a zarr.json holds

_NAMINGS = ("default", "/"), ("default", "."), ("v2", ".")  # c/0/1, c.0.1 and 0.1
_NO_CHUNK = {"name": "v2", "configuration": {"separator": "/"}}  # for a scalar in the metadata
_BFLOAT16_NAN = 0x7FC0
_COMPRESSOR = ZstdCodec(checksum=True)


class StoreLayout(NamedTuple):
    """All of a result except the chunks of its fields."""

    attributes: dict[str, Any]
    arrays: dict[str, Metadata]
    chunks: dict[str, bytes]

    def root(self, record: dict[str, Any]) -> bytes:
        """Zarr and xarray take the arrays' metadata from the copy in here."""
        copy = {"kind": "inline", "must_understand": False, "metadata": self.arrays}
        return group_file(self.attributes | {"dtopk": record}, consolidated_metadata=copy)


def json_file(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()


def group_file(attributes: dict[str, Any], **more: Any) -> bytes:
    return json_file({"zarr_format": 3, "node_type": "group", "attributes": attributes} | more)


def arrays_in(root: Metadata) -> dict[str, Metadata]:
    return dict((root.get("consolidated_metadata") or {}).get("metadata", {}))


def naming_of(generation: int) -> Metadata:
    name, separator = _NAMINGS[generation % len(_NAMINGS)]
    return {"name": name, "configuration": {"separator": separator}}


def free_generation(first: int, old_arrays: Iterable[Metadata], ndim: int) -> int:
    """The next one whose chunks, with `ndim` axes, cannot fall on those of the old arrays."""
    origin = (0,) * min(ndim, 2)
    namings = (
        array.get("chunk_key_encoding") for array in old_arrays if array.get("shape") or not ndim
    )
    taken = [_key(naming, origin) for naming in namings if naming and naming != _NO_CHUNK]
    choices = range(first, first + len(_NAMINGS))
    return min(choices, key=lambda generation: taken.count(_key(naming_of(generation), origin)))


def _key(naming: Metadata, block: Block) -> str:
    words = ["c"] * (naming["name"] == "default") + list(map(str, block))
    return str(naming["configuration"]["separator"].join(words)) or "0"


def chunk_shape(array: Metadata) -> list[int]:
    return list(array["chunk_grid"]["configuration"]["chunk_shape"])


def chunk_files(name: str, array: Metadata, box: Box | None = None) -> dict[Block, str]:
    """The files that hold `box`, or all of an array."""
    naming, sides = array["chunk_key_encoding"], box or whole(array["shape"])
    if 0 in array["shape"] or naming == _NO_CHUNK:
        return {}
    steps = chunk_shape(array)
    numbers = (range(s.start // n, -(-s.stop // n)) for s, n in zip(sides, steps, strict=True))
    return {block: f"{name}/{_key(naming, block)}" for block in product(*numbers)}


def encode(name: str, array: Metadata, box: Box, data: Array) -> dict[str, bytes]:
    """The files of the whole chunks in `box`."""
    files: dict[str, Any] = {}
    data = np.asarray(data, order="C")  # Zarr writes strings in the order of their memory
    opened = zarr.Array.from_dict(StorePath(MemoryStore(files), name), array)
    # Zarr would leave out a chunk that equals the fill value, which then looks lost.
    opened = opened.with_config({"write_empty_chunks": True})
    opened[box] = data.view(np.uint16) if data.dtype.name == "bfloat16" else data
    return {file: buffer.to_bytes() for file, buffer in files.items()}


def decode(name: str, array: Metadata, box: Box, read: Callable[[str], bytes | None]) -> Array:
    """The entries in `box`. Zarr itself would take a lost chunk for the fill value."""
    files: dict[str, Any] = {}
    for file in chunk_files(name, array, box).values():
        if (data := read(file)) is None:
            raise FileNotFoundError(f"it has lost {file}")
        files[file] = Buffer.from_bytes(data)
    return zarr.Array.from_dict(StorePath(MemoryStore(files), name), array)[box]


def array_like(model: Metadata, dtype: str) -> Metadata:
    """An array of integers whose chunks are cut and named like those of `model`."""
    shared = "zarr_format", "node_type", "shape", "chunk_grid", "chunk_key_encoding"
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, _COMPRESSOR.to_dict()]
    own = {"data_type": dtype, "fill_value": 0, "codecs": codecs, "attributes": {}}
    return {name: model[name] for name in shared} | own


def lay_out(contents: Contents, chunks: Iterable[int], generation: int) -> StoreLayout:
    with tempfile.TemporaryDirectory() as temporary:
        with zarr.config.set({"array.write_empty_chunks": True}):
            contents.begin_store(folder := Path(temporary))
        files = {file: Buffer.from_bytes((folder / file).read_bytes()) for file in files_in(folder)}
    group = zarr.open_group(MemoryStore(dict(files)), mode="a", zarr_format=3)
    arrays, frame = {}, dict[str, Buffer]()
    for name, array in group.arrays():
        stored = json.loads(files[f"{name}/zarr.json"].to_bytes())
        arrays[name] = stored | {"chunk_key_encoding": naming_of(generation)}
        if not array.ndim and naming_of(generation) != naming_of(0):
            # A scalar's chunk has too few names to take turns, so a label does without one.
            value = array.metadata.dtype.to_json_scalar(array[()], zarr_format=3)
            arrays[name] |= {"chunk_key_encoding": _NO_CHUNK, "fill_value": value}
        names = chunk_files(name, stored)
        frame |= {new: files[names[b]] for b, new in chunk_files(name, arrays[name]).items()}
    for name, (dtype, attributes, fill_value) in contents.fields().items():
        if dtype.name == "bfloat16":  # which Zarr has no type for
            dtype, fill_value = np.dtype(np.uint16), _BFLOAT16_NAN
            attributes = attributes | {"dtype": "bfloat16"}
        zarr.create_array(
            MemoryStore(made := dict[str, Any]()),
            shape=contents.shape,
            dtype=str if dtype.kind in "UO" else dtype,
            chunks=tuple(max(size, 1) for size in chunks),
            compressors=_COMPRESSOR,
            chunk_key_encoding=naming_of(generation),
            attributes=as_json(attributes),
            dimension_names=contents.dims,
            fill_value=np.nan if fill_value is None and dtype.kind == "f" else fill_value,
        )
        arrays[name] = json.loads(made["zarr.json"].to_bytes())
    stored = {file: buffer.to_bytes() for file, buffer in frame.items()}
    return StoreLayout(dict(group.attrs), dict(sorted(arrays.items())), stored)


def completed(
    contents: Contents, layout: StoreLayout, read: Callable[[str], bytes | None]
) -> StoreLayout:
    """`layout` with the attributes that `contents` adds once it can read all blocks."""
    metadata = {f"{name}/zarr.json": json_file(array) for name, array in layout.arrays.items()}
    files = _Overlay(metadata | {"zarr.json": group_file({})}, read)
    contents.end_store(zarr.open_group(MemoryStore(files), mode="r+", zarr_format=3))
    arrays = {name: json.loads(files[f"{name}/zarr.json"].to_bytes()) for name in layout.arrays}
    return layout._replace(arrays=arrays)


class _Overlay(dict[str, Any]):
    """Files in memory, which take all writes, in front of the chunks of a folder."""

    def __init__(self, files: Mapping[str, bytes], read: Callable[[str], bytes | None]) -> None:
        super().__init__({name: Buffer.from_bytes(data) for name, data in files.items()})
        self._read = read

    def __missing__(self, name: str) -> Buffer:
        if "/" not in name or (data := self._read(name)) is None:
            raise KeyError(name)
        return Buffer.from_bytes(data)
