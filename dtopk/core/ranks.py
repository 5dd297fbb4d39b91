"""Which ranks of a row are wanted, and the records in which the back ends answer."""

from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.order import Order

NONE = np.uint64(2**64 - 1)  # the least of no numbers


class Threshold(NamedTuple):
    """The options of `kth` and `topk_mask`."""

    k: int
    largest: bool
    nan: str
    by_magnitude: bool


class Ranks(NamedTuple):
    """Ranks, counted from 0, that depend on how many entries of a row count.

    Each of `shares` gives the place `(count - less) * share + offset - back`. The terms are kept
    apart so that they round as NumPy's do. The rank is the place rounded down, and clipped to the
    entries that count.
    """

    shares: tuple[float, ...]
    offsets: tuple[float, ...]
    less: float = 0.0
    back: float = 0.0
    paired: bool = False  # each place also asks for the next rank, to interpolate between the two
    skips_nan: bool = False  # NaN and NaT do not count; the order must rank them last
    indexed: bool = False  # positions are wanted as well as values

    @classmethod
    def kth(cls, k: int) -> "Ranks":
        return cls((0.0,), (float(k - 1),), indexed=True)

    @property
    def length(self) -> int:
        """How many entries each row gets. Those of a pair stand side by side."""
        return len(self.shares) * (1 + self.paired)

    def places(self, counts: Array) -> Array:
        """The places for rows of `counts` entries, along a new last axis."""
        counted = counts.astype(np.float64) - self.less
        places = namespace(counts).empty((*counts.shape, len(self.shares)))
        # Term by term, since a CUDA graph could not capture their copy to a GPU.
        for number, (share, offset) in enumerate(zip(self.shares, self.offsets, strict=True)):
            places[..., number] = counted * share + offset - self.back
        return places

    def of(self, counts: Array) -> Array:
        """The ranks for rows of `counts` entries, with shape `(*counts.shape, length)`."""
        xp = namespace(counts)
        ranks = xp.floor(self.places(counts)).astype(np.int64)
        if self.paired:
            ranks = xp.stack([ranks, ranks + 1], -1).reshape(*counts.shape, self.length)
        return xp.maximum(xp.minimum(ranks, counts[..., None] - 1), 0)

    def least_key(self, order: Order) -> int:
        """No entry with a lower key counts."""
        return order.floor + 1 if self.skips_nan and has_nan(order.dtype) else 0


class Picked(NamedTuple):
    """The entries at some `Ranks`. A row in which nothing counts has padding."""

    bits: Array  # with shape (*batch, ranks.length)
    positions: Array | None  # int64 of that shape, if the ranks are `indexed`
    counts: Array  # int64 with the shape of the batch


class Intervals(NamedTuple):
    """What one pass of counting looks at: uint64 arrays with shape `(rows, intervals)`.

    The *depth* of an entry is how far its key lies below the greatest key of its width. An interval
    holds the entries whose depth is from `first` to `last`, and none if `first` is greater. If it
    is `tied`, it holds the entries of depth `depth` whose position is from `first` to `last`.
    """

    first: Array
    last: Array
    shift: Array  # a bin is `2**shift` depths or positions wide
    tied: Array
    depth: Array


class Tally(NamedTuple):
    """What a pass found. Across chunks, `counts` and `totals` add up, and `ends` take the least."""

    counts: Array  # unsigned, with shape (rows, intervals, bins)
    # uint64 with shape (rows, intervals, 4): the least depth or position inside; the complement of
    # the greatest; the least depth beyond the interval; the bits of an entry in a tied interval.
    ends: Array
    # uint64 with shape (rows, 2): the entries within `where`, and their checksum. Without it a
    # kernel need not read what lies outside the intervals.
    totals: Array | None


def empty_tally(like: Array, rows: int, intervals: int, bins: int) -> Tally:
    xp = namespace(like)
    counts, totals = xp.zeros((rows, intervals, bins), np.uint32), xp.zeros((rows, 2), np.uint64)
    return Tally(counts, xp.full((rows, intervals, 4), NONE, np.uint64), totals)


def has_nan(dtype: np.dtype[np.generic]) -> bool:
    return dtype.kind not in "biu"


def bits_of(keys: Array, order: Order) -> Array:
    """The inverse of `order.keys`, for keys that are not NaN's and not by magnitude."""
    unsigned = order.unsigned.type
    bits = (keys - unsigned(order.rotation)) ^ unsigned(order.flip)
    return bits ^ (bits >> unsigned(8 * keys.itemsize - 1)) * unsigned(order.negative_flip)
