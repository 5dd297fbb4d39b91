"""Finds the array in a file of any format that we read, from its metadata alone."""

import os
import struct
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from dtopk.arrays import TopK
from dtopk.io import attributes
from dtopk.io.sources import Deflated, Hdf5, Plain, Source, Zarr
from dtopk.order import is_supported

_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the two fields that follow it


def is_url(path: str) -> bool:
    return "://" in path


def open_source(path: str | os.PathLike[str], key: str | None) -> Source:
    """Describes the array at `path`, or raises an error that names the file and the cause."""
    path = os.fspath(path)
    try:
        source = _open(path, key)
        if not is_supported(source.dtype):
            kind = {"U": "text", "S": "text", "T": "text"}.get(source.dtype.kind, "values")
            raise ValueError(f"it holds {kind} of dtype {source.dtype}, which cannot be ranked")
        if not source.shape:
            raise ValueError("it holds a single number, not an array")
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, ImportError) as error:  # fsspec imports a package for each kind of URL
        raise ValueError(f"cannot read {path}: {error}") from error
    except Exception as error:  # each parser has its own, and none names the file
        raise ValueError(f"cannot read {path}: it is truncated or damaged ({error!r})") from error
    return source


def _open(path: str, key: str | None) -> Source:
    if is_url(path):
        return _open_zarr(path, key)
    file = Path(path).expanduser().resolve()  # workers have their own working directories
    if file.is_dir():
        return _open_zarr(str(file), key)
    if not file.exists():
        raise FileNotFoundError("there is no such file or Zarr store")
    with file.open("rb") as stream:
        magic = stream.read(len(npy.MAGIC_PREFIX))
    if npy.MAGIC_PREFIX.startswith(magic):
        return _open_npy(file, key)
    if magic.startswith(b"PK"):
        return _open_npz(file, key)
    return _open_hdf5(file, key)


def _open_npy(file: Path, key: str | None) -> Source:
    _refuse_key(key)
    with file.open("rb") as stream:
        layout = _npy_header(stream)
        source = Plain(path=str(file), key=None, offset=stream.tell(), **layout)
    if (size := file.stat().st_size) < source.end:
        raise ValueError(f"it is truncated: it has {size} of {source.end} bytes")
    return source


def _open_npz(file: Path, key: str | None) -> Source:
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith(("zarr.json", ".zarray")) for name in archive.namelist()):
            raise ValueError(f"it is a zipped Zarr store; name it as zip::file://{file}")
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        key = _choose(key, names, names)
        member = archive.getinfo(f"{key}.npy")
        with archive.open(member) as stream:
            layout, header_size = _npy_header(stream), stream.tell()
    if member.compress_type != zipfile.ZIP_STORED:
        return Deflated(path=str(file), key=key, **layout)
    with file.open("rb") as stream:
        stream.seek(member.header_offset)
        start = sum(_ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))) + stream.tell()
    source = Plain(path=str(file), key=key, offset=start + header_size, **layout)
    if start + member.file_size < source.end:
        raise ValueError(f"its array {key!r} is truncated")
    return source


def _npy_header(stream: IO[bytes]) -> dict[str, Any]:
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, fortran, dtype = read(stream)
    except ValueError as error:
        raise ValueError(f"its header is truncated or damaged ({error})") from error
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    return {"shape": shape[::-1] if fortran else shape, "stored": dtype, "transposed": fortran}


def _open_hdf5(file: Path, key: str | None) -> Source:
    import h5py

    if not h5py.is_hdf5(file):
        raise ValueError(
            "it is not .npy, .npz, Zarr, HDF5 or netCDF-4 (text, pickles and netCDF-3 are not read)"
        )
    with h5py.File(file, "r") as root:
        # Asking by name also follows links to groups, which a listing does not.
        if not (key and isinstance(root.get(key), h5py.Dataset)):
            paths: list[str] = []
            root.visit_links(paths.append)
            found = {n: node for n in paths if isinstance(node := root.get(n), h5py.Dataset)}
            plain = [name for name, data in found.items() if data.shape and not data.is_scale]
            key = _choose(key, found, _without_coordinates(plain, found))
        data = root[key]
        holder = Path(data.file.filename).resolve()
        common = {"key": key.strip("/"), "shape": data.shape, "stored": data.dtype}
        common |= attributes.meaning(data.attrs)
        # h5py reads under one lock, so plain numbers that lie in one run are read without it.
        is_plain = data.dtype.kind in "iuf" and data.id.get_type() == h5py.h5t.py_create(data.dtype)
        if is_plain and data.id.get_storage_size() and (offset := data.id.get_offset()):
            return Plain(path=str(holder), offset=offset, **common)
        parts = {part.file_name for part in data.virtual_sources()} if data.is_virtual else set()
        linked = {holder, *(_virtual_part(holder, name) for name in parts - {"."})} - {file}
        return Hdf5(
            path=str(file),
            chunks=data.chunks or (1,) * data.ndim,
            linked=tuple(sorted(map(str, linked))),
            **common,
        )


def _virtual_part(holder: Path, name: str) -> Path:
    """HDF5 would read a missing part of a virtual dataset as fill values, without a word."""
    for path in holder.parent / name, holder.parent / Path(name).name:
        if path.exists():
            return path.resolve()
    raise FileNotFoundError(f"it takes some of its data from {name}, which is missing")


def _open_zarr(path: str, key: str | None) -> Source:
    import zarr

    try:
        node = zarr.open(path, mode="r")
    except FileNotFoundError as error:
        raise FileNotFoundError("there is no Zarr array or group there") from error
    if isinstance(node, zarr.Array):
        _refuse_key(key)
        data = node
        group, _, name = path.rstrip("/").rpartition("/")
        if name in TopK._fields:
            with suppress(FileNotFoundError):
                _refuse_unfinished(zarr.open_group(group, mode="r"))
    else:
        _refuse_unfinished(node)
        # Asking by name spares a listing, which is slow or impossible on remote stores.
        if not (key and isinstance(node.get(key), zarr.Array)):
            found = {n: a for n, a in node.members(max_depth=None) if isinstance(a, zarr.Array)}
            plain = [name for name, data in found.items() if _is_data_variable(data)]
            key = _choose(key, found, _without_coordinates(plain, found))
        data = zarr.open_array(path, path=key, mode="r")
    return Zarr(
        path=path,
        key=key,
        shape=data.shape,
        stored=data.dtype,
        chunks=data.chunks,
        holds_bfloat16=data.attrs.get("dtype") == "bfloat16" and data.dtype == np.uint16,
        **attributes.meaning(attributes.of_zarr(data)),
    )


def _refuse_unfinished(group: Any) -> None:
    record = group.attrs.get("dtopk")
    if isinstance(record, dict) and not record.get("complete"):
        raise ValueError("the job that writes it has not finished")


def _is_data_variable(data: Any) -> bool:
    names = getattr(data.metadata, "dimension_names", None) or data.attrs.get("_ARRAY_DIMENSIONS")
    return bool(data.shape) and list(names or ()) != [data.basename]


def _without_coordinates(names: list[str], arrays: Mapping[str, Any]) -> list[str]:
    named = {name for data in arrays.values() for name in attributes.coordinates(data.attrs)}
    return [name for name in names if name.rpartition("/")[2] not in named]


def _choose(key: str | None, names: Collection[str], likely: list[str]) -> str:
    """`key`, or else the one `likely` array: coordinates and scalars are seldom what is meant."""
    if not names:
        raise ValueError("it holds no arrays")
    if key is None and len(likely) == 1:
        return likely[0]
    if key is not None and key.strip("/") in names:
        return key.strip("/")
    problem = "it holds several arrays" if key is None else f"it has no array {key!r}"
    raise ValueError(f"{problem}; choose a key from: {', '.join(sorted(names))}")


def _refuse_key(key: str | None) -> None:
    if key is not None:
        raise ValueError(f"it is one array without a name, so leave out the key {key!r}")
