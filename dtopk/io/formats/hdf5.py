"""HDF5, and the formats inside it: netCDF-4 and AnnData's `.h5ad`.

netCDF-4 is read through h5py too. The netCDF library does not say where a chunk lies, takes no
object store, and may crash a process that already has the file open.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import whole
from dtopk.io.formats import anndata
from dtopk.io.formats.catalog import (
    ArrayInfo,
    Coordinate,
    Lookup,
    Shard,
    base_name,
    choose,
    coordinates_of,
)
from dtopk.io.formats.hdf5_storage import opened, source_of
from dtopk.io.sources.decoding import Decoding, simplified, text
from dtopk.io.sources.sparse import CsrSource
from dtopk.io.storage.endings import format_by_ending
from dtopk.io.storage.paths import Place

_NETCDF_MARKS = {"_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
_BOOKKEEPING = {"CLASS", "DIMENSION_LABELS", "DIMENSION_LIST", "NAME", "REFERENCE_LIST"}
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_NAMESAKE = "_nc4_non_coord_"  # before a variable that has the name of a dimension, but is none


def open_shard(place: Place, lookup: Lookup) -> Shard:
    with opened(place) as root:
        key = _key(place, root, lookup.key or anndata.default_key(_attrs(root), root), lookup.ndim)
        node = root[key]
        if layout := anndata.sparse_layout(_attrs(node)):
            parts = (source_of(place, f"{key}/{name}", node[name]) for name in CsrSource.PARTS)
            shard = Shard(CsrSource.of(place, key, *layout, *parts))
        else:
            shard = _dense(place, key, node, lookup)
        if not (frames := anndata.frames(key, _attrs(root))):
            return shard
        coords = _names(place, root, frames) if lookup.labelled else {}
        return replace(shard, dims=tuple(frames), coords=coords)


def _key(place: Place, root: Any, key: str | None, ndim: int | None) -> str:
    # Asking by name also follows links to groups, which a listing does not.
    group, _, name = (key or "").strip("/").rpartition("/")
    for path in (f"{group}/{_NAMESAKE}{name}", f"{group}/{name}") if name else ():
        if _is_array(root.get(path)):
            return path.strip("/")
    paths: list[str] = []
    root.visit_links(paths.append)
    found = {path: node for path in paths if _is_array(node := root.get(path))}
    parts = {f"{path}/{name}" for path in found for name in CsrSource.PARTS}
    entries = {path: _entry(place, node) for path, node in found.items() if path not in parts}
    return choose(key, entries, ndim)


def _is_array(node: Any) -> bool:
    if isinstance(node, h5py.Group):
        return anndata.sparse_layout(_attrs(node)) is not None
    if not isinstance(node, h5py.Dataset):
        return False
    return not (node.is_scale and _BARE_DIMENSION in bytes(np.bytes_(node.attrs.get("NAME", b""))))


def _dense(place: Place, key: str, data: Any, lookup: Lookup) -> Shard:
    entry, file_attrs, coords = _entry(place, data), _attrs(data.file), {}
    is_netcdf = "netcdf" in (lookup.format, format_by_ending(str(place))) or any(
        _NETCDF_MARKS.intersection(node.attrs) for node in (data.file, data, *_scales(data))
    )
    prefilled = data.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    if is_netcdf and data.dtype.kind in "iuf":
        blank = data.fillvalue if prefilled else _netcdf_fill(entry)
        source = source_of(place, key, data, _netcdf_shape(data), blank)
    else:
        source = source_of(place, key, data)
    source = replace(source, decoding=Decoding.of(entry.attrs, entry.dtype, is_netcdf, prefilled))
    name = base_name(key).removeprefix(_NAMESAKE)
    if lookup.labelled and entry.dims:
        nodes = {base_name(scale.name): scale for scale in _scales(data) if _is_array(scale)}
        nodes |= {name: node for name, node in data.parent.items() if _is_array(node)}
        entries = {n.removeprefix(_NAMESAKE): _entry(place, node) for n, node in nodes.items()}
        coords = coordinates_of(name, entries | {name: entry}, file_attrs)
    return Shard(source, entry.dims, entry.attrs, coords, file_attrs, name, lookup.text_of(entry))


def _entry(place: Place, node: Any) -> ArrayInfo:
    if isinstance(node, h5py.Group):
        return ArrayInfo((1, 1), np.dtype(float))
    dims = tuple(base_name(scale.name) for scale in _scales(node))
    if len(dims) != node.ndim:
        dims = tuple(axis.label for axis in node.dims)
    named = dims if all(dims) else None
    return ArrayInfo(node.shape or (), node.dtype, named, _attrs(node), partial(_load, place, node))


def _scales(data: Any) -> Iterator[Any]:
    """The datasets that stand for the dimensions of `data`, which may itself be the first."""
    if not data.is_scale:
        with suppress(KeyError, RuntimeError, ValueError):  # a copy may refer to another file's
            for references in data.attrs.get("DIMENSION_LIST", ()):
                yield from (data.file[reference] for reference in references[-1:])
        return
    yield data
    for number in data.attrs.get("_Netcdf4Coordinates", ())[1:]:
        yield from (n for n in data.parent.values() if n.attrs.get("_Netcdf4Dimid") == number)


def _netcdf_fill(entry: ArrayInfo) -> Any:
    """What marks a missing entry. With the fill mode off, HDF5 is not told of it."""
    from netCDF4 import default_fillvals

    fill = entry.attrs.get("_FillValue")
    return (
        fill if isinstance(fill, np.number) else default_fillvals.get(entry.dtype.str[1:], np.nan)
    )


def _netcdf_shape(data: Any) -> tuple[int, ...]:
    """An unlimited dimension is as long as the longest variable along it."""
    shape, scales = list(data.shape or ()), list(_scales(data))
    for axis, scale in enumerate(scales if len(scales) == len(shape) else ()):
        if data.maxshape[axis] is None:
            users = scale.attrs.get("REFERENCE_LIST", ())
            lengths = [data.file[user].shape[along] for user, along in users]
            shape[axis] = max(shape[axis], scale.shape[0], *lengths)
    return tuple(shape)


def _attrs(node: Any) -> dict[str, Any]:
    attrs = {}
    for name in node.attrs:
        if name not in _BOOKKEEPING and name not in _NETCDF_MARKS:
            with suppress(OSError, TypeError):  # it has a type that NumPy lacks
                value = node.attrs[name]
                attrs[name] = "" if isinstance(value, h5py.Empty) else value
    return simplified(attrs)


def _load(place: Place, data: Any) -> Array:
    if data.dtype.hasobject and h5py.check_string_dtype(data.dtype):
        return np.array(data.asstr(errors="replace")[()], str)
    if data.chunks and data.size and data.dtype.kind in "iuf":  # which may need our codecs
        return np.array(source_of(place, data.name, data).fetch(whole(data.shape)))
    return np.asarray(data[()])


def _names(place: Place, root: Any, frames: Mapping[str, str]) -> dict[str, Coordinate]:
    found = {}
    for dim, path in frames.items():
        index = root.get(f"{path}/{text(_attrs(root[path]), '_index')}")
        names = index.get("values") if isinstance(index, h5py.Group) else index
        if names is not None:
            found[dim] = Coordinate((dim,), _load(place, names), {})
    return found
