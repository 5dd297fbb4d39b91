"""Numbers that lie in a file as they would in memory."""

import math
import mmap
from dataclasses import dataclass

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, counted_from, extent, whole
from dtopk.io.sources.chunking import pieces
from dtopk.io.sources.source import Source
from dtopk.io.storage.errors import check_length
from dtopk.io.storage.paths import each

SHORTEST_READ = 64 << 10  # bytes; storage delivers shorter runs far below its full speed
SHORTEST_REQUEST = 1 << 20  # the same for an object store
LONGEST_REQUEST = 8 << 20  # several of these at once are faster than one for all


@dataclass(frozen=True, kw_only=True, eq=False)
class RawSource(Source):
    offset: int
    pitch: int | None = None  # bytes between rows of the first axis, if more than their own

    @property
    def strides(self) -> tuple[int, ...]:
        shape, size = self.stored_shape, self.stored.itemsize
        dense = tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return (self.pitch, *dense[1:]) if self.pitch else dense

    @property
    def end(self) -> int:
        if 0 in self.stored_shape:
            return self.offset
        return self._span(whole(self.stored_shape))[1]

    @property
    def stored_grain(self) -> tuple[int, ...]:
        run = SHORTEST_REQUEST if self.place.is_remote else SHORTEST_READ
        grain, wanted = [], run // self.stored.itemsize
        for size in reversed(self.stored_shape):
            grain.append(max(1, min(size, wanted)))
            wanted //= grain[-1]
        return tuple(reversed(grain))

    def fetch(self, box: Box) -> Array:
        start, stop = self._span(box)
        if self.place.is_remote:
            self._request(box, out := self.buffers.empty(extent(box), self.stored))
            return out
        if stop - start <= SHORTEST_READ:
            return self._copy_of(box)
        # The mapping, and so the memory that it has touched, goes away with the chunk.
        page = start - start % mmap.ALLOCATIONGRANULARITY
        check_length(self.place.size() or 0, stop)
        with self.place.open() as file:
            mapped = mmap.mmap(file.fileno(), stop - page, access=mmap.ACCESS_READ, offset=page)
        return np.ndarray(extent(box), self.stored, mapped, start - page, self.strides)

    def fetch_into(self, box: Box, out: Array) -> None:
        start, stop = self._span(box)
        if self.place.is_remote:
            self._request(box, out)
        elif stop - start == out.nbytes and out.flags.c_contiguous:
            # Unlike a copy from a mapping, this takes no page faults, on which threads would queue.
            self.place.read_into(start, out.reshape(-1).view(np.uint8))
        else:
            super().fetch_into(box, out)

    def _span(self, box: Box) -> tuple[int, int]:
        """The bytes from the first number in `box` to the end of the last."""
        start, stop = self.offset, self.offset + self.stored.itemsize
        for part, stride in zip(box, self.strides, strict=True):
            start, stop = start + part.start * stride, stop + (part.stop - 1) * stride
        return start, stop

    def _copy_of(self, box: Box) -> Array:
        start, stop = self._span(box)
        data = self.place.read(start, stop)
        check_length(start + len(data), stop)
        return np.ndarray(extent(box), self.stored, data, 0, self.strides)

    def _request(self, box: Box, out: Array) -> None:
        """Reads in ranges that are not too long, and that span only short gaps."""
        shape, piece, spanned = extent(box), [1] * len(box), self.stored.itemsize
        for axis, stride in reversed(list(enumerate(self.strides))):
            if stride - spanned > SHORTEST_REQUEST:
                break
            piece[axis] = min(shape[axis], max(1, LONGEST_REQUEST // stride))
            spanned += (piece[axis] - 1) * stride
            if piece[axis] < shape[axis]:
                break

        def copy(part: Box) -> None:
            out[counted_from(box, part)] = self._copy_of(part)

        each(copy, pieces(box, piece), remote=True)
