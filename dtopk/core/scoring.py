"""What the neighbour searches of both devices share: the request, the score, and the bound.

*The score* decides. Term i of a sum goes to lane `i % LANES`, each lane adds its terms in order,
and neighbouring lanes are then added in pairs, all in float64 and with no fused multiply-add.
`dtopk.cpu.neighbors.small` spells that out in NumPy.

*A proposal* only rules rows out. In a frame with a centre and a scale, a row becomes a point `p`,
and a query a direction `y`, no longer than 1, and a `weight`. The nearer row has the greater

    y.p - weight * |p|^2 / 2

which a matrix product of low precision gives to within a `Bound`. docs/algorithms.md has the proof.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from dtopk.arrays import Array
from dtopk.core.order import order_for
from dtopk.core.query import Query

# Compiled code knows these by their positions.
METRICS = ("l2", "ip", "cosine")
ELEMENTS = ("float64", "float32", "float16", "bfloat16", "int8", "uint8")

LANES = 32
# Where a sum of squares is beyond RESCALE ** 2 or its inverse, its terms are scaled and added anew.
RESCALE = 2.0**250
RESCALINGS = 4

FRAME_SAMPLE = 15  # rows whose median is the centre
TYPICAL_NORM = 16.0  # what the frame scales the median row to, within a factor of 2
SHORTEST_QUERY = 2.0**-10  # one that is nearer to the centre is not stretched to length 1
TAME = 2.0**400  # products of two numbers within this factor of 1 stay well inside float64

# The errors of an element that is rounded to a float and then to a half, and the longest point.
HALF_ROUNDING = 2.0**-11 + 2.0**-23
HALF_TINY = 2.0**-25
HALF_LONGEST = 2.0**15


# What a back end makes of a part of the base ahead of a search. A plain tuple travels well.
Prepared: TypeAlias = tuple[Array, ...]


class Exclusions(NamedTuple):
    """Query i must not find the ascending `rows[starts[i]:stops[i]]`. All are int64."""

    rows: Array
    starts: Array
    stops: Array
    most: int  # no query has more


class Search(NamedTuple):
    """What is asked of a part of the base."""

    metric: str
    k: int
    exclusions: Exclusions | None = None
    where: Array | None = None  # a bool for each row of the part
    first_row: int = 0  # of the part, in the base that exclusions and results speak of

    @property
    def query(self) -> Query:
        """How scores are merged."""
        return Query(order_for(np.dtype(np.float64), self.metric != "l2"), self.k, padded=True)

    def of_queries(self, chosen: slice | Array) -> Self:
        if self.exclusions is None:
            return self
        rows, starts, stops, most = self.exclusions
        return self._replace(exclusions=Exclusions(rows, starts[chosen], stops[chosen], most))

    def of_rows(self, rows: slice) -> Self:
        where = None if self.where is None else self.where[rows]
        k = min(self.k, rows.stop - rows.start)
        return self._replace(k=k, where=where, first_row=self.first_row + rows.start)


class Bound(NamedTuple):
    """A proposal is off by at most `margin + summing * weight * |p|^2 / 2 + slack`, where a row's
    `margin` is `relative * |p| + absolute`, and a query's `slack` is a multiple of `deciding`."""

    relative: float
    absolute: float
    summing: float
    deciding: float  # the relative error of a sum in float64
    longest: float  # a point that is longer is not multiplied, and is a candidate for every query

    @classmethod
    def of(cls, width: int, rounding: float, tiny: float, summing: float, longest: float) -> Self:
        """`rounding` is the relative error of an element of `y` plus that of one of `p`, `tiny` the
        absolute error of an element that underflows, and `summing` the product's own error."""
        if summing > 0.25:  # vectors so wide that the product says nothing
            return cls(1.0, 1.0, 0.25, math.inf, longest)
        summing /= 1 - summing
        underflow = math.sqrt(width) * tiny
        relative = 1.01 * (rounding + underflow + summing) / (1 - summing)
        return cls(relative, 4 * underflow, summing, (width / 8 + 16) * 2.0**-53, longest)


@cache  # NumPy takes microseconds to find a name
def element_of(dtype: np.dtype[Any]) -> str:
    """The one of `ELEMENTS` that this is, or nothing."""
    return dtype.name if dtype.isnative and dtype.name in ELEMENTS else ""


def slices(length: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))
