"""`read_array`: files as one lazy array, chunked for the device that will read it."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from dtopk import config
from dtopk.arrays import Array
from dtopk.graph.blocks import read_blocks
from dtopk.io.chunking import box_shape, cut
from dtopk.io.formats import open_source
from dtopk.io.sources import Source
from dtopk.io.upload import read_to_gpu

PathLike: TypeAlias = str | os.PathLike[str]


def read_array(
    path: PathLike | Iterable[PathLike], key: str | None = None, *, device: str = "cpu"
) -> da.Array:
    """A lazy array over `.npy`, `.npz`, Zarr, HDF5 or netCDF-4. Only workers read its data.

    Args:
        path: A file, a Zarr store or its fsspec URL, or a list of row shards of one array.
        key: Which array to read, where a file holds several.
        device: "gpu" reads the chunks into CuPy arrays. On a machine without a GPU the array
            declares NumPy chunks, and `topk` of it returns NumPy arrays from the workers' GPUs.
    """
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device must be 'cpu' or 'gpu', got device={device!r}")
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    x = lazy_array(open_shards(paths, key), device)
    if device == "gpu":
        with suppress(ImportError, RuntimeError):  # even an empty CuPy array needs a driver
            import cupy

            x = da.Array(x.dask, x.name, x.chunks, meta=cupy.empty((0,) * x.ndim, x.dtype))
    array: da.Array = x
    return array


def open_shards(paths: Sequence[PathLike], key: str | None) -> list[Source]:
    if not paths:
        raise ValueError("there must be at least one file to read, got path=[]")
    first, *_ = shards = [open_source(path, key) for path in paths]
    for shard in shards[1:]:
        if shape_of(shard)[1:] != shape_of(first)[1:]:
            raise ValueError(
                f"shards may differ only in their number of rows, but {first.path} has shape "
                f"{shape_of(first)} and {shard.path} has {shape_of(shard)}"
            )
        if shard.dtype != first.dtype:
            raise ValueError(
                f"shards must have one dtype, but {first.path} has {first.dtype} "
                f"and {shard.path} has {shard.dtype}"
            )
        if shard.units and first.units and shard.units != first.units:
            raise ValueError(
                f"shards must have the same units, but {first.path} has {first.units!r} "
                f"and {shard.path} has {shard.units!r}"
            )
    return shards


def shape_of(source: Source) -> tuple[int, ...]:
    return source.shape[::-1] if source.transposed else source.shape


def lazy_array(shards: Sequence[Source], device: str, axes: Collection[int] = ()) -> Array:
    """The shards as one array, whose chunks reach as far as they can along `axes`.

    It declares NumPy chunks on either device, so that building a job makes no CUDA call.
    """
    dtype, ndim = shards[0].dtype, len(shards[0].shape)
    if device == "gpu" and dtype.kind in "mM":
        raise TypeError(f"{shards[0].path} has dtype {dtype}, which only the CPU takes")
    size = parse_bytes(config.get(f"chunk-size.{device}")) // dtype.itemsize
    # Shards that are stored alike are cut like the longest, so that their chunks line up.
    by_length = sorted(shards, key=lambda shard: shape_of(shard)[0])
    longest = {(type(shard), shard.transposed): shard for shard in by_length}
    parts = []
    for shard in shards:
        stored_axes = [ndim - 1 - axis if shard.transposed else axis for axis in axes]
        model = longest[type(shard), shard.transposed]
        chunks = cut(shard.shape, box_shape(model.shape, model.grain, size, stored_axes))
        read = partial(read_to_gpu, shard) if device == "gpu" else shard.read
        part = read_blocks(read, chunks, np.empty((0,) * ndim, dtype))
        parts.append(part.T if shard.transposed else part)
    return da.concatenate(parts)
