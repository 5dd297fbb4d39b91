"""Turns positions in a chunk into positions in the whole row.

Where Dask does not know the chunks' lengths along an axis, each chunk is given a huge, equal
*room* in it. Positions in that roomy row have the same order as the true ones, so the tree can
break ties by them. The true lengths travel up the tree, and its root closes the gaps.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from dtopk.arrays import Array, namespace
from dtopk.local.candidates import MASKED, shift
from dtopk.local.positions import ravel, unravel

# The true length of each chunk seen so far, by (dimension of the row, chunk number).
Lengths: TypeAlias = dict[tuple[int, int], int]


class RowSpace(NamedTuple):
    """The axes that make up a row, flattened in C order."""

    shape: tuple[int, ...]
    room: tuple[int | None, ...]  # the room for each chunk, along the axes of unknown length

    @classmethod
    def of(cls, chunks: Sequence[Sequence[float]]) -> "RowSpace":
        unknown = [math.isnan(sum(sizes)) for sizes in chunks]
        counts = [len(s) if u else int(sum(s)) for s, u in zip(chunks, unknown, strict=True)]
        spare_bits = (MASKED // math.prod(max(count, 1) for count in counts)).bit_length() - 1
        room = tuple(1 << spare_bits // sum(unknown) if u else None for u in unknown)
        return cls(tuple(c * (s or 1) for c, s in zip(counts, room, strict=True)), room)

    def starts(self, chunks: Sequence[Sequence[int]]) -> list[list[int]]:
        """Where each chunk begins along each axis."""
        return [
            list(accumulate([room or size for size in sizes[:-1]], initial=0))
            for sizes, room in zip(chunks, self.room, strict=True)
        ]

    def flat(self, coordinates: Sequence[Array]) -> Array:
        return ravel(coordinates, self.shape)

    def place(self, indices: Array, origin: Sequence[int], box: Sequence[int]) -> Array:
        """Positions in the row, from `indices` into the chunk `box` at `origin`."""
        if 0 in box:  # its origin can lie past the row, and past what an index holds
            return indices
        if tuple(box[1:]) != self.shape[1:] and indices.size:
            indices = _moved(indices, self.flat(unravel(indices % MASKED, box)))
        return shift(indices, self.flat(origin))

    def lengths(self, origin: Sequence[int], box: Sequence[int]) -> Lengths:
        """What the chunk of shape `box` at `origin` reveals about the unknown lengths."""
        found = {}
        for dimension, room in enumerate(self.room):
            if room is None:
                continue
            if box[dimension] > room:
                raise ValueError(
                    f"a chunk of shape {tuple(box)} is too large for so many axes of unknown "
                    "length; call compute_chunk_sizes() on the array first"
                )
            found[dimension, origin[dimension] // room] = box[dimension]
        return found

    def true_shape(self, lengths: Lengths) -> list[int]:
        return [
            sum(self._chunk_lengths(dimension, lengths)) if room else size
            for dimension, (size, room) in enumerate(zip(self.shape, self.room, strict=True))
        ]

    def close_gaps(self, indices: Array, lengths: Lengths) -> Array:
        """True positions, from positions in the roomy row."""
        if not indices.size:
            return indices
        coordinates = unravel(indices.clip(0, None) % MASKED, self.shape)
        for dimension, room in enumerate(self.room):
            if room:
                starts = list(accumulate(self._chunk_lengths(dimension, lengths), initial=0))
                chunk, within = divmod(coordinates[dimension], room)
                coordinates[dimension] = namespace(indices).asarray(starts)[chunk] + within
        return _moved(indices, ravel(coordinates, self.true_shape(lengths)))

    def _chunk_lengths(self, dimension: int, lengths: Lengths) -> list[int]:
        return [length for (along, _), length in sorted(lengths.items()) if along == dimension]


def _moved(indices: Array, positions: Array) -> Array:
    """New `positions` for `indices`, whose masked entries and padding stay what they are."""
    return namespace(indices).where(indices < 0, -1, positions + (indices & MASKED))


def count_before(
    positions: Array, origin: Sequence[int], box: Sequence[int], inner: Sequence[int]
) -> Array:
    """How many entries of the chunk `box` at `origin` lie before each of `positions` in the row.

    `inner` is the shape of the row without its first axis. So a range of the row becomes one of the
    chunk, even where that is not contiguous in the row.
    """
    count, inside = 0, True
    for dimension, coordinate in enumerate(unravel(positions, (0, *inner))):
        offset = coordinate - origin[dimension]
        count = count + inside * offset.clip(0, box[dimension]) * math.prod(box[dimension + 1 :])
        inside = inside & (offset >= 0) & (offset < box[dimension])
    return count
