"""An input: all its shards as one array, which is read in boxes or as a lazy Dask array."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dtopk.arrays import Array
from dtopk.core import checks, config
from dtopk.core.boxes import Box, Chunks, cut, grid_of, whole
from dtopk.graph.blocks import read_blocks
from dtopk.io.formats.catalog import Shard
from dtopk.io.formats.opening import open_shard
from dtopk.io.shards import labels
from dtopk.io.shards.concatenated import Concatenated
from dtopk.io.shards.joining import join
from dtopk.io.shards.labels import Labels
from dtopk.io.sources import fingerprints
from dtopk.io.sources.chunking import box_shape, pack
from dtopk.io.sources.source import Source
from dtopk.io.sources.sparse import SparseSource
from dtopk.io.storage import listing
from dtopk.io.storage.endings import FORMATS
from dtopk.io.storage.paths import each, is_url
from dtopk.io.upload import read_to_gpu

if TYPE_CHECKING:
    import dask.array as da

PathLike: TypeAlias = str | os.PathLike[str]

MOST_CHUNKS = 1 << 22  # planning more would take minutes, and gigabytes
DECODED_BYTES = 32 << 20  # so that what a core has decoded is still in cache when it is ranked


def read_array(
    path: PathLike | Iterable[PathLike],
    key: str | None = None,
    *,
    device: str = "cpu",
    format: str | None = None,
    concat_axis: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> "da.Array":
    """Opens files as a Dask array, whose data the workers read.

    Args:
        path: A file, a Zarr store or an fsspec URL. A list, glob or folder names the shards of one
            array.
        key: The array or column to read, if a file holds several.
        device: "gpu" gives CuPy chunks, and does not take dates or durations. On a client without a
            GPU, the array declares NumPy chunks, and `topk` runs on the workers' GPUs but returns
            NumPy arrays.
        format: The format, if it cannot be detected, such as "fvecs".
        concat_axis: The axis along which shards are joined.
        storage_options: Options for fsspec, such as credentials.

    Returns:
        An array in native byte order. A sparse matrix has SciPy sparse arrays as chunks.

    Raises:
        OSError: A file is missing or unreachable, or has changed by the time it is read.
        ValueError: A file is damaged or holds nothing to rank, or shards do not fit together.
        TypeError: `device` is "gpu" for dates or durations.

    Example:
        >>> import numpy as np, tempfile
        >>> import dtopk
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.save(f"{folder}/part-10.npy", [[7, 2, 8]])
        ...     np.save(f"{folder}/part-2.npy", [[1, 9, 5]])
        ...     dtopk.topk(dtopk.read_array(folder), 2).indices.compute().tolist()
        [[1, 2], [2, 0]]
    """
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device must be 'cpu' or 'gpu', got device={device!r}")
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    axis = checks.integer("concat_axis", concat_axis)
    found = open_input(paths, key, format=format, concat_axis=axis, storage_options=storage_options)
    x = found.lazy(device)
    if device == "gpu":
        with suppress(ImportError, RuntimeError):  # even an empty CuPy array needs a driver
            meta = found.reader((slice(0, 0),) * x.ndim, "gpu")()
            x = type(x)(x.dask, x.name, x.chunks, meta=meta)
    array: da.Array = x
    return array


def open_input(
    paths: Sequence[PathLike],
    key: str | None = None,
    *,
    format: str | None = None,
    concat_axis: int | None = None,
    dims: Sequence[str] = (),
    storage_options: Mapping[str, Any] | None = None,
    ndim: int | None = None,
) -> "Input":
    """Opens files, globs and folders as one array. With `dims`, shards are joined by labels."""
    if not paths:
        raise ValueError("there must be at least one file to read, got path=[]")
    if format is not None and format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got format={format!r}")
    named = [os.fspath(path) for path in paths]
    is_remote = any(map(is_url, named))
    listed = each(lambda path: listing.files_of(path, format, storage_options), named, is_remote)
    files = [file for some in listed for file in some]
    labelled = bool(dims) or len(files) > 1
    opener = partial(
        open_shard, key=key, format=format, labelled=labelled, options=storage_options, ndim=ndim
    )
    shards, axis, is_by_labels = join(each(opener, files, is_remote), concat_axis, dims)
    if not is_by_labels:
        listing.warn_of_disorder(named)
    return Input(shards, axis)


class Input:
    """Any number of threads may read it at once."""

    def __init__(self, shards: Sequence[Shard], axis: int) -> None:
        self._shards, self.axis = shards, axis
        self.shards = sources = [shard.source for shard in shards]
        edges = list(accumulate((source.shape[axis] for source in sources), initial=0))
        self._joined, first = Concatenated(sources, axis, edges), sources[0]
        self.path, self.dtype, self.dims = first.path, first.dtype, labels.dims_of(shards)
        self.shape = (*first.shape[:axis], edges[-1], *first.shape[axis + 1 :])
        self.ndim = len(self.shape)
        self.grain = max((source.grain for source in sources), key=math.prod)
        self.nbytes = sum(source.nbytes for source in sources)
        self.is_compressed = any(source.compressed_bytes for source in sources)
        self.is_remote = any(source.place.is_remote for source in sources)
        self.is_sparse = isinstance(first, SparseSource)
        self.may_be_masked = any(source.may_be_masked for source in sources)
        self.has_named_dims = any(shard.dims for shard in shards)
        self._siblings: list[dict[str, Source]] = [{} for _ in shards]

    def open_sibling(self, number: int, key: str) -> Shard:
        """Another array in the file of a shard. From then on `describe` covers that too."""
        opener = self._shards[number].opener
        assert opener is not None
        shard = opener(key, with_text=True)
        self._siblings[number][key] = shard.source
        return shard

    @property
    def host_only(self) -> str | None:
        """Why the CPU should rank it, if a GPU may be unable to."""
        if self.dtype.kind in "mM":
            return "it holds dates or durations"
        if self.may_be_masked:
            return "it holds integers, some of which may be marked as missing"
        return "it is sparse" if self.is_sparse else None

    def chunk_bytes(self, device: str) -> int:
        size = config.chunk_bytes(device)
        is_decoded = device == "cpu" and self.is_compressed and not self.is_sparse
        return min(size, DECODED_BYTES) if is_decoded else size

    def chunks(self, nbytes: int, axes: Collection[int] = ()) -> Chunks:
        """Chunks of about `nbytes` along the storage's borders, which reach along `axes` first."""
        entries = math.prod(self.shape)
        size = max(1, nbytes * entries // self.nbytes if entries else nbytes)
        # All shards are cut like the longest, so that their chunks line up.
        model = max(self.shards, key=lambda source: source.shape[self.axis])
        order = model.order or range(self.ndim)
        stored = np.argsort(order).tolist()
        box = box_shape(
            model.stored_shape,
            [self.grain[axis] for axis in stored],
            size,
            [order[axis] for axis in axes],
        )
        box = [box[axis] for axis in order]
        count = math.prod(-(-n // step) or 1 for n, step in zip(model.shape, box, strict=True))
        if count > MOST_CHUNKS:
            raise ValueError(
                f"cannot read {model.path}: its shape {model.shape} makes {count} chunks, "
                f"and the limit is {MOST_CHUNKS}; dtopk.chunk-size sets their size"
            )
        chunks = [model.cut(axis, step) for axis, step in enumerate(box)]
        if not isinstance(model, SparseSource):
            chunks = [pack(sizes, step) for sizes, step in zip(chunks, box, strict=True)]
        if len(self.shards) > 1:
            step = box[self.axis]
            pieces = (n for source in self.shards for n in source.cut(self.axis, step))
            chunks[self.axis] = pack(pieces, max(step, size * step // math.prod(box)))
        return tuple(chunks)

    def read(self, box: Box) -> Array:
        return self._joined.read(box)

    def reader(self, box: Box, device: str) -> Callable[[], Array]:
        """What a task calls to read `box`."""
        if device == "gpu" and self.dtype.kind in "mM":
            raise TypeError(f"{self.path} has dtype {self.dtype}, which only the CPU supports")
        near = self._joined.around(box)
        return partial(read_to_gpu, near, box) if device == "gpu" else partial(near.read, box)

    def lazy(self, device: str, axes: Collection[int] = ()) -> Array:
        """It declares chunks on the host for either device, so that planning makes no CUDA call."""
        chunks = self.chunks(self.chunk_bytes(device), axes)
        meta = self.read((slice(0, 0),) * self.ndim)
        if device == "cpu" and self.may_be_masked:
            meta = np.ma.masked_array(meta, fill_value=0)
        boxes = cut(whole(self.shape), grid_of(chunks))
        return read_blocks([self.reader(box, device) for box in boxes], chunks, meta)

    def describe(self) -> list[dict[str, Any]]:
        """For the record of a result store, as its files are now."""

        def describe(number: int) -> dict[str, Any]:
            about = fingerprints.describe(self.shards[number])
            siblings = list(map(fingerprints.describe, self._siblings[number].values()))
            return about | {"siblings": siblings} if siblings else about

        return each(describe, range(len(self.shards)), self.is_remote)

    def matches(self, recorded: Sequence[dict[str, Any]]) -> bool:
        """Whether what `describe` gave earlier, in this or an earlier release, still holds."""
        return len(recorded) == len(self.shards) and all(
            map(fingerprints.agree, recorded, self.describe())
        )

    def local_paths(self) -> list[Path]:
        return [path for source in self.shards for path in fingerprints.local_paths(source)]

    def labels(self) -> Labels:
        """Has coordinates only if it was opened with `dims`."""
        return labels.joined(self._shards, self.axis)
