"""Sources that follow each other along one axis, read as one array."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, extent
from dtopk.io.sources.chunking import overlap, replaced
from dtopk.io.sources.source import Source
from dtopk.io.sources.sparse import SparseSource
from dtopk.io.storage.paths import each


@dataclass(frozen=True)
class Concatenated:
    sources: Sequence[Source]
    axis: int
    edges: Sequence[int]  # where each source begins along the axis, and where the last ends

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.sources[0].dtype

    def around(self, box: Box) -> "Concatenated":
        """With only the sources that `box` touches, so that a task carries no others."""
        along, count = box[self.axis], len(self.sources)
        first = min(bisect_right(self.edges, along.start), count) - 1
        last = max(first + 1, bisect_left(self.edges, along.stop))
        return Concatenated(self.sources[first:last], self.axis, self.edges[first : last + 1])

    def transposed(self, axes: Sequence[int]) -> "Concatenated":
        sources = [source.transposed(axes) for source in self.sources]
        return Concatenated(sources, list(axes).index(self.axis), self.edges)

    def read(self, box: Box) -> Array:
        parts = list(self._parts(box))
        if len(parts) == 1:
            return parts[0][0].read(parts[0][1])
        if isinstance(self.sources[0], SparseSource):
            import scipy.sparse

            stack = scipy.sparse.hstack if self.axis else scipy.sparse.vstack
            blocks = [source.read(own) for source, own, _ in parts]
            return stack(blocks, format=blocks[0].format)
        out = self.sources[0].buffers.empty(extent(box), self.dtype)
        missing = self.read_into(box, out)
        return out if missing is None else np.ma.masked_array(out, missing, fill_value=0)

    def read_into(self, box: Box, out: Array) -> Array | None:
        """Fills `out`. Where integers are missing it returns their mask."""
        parts = list(self._parts(box))
        is_remote = self.sources[0].place.is_remote
        masks = each(lambda part: part[0].read_into(part[1], out[part[2]]), parts, is_remote)
        if all(mask is None for mask in masks):
            return None
        missing = np.zeros(out.shape, bool)
        for (*_, target), mask in zip(parts, masks, strict=True):
            missing[target] = False if mask is None else mask
        return missing

    def _parts(self, box: Box) -> Iterator[tuple[Source, Box, Box]]:
        """Each source that `box` touches, the part of it, and where that lies in the box."""
        near, everything = self.around(box), (slice(None),) * len(box)
        for source, start, stop in zip(near.sources, near.edges, near.edges[1:], strict=False):
            target, own = overlap(box[self.axis], start, stop)
            yield source, replaced(box, self.axis, own), replaced(everything, self.axis, target)
