"""Zarr 2 and 3: an array, or one in a group as xarray or AnnData save it."""

import base64
import json
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import zarr

from dtopk.arrays import TopK
from dtopk.io.formats import anndata, results
from dtopk.io.formats.catalog import (
    ArrayInfo,
    Coordinate,
    Lookup,
    Shard,
    base_name,
    choose,
    coordinates_of,
    refuse_key,
)
from dtopk.io.formats.zarr_storage import ZarrChunks, source_of, store_of
from dtopk.io.sources.decoding import Decoding, text
from dtopk.io.sources.sparse import CsrSource
from dtopk.io.storage.errors import as_damage
from dtopk.io.storage.paths import Place, retrying

_DAMAGE = json.JSONDecodeError, KeyError, TypeError, AttributeError


def open_shard(place: Place, lookup: Lookup) -> Shard:
    if (root := _node(place)) is None:
        raise FileNotFoundError("there is no Zarr array or group there")
    if isinstance(root, zarr.Array):
        refuse_key(lookup.key)
        folder, _, name = place.root.rstrip("/").rpartition("/")
        may_be_result, group = folder.lower().endswith(".zarr") or name in TopK._fields, None
        if may_be_result or (lookup.labelled and _dims(root)):
            with suppress(PermissionError):
                group = _node(replace(place, root=folder))
        return _dense(place, None, name.removesuffix(".zarr"), root, group, lookup)

    is_result = results.is_result(root)
    key = _key(root, lookup.key or anndata.default_key(root.attrs, root), lookup.ndim)
    # A job publishes its result in the root's metadata, and in the arrays' own only afterwards.
    node = root[key] if is_result else _existing(place, key)
    folder = key.strip("/").rpartition("/")[0]
    if layout := anndata.sparse_layout(node.attrs):
        paths = [f"{key.strip('/')}/{name}" for name in CsrSource.PARTS]
        parts = (source_of(place, path, _existing(place, path)) for path in paths)
        shard = Shard(CsrSource.of(place, key, *layout, *parts))
    else:
        group = root[folder] if folder and lookup.labelled else root
        shard = _dense(place, key, base_name(key), node, group, lookup)
    if not (frames := anndata.frames(key, root.attrs)):
        return shard
    coords = _names(root, frames) if lookup.labelled else {}
    return replace(shard, dims=tuple(frames), coords=coords)


def _node(place: Place, key: str = "") -> Any:
    try:
        with as_damage("its metadata", *_DAMAGE):
            return retrying(zarr.open, store_of(place), path=key, mode="r")
    except FileNotFoundError:
        return None
    except ValueError as error:
        if results.UNFINISHED in str(error):
            raise ValueError(results.NOT_FINISHED) from None
        raise


def _existing(place: Place, key: str) -> Any:
    """As it is now, which a group's consolidated metadata need not say."""
    if (node := _node(place, key)) is None:
        raise FileNotFoundError(f"its array {key!r} is missing")
    return node


def _key(root: Any, key: str | None, ndim: int | None) -> str:
    # Asking by name spares a listing, which is slow or impossible on remote stores.
    if key and _is_array(retrying(root.get, key)):
        return key
    found = {name: node for name, node in _members(root, None).items() if _is_array(node)}
    parts = {f"{path}/{name}" for path in found for name in CsrSource.PARTS}
    entries = {path: _entry(node) for path, node in found.items() if path not in parts}
    return choose(key, entries, ndim)


def _members(group: Any, depth: int | None) -> dict[str, Any]:
    with as_damage("its metadata", *_DAMAGE):
        return dict(retrying(group.members, max_depth=depth))


def _is_array(node: Any) -> bool:
    if isinstance(node, zarr.Group):
        return anndata.sparse_layout(node.attrs) is not None
    return node is not None


def _dense(
    place: Place, key: str | None, name: str, data: Any, group: Any, lookup: Lookup
) -> Shard:
    entry, coords = _entry(data), {}
    if entry.attrs.get("dtype") == "bfloat16" and data.dtype == np.uint16:
        decoding = Decoding(bfloat16=True)
    else:
        decoding = Decoding.of(entry.attrs, data.dtype, netcdf=False)
    file_attrs = dict(group.attrs) if isinstance(group, zarr.Group) else {}
    if lookup.labelled and entry.dims and isinstance(group, zarr.Group):
        # A web server may list nothing, and still have what the array itself names.
        named = [*entry.dims, *text(entry.attrs, "coordinates").split()]
        nodes = _members(group, 0) or {n: retrying(group.get, n) for n in named}
        entries = {n: _entry(node) for n, node in nodes.items() if isinstance(node, zarr.Array)}
        coords = coordinates_of(name, entries | {name: entry}, file_attrs)
    source = replace(source_of(place, key, data), decoding=decoding)
    is_result = isinstance(group, zarr.Group) and results.is_result(group)
    if is_result and isinstance(source, ZarrChunks):
        source = replace(source, is_whole=results.holds_winners(name, entry.dims or (), data.attrs))
    return Shard(source, entry.dims, entry.attrs, coords, file_attrs, name, lookup.text_of(entry))


def _entry(node: Any) -> ArrayInfo:
    if isinstance(node, zarr.Group):
        return ArrayInfo((1, 1), np.dtype(float))
    attrs = dict(node.attrs)
    # xarray keeps `_FillValue` in the metadata of Zarr 2, and in base64 in Zarr 3.
    has_dims = attrs.pop("_ARRAY_DIMENSIONS", None) is not None
    if has_dims and node.metadata.zarr_format == 2 and node.fill_value is not None:
        attrs["_FillValue"] = node.fill_value
    elif isinstance(fill := attrs.get("_FillValue"), str) and node.dtype.kind in "iuf":
        try:
            attrs["_FillValue"] = int(fill) if fill.lstrip("-").isdigit() else float(fill)
        except ValueError:
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
    return ArrayInfo(node.shape, node.dtype, _dims(node), attrs, partial(_load, node))


def _load(data: Any) -> Any:
    block = np.asarray(retrying(data.__getitem__, ...))
    return np.array(block.tolist(), str) if block.dtype.kind in "OT" else block


def _dims(data: Any) -> tuple[str, ...] | None:
    names = getattr(data.metadata, "dimension_names", None) or data.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) and len(names) == data.ndim else None


def _names(root: Any, frames: Mapping[str, str]) -> dict[str, Coordinate]:
    found = {}
    for dim, path in frames.items():
        index = root.get(f"{path}/{text(root[path].attrs, '_index')}")
        names = index.get("values") if isinstance(index, zarr.Group) else index
        if names is not None:
            found[dim] = Coordinate((dim,), _load(names), {})
    return found
