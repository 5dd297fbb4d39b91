"""What a call asks for, checked, in the form that every layer below the entry points takes."""

from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.core import softmax
from dtopk.core.order import Order
from dtopk.core.windows import Windows


class Query(NamedTuple):
    order: Order
    k: int | None  # None asks for the best entry of every window, in window order
    sorted: bool = True
    windows: Windows | None = None  # None asks for the exact answer
    clamped: bool = False  # lets a row of unknown length turn out shorter than k
    padded: bool = False  # lets rows have fewer than k competitors, and end in padding
    index_dtype: np.dtype[Any] = np.dtype(np.int64)  # of the result; candidates have int64
    temperature: float = 0  # of the softmax whose logarithms the result holds, if it is not 0

    @property
    def value_dtype(self) -> np.dtype[Any]:
        dtype = self.order.dtype
        return softmax.result_dtype(dtype) if self.temperature else dtype

    @property
    def length(self) -> int:
        """How many entries a row of the answer has."""
        if self.k is not None:
            return self.k
        assert self.windows is not None
        return self.windows.count


class Within(NamedTuple):
    """Which entries of each row compete. Arrays cannot be hashed, so they stay out of `Query`.

    `starts` and `lengths` broadcast to the batch, and `where` to the whole array.
    """

    starts: Array | None = None
    lengths: Array | None = None
    where: Array | None = None


class Grouping(NamedTuple):
    """How a row falls into groups: by a number for each entry, or by the bounds between them."""

    num_groups: int
    groups: Array | None = None
    offsets: Array | None = None


def clipped(starts: Array | None, lengths: Array | None, n: int) -> tuple[Array, Array]:
    """Where the ranges begin and end in rows of length `n`. No content makes this overflow."""
    if starts is None:
        return 0, n if lengths is None else lengths.astype(np.int64).clip(0, n)
    starts = starts.astype(np.int64)
    begins = starts.clip(0, n)
    if lengths is None:
        return begins, n
    inside = starts.clip(None, 0) + lengths.astype(np.int64).clip(0, None)
    return begins, (begins + inside.clip(0, n)).clip(None, n)
