"""Arrays stored as a grid of tiles, each compressed by itself, as in Zarr and HDF5.

Their libraries decode under a lock, or into fresh memory and through an event loop. Here the thread
that wants a box reads and decodes its tiles, straight into the box where a tile is a run of it.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Block, Box, extent
from dtopk.io.sources.chunking import overlap
from dtopk.io.sources.source import Source
from dtopk.io.storage.errors import as_damage
from dtopk.io.storage.paths import Place, each

Codec: TypeAlias = dict[str, Any]  # as numcodecs describes one
_MOST_BYTES_AT_ONCE = 8 << 20  # of neighbouring tiles in one read


class Location(NamedTuple):
    """Where a tile is."""

    place: Place
    start: int
    size: int | None  # None for a file of its own, which may be absent
    codecs: Sequence[Codec]  # in the order in which they are undone


@dataclass(frozen=True, kw_only=True, eq=False)
class TiledSource(Source):
    tile: tuple[int, ...]
    fill: Any  # what a tile holds that was never written

    @abstractmethod
    def locate(self, tiles: Sequence[Block]) -> list[Location | None]:
        """Where each of `tiles` is, or None if it was never written."""

    def check_absence(self) -> None:
        """Raises if tiles are absent only because the whole array is."""

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return self.tile

    def fetch(self, box: Box) -> Array:
        self.fetch_into(box, out := self.buffers.empty(extent(box), self.stored))
        return out

    def fetch_into(self, box: Box, out: Array) -> None:
        along = [
            {
                number: overlap(part, number * size, (number + 1) * size)
                for number in range(part.start // size, -(-part.stop // size))
            }
            for part, size in zip(box, self.tile, strict=True)
        ]
        tiles = list(product(*along))
        found = dict(zip(tiles, self.locate(tiles), strict=True))
        absent = [tile for tile, stored in found.items() if stored is None]

        def parts(tile: Block) -> tuple[Array, Box]:
            target, wanted = zip(*(a[n] for a, n in zip(along, tile, strict=True)), strict=True)
            return out[target], wanted

        def read(run: list[tuple[Block, Location]]) -> None:
            first = run[0][1]
            try:
                data = self._bytes_of(first, run[-1][1])
            except FileNotFoundError:
                if first.size is not None:
                    raise
                return absent.append(run[0][0])
            for tile, stored in run:
                start = stored.start - first.start
                own = data if stored.size is None else data[start : start + stored.size]
                self._decode(own, stored.codecs, *parts(tile))
            return None

        present = [(tile, stored) for tile, stored in found.items() if stored]
        each(read, _runs(present), self.place.is_remote)
        if absent:
            self.check_absence()
        for tile in absent:
            parts(tile)[0][...] = self.fill

    def _bytes_of(self, first: Location, last: Location) -> Array:
        if last.size is not None:
            size = last.start + last.size - first.start
        elif not first.place.is_remote:
            size = first.place.size() or 0
        else:
            return np.frombuffer(first.place.read(), np.uint8)
        first.place.read_into(first.start, data := self.buffers.empty([size]))
        return data

    def _decode(self, data: Array, codecs: Sequence[Codec], target: Array, wanted: Box) -> None:
        is_direct = target.shape == self.tile and target.flags.c_contiguous
        size = math.prod(self.tile) * self.stored.itemsize
        with as_damage("one of its chunks", Exception):
            for number, codec in enumerate(codecs, 1):
                if number < len(codecs):
                    data = undo(codec, data)
                else:
                    room = target if is_direct else self.buffers.empty(self.tile, self.stored)
                    data = undo(codec, data, room := room.reshape(-1).view(np.uint8))
                    if is_direct and data is room:
                        return
            if data.size != size:
                raise ValueError(f"it has {data.size} bytes, but should have {size}")
        target[...] = data.view(self.stored).reshape(self.tile)[wanted]


def _runs(tiles: list[tuple[Block, Location]]) -> Iterator[list[tuple[Block, Location]]]:
    """Groups of tiles that follow each other in a file, which one read can take."""
    run: list[tuple[Block, Location]] = []
    for tile, stored in sorted(tiles, key=lambda item: (item[1].place.name, item[1].start)):
        if run:
            first, last = run[0][1], run[-1][1]
            follows = last.size is not None and last.start + last.size == stored.start
            is_near = stored.start + (stored.size or 0) - first.start <= _MOST_BYTES_AT_ONCE
            if not (follows and is_near and stored.place.name == first.place.name):
                yield run
                run = []
        run.append((tile, stored))
    if run:
        yield run


def undo(codec: Codec, data: Array, room: Array | None = None) -> Array:
    """The bytes that `codec` made `data` of. They are put in `room` where that saves a copy."""
    if codec["id"] == "shuffle":
        return _unshuffle(data, codec["elementsize"], room)
    import numcodecs

    decode: Callable[..., Any] = numcodecs.get_codec(codec).decode
    if room is not None and _decoded_size(codec["id"], data) == room.size:
        decode(data, room)
        return room
    decoded = decode(data)
    if isinstance(decoded, np.ndarray):
        return decoded.reshape(-1).view(np.uint8)
    return np.frombuffer(decoded, np.uint8)


def _decoded_size(codec: str, data: Array) -> int | None:
    """What the header promises. numcodecs would leave the rest of a larger buffer as it was."""
    header = data[:18].tobytes()
    if codec == "blosc":
        if int.from_bytes(header[12:16], "little") != data.size:  # it would read past the end
            raise ValueError("its length differs from what its header says")
        return int.from_bytes(header[4:8], "little")
    if codec == "zstd" and len(header) == 18:
        flags, is_one_segment = header[4], header[4] >> 5 & 1
        start = 6 - is_one_segment + (0, 1, 2, 4)[flags & 3]
        width = (is_one_segment, 2, 4, 8)[flags >> 6]
        return int.from_bytes(header[start : start + width], "little") + 256 * (width == 2)
    return None


def _unshuffle(data: Array, width: int, room: Array | None) -> Array:
    """numcodecs has this too, but holds Python's lock for it."""
    out = room if room is not None and room.size == data.size else np.empty_like(data)
    end = data.size - data.size % width
    for byte, plane in enumerate(data[:end].reshape(width, -1)):
        out[byte:end:width] = plane
    out[end:] = data[end:]
    return out
