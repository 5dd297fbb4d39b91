"""Where the numbers of an HDF5 dataset lie, and the quickest way to them.

h5py reads and decompresses under one lock. So the common layouts are read without it, on all
cores, and every layout that is not known to be one of those is left to it.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Block, Box, extent, whole
from dtopk.io.sources.raw import RawSource
from dtopk.io.sources.source import Source
from dtopk.io.sources.tiles import Codec, Location, TiledSource
from dtopk.io.storage.errors import check_length, needing
from dtopk.io.storage.paths import Place

# The bytes from which our reading is twice as fast as h5py's on 16 cores (benchmarks.hdf5_chunks).
SMALLEST_TILE, SMALLEST_UNFILTERED_TILE = 64 << 10, 1 << 20
_SMALLEST_REMOTE_TILE = 32 << 10  # h5py would send its requests one at a time
_CODECS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 307: "bz2", 32001: "blosc", 32015: "zstd"}
_BUILT_IN = {1, 2, 3, 4, 5, 6, 32000}
_INDEXES_KEPT = 16


@contextmanager
def opened(place: Place) -> Iterator[Any]:
    with ExitStack() as stack:
        target = stack.enter_context(place.open()) if place.is_remote else str(place)
        try:
            file = h5py.File(target, "r")
        except OSError as error:
            if error.errno or not str(error).startswith("Unable to"):  # as HDF5's own errors do
                raise
            raise ValueError(f"it is truncated or damaged ({error})") from error
        yield stack.enter_context(file)


@dataclass(frozen=True, kw_only=True, eq=False)
class ByH5py(Source):
    """In netCDF it may be shorter than its dimension."""

    tile: tuple[int, ...]
    needs_plugin: bool
    blank: Any  # for entries that HDF5 has no value for

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return self.tile

    def fetch(self, box: Box) -> Array:
        if self.needs_plugin:
            _load_plugins()
        out = self.buffers.empty(extent(box), self.stored)
        out[...] = self.blank or np.zeros((), self.stored)
        with opened(self.place) as file:
            data = file[self.key]
            sides = zip(box, data.shape, strict=True)
            present = tuple(slice(min(side.start, n), min(side.stop, n)) for side, n in sides)
            if 0 not in extent(present):
                data.read_direct(out, present, whole(extent(present)))
        return out


@dataclass(frozen=True, kw_only=True, eq=False)
class Hdf5Chunks(TiledSource):
    """Found by h5py, once in each process, and read without it."""

    filters: tuple[Codec, ...]  # in the order in which they were applied
    library: ByH5py

    def fetch_into(self, box: Box, out: Array) -> None:
        if _index_of(self) is None:
            self.library.fetch_into(box, out)
        else:
            super().fetch_into(box, out)

    def locate(self, tiles: Sequence[Block]) -> list[Location | None]:
        index = _index_of(self)
        return [self._location(*index[tile].tolist()) for tile in tiles]

    def _location(self, start: int, size: int, skipped: int) -> Location | None:
        applied = [codec for bit, codec in enumerate(self.filters) if not skipped >> bit & 1]
        return Location(self.place, start, size, applied[::-1]) if size else None

    def index(self) -> Array:
        """The start, size and filter mask of each chunk, or None if those may mislead."""
        grid = [-(-length // n) for length, n in zip(self.stored_shape, self.tile, strict=True)]
        index = np.zeros((*grid, 3), np.int64)

        def note(chunk: Any) -> None:
            tile = tuple(at // n for at, n in zip(chunk.chunk_offset, self.tile, strict=True))
            index[tile] = chunk.byte_offset, chunk.size, chunk.filter_mask

        with opened(self.place) as file:
            file[self.key].id.chunk_iter(note)
        # A writer may skip the filters for chunks that reach past the end. No mask says so, and
        # h5py does not show the option, but such chunks then have exactly their size in memory.
        unfiltered = math.prod(self.tile) * self.stored.itemsize, 0
        for axis in np.flatnonzero(np.mod(self.stored_shape, self.tile)) if self.filters else ():
            if (np.moveaxis(index, axis, 0)[-1, ..., 1:] == unfiltered).all(-1).any():
                return None
        return index


_indexes: dict[str, Array] = {}
_indexing = threading.Lock()


def _index_of(source: Hdf5Chunks) -> Array:
    with _indexing:
        index = _indexes.pop(source.token) if source.token in _indexes else source.index()
        _indexes[source.token] = index  # last, as the most recent
        if len(_indexes) > _INDEXES_KEPT:
            del _indexes[next(iter(_indexes))]
    return index


def source_of(
    place: Place, key: str, data: Any, shape: tuple[int, ...] | None = None, blank: Any = 0
) -> Source:
    """`shape` may reach past the end of `data`. There, and where HDF5 has no fill, is `blank`."""
    own = data.shape or ()
    common = {"key": key.strip("/"), "stored_shape": shape or own, "stored": data.dtype}
    is_standard = (
        shape in (None, own)
        and data.dtype.kind in "iuf"
        and data.id.get_type() == h5py.h5t.py_create(data.dtype)
    )
    holder = place if place.is_remote else Place.of(data.file.filename)
    if is_standard and data.id.get_storage_size() and (offset := data.id.get_offset()):
        via = () if holder == place else (str(place),)
        return RawSource(place=holder, offset=offset, indirect=via, **common)

    settings = data.id.get_create_plist()
    filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    common |= {"place": place, "tile": data.chunks or (1,) * len(own)}
    common |= {"compressed_bytes": data.id.get_storage_size() if filters else None}
    needs_plugin, parts = not _BUILT_IN.issuperset(filters), list(_parts(place, data, ()))
    linked = {str(holder), *(str(path) for path, depth, _ in parts if depth == 0)} - {str(place)}
    indirect = {str(path) for path, *_ in parts} - linked - {str(place)}
    common |= {"linked": tuple(sorted(linked)), "indirect": tuple(sorted(indirect))}
    library = ByH5py(
        needs_plugin=needs_plugin or any(plugin for *_, plugin in parts), blank=blank, **common
    )
    smallest = SMALLEST_TILE if filters else SMALLEST_UNFILTERED_TILE
    smallest = _SMALLEST_REMOTE_TILE if place.is_remote else smallest
    is_large = math.prod(common["tile"]) * data.dtype.itemsize >= smallest
    if (
        is_standard
        and data.chunks
        and (is_large or needs_plugin)
        and _CODECS.keys() >= set(filters)
        and holder == place
        and _lists_chunks_rightly(data)
    ):
        codecs = [
            {"id": _CODECS[code]} | ({"elementsize": data.dtype.itemsize} if code == 2 else {})
            for code in filters
        ]
        fill = blank if settings.get_fill_time() == h5py.h5d.FILL_TIME_NEVER else data.fillvalue
        return Hdf5Chunks(fill=fill, filters=tuple(codecs), library=library, **common)
    if library.needs_plugin:
        _load_plugins(filters)
    return library


def _lists_chunks_rightly(data: Any) -> bool:
    """Whether `chunk_iter` is known to give the true place of each chunk.

    It may not where it works that out from a chunk's number and a later axis can grow. With
    several unlimited axes the places are stored. Releases differ on whether a user block counts.
    """
    is_simple = data.maxshape[1:] == data.shape[1:] or data.maxshape.count(None) > 1
    return is_simple and not data.file.userblock_size


def _load_plugins(filters: Sequence[int] = ()) -> None:
    try:
        with needing("hdf5-plugins", "its compression"):
            import hdf5plugin  # noqa: F401
    except ImportError:
        if not all(map(h5py.h5z.filter_avail, filters)):  # HDF5_PLUGIN_PATH may have them
            raise
    if unknown := [code for code in filters if not h5py.h5z.filter_avail(code)]:
        raise ValueError(
            f"it is compressed by HDF5 filter {unknown[0]}, for which no plugin is installed"
        )


def _parts(place: Place, data: Any, above: tuple[Any, ...]) -> Iterator[tuple[Path, int, bool]]:
    """The files behind a virtual or external dataset, how deep each is, and if it needs a plugin.

    HDF5 would read a part that is missing, or too short, as fill values and without a word.
    """
    if not (data.is_virtual or data.external):
        return
    if (identity := (data.file.filename, data.name)) in above:
        raise ValueError(f"its virtual dataset {data.name} refers to itself")
    left = data.nbytes
    for name, offset, size in data.external or ():
        path = _existing(place, name, Path(name))
        check_length(path.stat().st_size, offset + min(size, left))
        left -= min(size, left)
        yield path, 1, False
    folder = Path(data.file.filename).resolve().parent
    for part in data.virtual_sources() if data.is_virtual else ():
        with ExitStack() as stack:
            file, name = data.file, part.file_name
            if name != ".":
                path = _existing(place, name, folder / name, folder / Path(name).name)
                file = stack.enter_context(opened(Place(str(path))))
                yield path, len(above), False
            inner = file.get(part.dset_name)
            if not isinstance(inner, h5py.Dataset) or not _reaches(inner, part):
                raise ValueError(
                    f"it takes some of its data from {part.dset_name} in {name}, "
                    "which is missing or too small"
                )
            settings = inner.id.get_create_plist()
            filters = {settings.get_filter(n)[0] for n in range(settings.get_nfilters())}
            if not place.is_remote:
                yield Path(inner.file.filename).resolve(), 1, not filters <= _BUILT_IN
            yield from _parts(place, inner, (*above, identity))


def _reaches(inner: Any, part: Any) -> bool:
    wanted = part.src_space
    try:
        if wanted.get_select_type() == h5py.h5s.SEL_ALL:
            return bool(inner.size >= part.vspace.get_select_npoints())
        if any(h5py.h5s.UNLIMITED in sizes for sizes in _counts(wanted)):
            return True
        _, last = wanted.get_select_bounds() or ((), ())
    except (RuntimeError, ValueError):  # a selection without an end has no bounds
        return True
    return all(at < length for at, length in zip(last, inner.shape, strict=False))


def _counts(space: Any) -> Sequence[tuple[int, ...]]:
    return space.get_regular_hyperslab()[2:] if space.is_regular_hyperslab() else ()


def _existing(place: Place, name: str, *candidates: Path) -> Path:
    if place.is_remote:
        raise ValueError(f"it takes some of its data from {name}, which HDF5 can open only locally")
    for path in candidates:
        if path.exists():
            return path.resolve()
    raise FileNotFoundError(f"it takes some of its data from {name}, which is missing")
