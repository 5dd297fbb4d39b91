"""Takes rows and queries into the frame that `dtopk.core.scoring` describes."""

import math
from typing import NamedTuple, Self

import numpy as np

from dtopk.arrays import Array
from dtopk.core.scoring import FRAME_SAMPLE, SHORTEST_QUERY, TAME, TYPICAL_NORM, Bound
from dtopk.cpu.compiling import Pointer, kernel, routine
from dtopk.cpu.floats import (
    floats,
    minus,
    narrow,
    stored,
    times,
    times_plus,
    total,
    widen,
)
from dtopk.cpu.vectors import LANES, advance, load, pointer_to, prefetch, repeat, row_at, store

RAW_COSINE = "raw cosine"  # of rows that are multiplied before their lengths are known
AHEAD = 4096  # bytes by which a prefetch runs ahead of the reading
_MOST_SINGLE_SCALE = 2.0**90  # types narrower than float64 may be scaled in float32


class Frame(NamedTuple):
    metric: str
    centre: Array  # padded with zeros to whole vectors, as points and directions are
    scale: float

    @classmethod
    def of(cls, base: Array, metric: str) -> Self:
        """Medians ignore outliers. Being one of the stored numbers, one also fits their dtype."""
        sampled = (2 * np.arange(FRAME_SAMPLE) + 1) * len(base) // (2 * FRAME_SAMPLE)
        sample, width = base[sampled].astype(np.float64), base.shape[1]
        if metric == "cosine":
            sample /= np.linalg.norm(sample, axis=1, keepdims=True)
        centre = np.zeros(width + -width % LANES)
        if metric != RAW_COSINE:
            median = _median(sample)
            centre[:width] = np.where(abs(median) < TAME, median, 0)
        norms = np.linalg.norm(sample - centre[:width], axis=1)
        _, exponent = math.frexp(TYPICAL_NORM / _median(np.where(norms > 0, norms, np.nan)))
        most = TAME if base.itemsize == 8 else _MOST_SINGLE_SCALE
        return cls(metric, centre, min(max(2.0**exponent, 1 / most), most))

    def points(self, rows: Array, longest: float, out: Array) -> Array:
        """Fills `out`, and returns the squared lengths. A point beyond `longest` becomes zero."""
        squares, unit = np.empty(len(rows)), self.metric == "cosine"
        _place(stored(rows), unit, self.centre, self.scale, 0.0, longest, out, squares)
        return squares

    def directions(self, queries: Array, bound: Bound) -> tuple[Array, Array, Array]:
        """The direction, the weight and the slack of each query.

        One that the bound does not cover gets an infinite slack, which lets every row through.
        """
        by_distance, unit = self.metric in ("l2", "cosine"), self.metric == "cosine"
        centre, scale = (self.centre, self.scale) if by_distance else (0 * self.centre, 1.0)
        shortest = SHORTEST_QUERY if by_distance else 1 / TAME
        directions = np.empty((len(queries), len(centre)), np.float32)
        squares = np.empty(len(queries))
        _place(stored(queries), unit, centre, scale, shortest, TAME, directions, squares)
        norms = np.sqrt(squares)
        stretches = 1 / np.maximum(norms, shortest)
        sizes = {
            "l2": 2 * norms,
            "ip": 2 * np.linalg.norm(self.scale * self.centre),
            "cosine": 8 * self.scale**2 * stretches,
            RAW_COSINE: 8,
        }[self.metric]
        slacks = np.float32(bound.deciding * sizes)
        tame = (stretches > 1 / TAME) & (stretches < TAME) & (slacks < np.inf)
        weights = np.where(tame & by_distance, stretches, 0).astype(np.float32)
        return directions, weights, np.where(tame, slacks, np.float32(np.inf))


def row_terms(squares: Array, bound: Bound, metric: str) -> tuple[Array, Array]:
    """The half square and the margin of each point, from its squared length.

    The margin is +inf for a row that every query must score, and -inf for one that scores NaN.
    """
    half_squares, margins = np.empty((2, len(squares)), np.float32)
    numbers = 0 if metric == "ip" else 0.5, bound.relative, bound.absolute, bound.longest
    _find_terms(squares, np.array(numbers, np.float32), half_squares, margins)
    return half_squares, margins


@kernel
def _find_terms(squares: Array, numbers: Array, half_squares: Array, margins: Array) -> None:
    half, relative, absolute, longest = numbers[0], numbers[1], numbers[2], numbers[3]
    endless = np.float32(np.inf)
    for i in range(len(squares)):
        square = pointer_to(squares)[i]
        # The very test by which `_place` keeps a point, so before any rounding.
        is_kept, rounded = square <= longest * longest, np.float32(square)
        half_squares[i] = rounded * half if is_kept else np.float32(0)
        wild_margin = -endless if np.isnan(square) else endless
        margins[i] = np.sqrt(rounded) * relative + absolute if is_kept else wild_margin


def _median(values: Array) -> Array:
    """Of those along the first axis that are not NaN."""
    middle = np.count_nonzero(~np.isnan(values), axis=0, keepdims=True) // 2
    return np.take_along_axis(np.sort(values, axis=0), middle, 0)[0]


@kernel
def _place(
    vectors: Array,
    unit: bool,
    centre: Array,
    scale: float,
    shortest: float,
    longest: float,
    placed: Array,
    squares: Array,
) -> None:
    """With `unit`, vectors first get length 1. Given `shortest`, they are stretched to it last."""
    width, origin = vectors.shape[2], pointer_to(centre)
    for i in range(len(squares)):
        vector, out = row_at(vectors, 0, i), advance(pointer_to(placed), i * len(centre))
        own_square = _square(vector, width) if unit else 1.0
        factor = 1 / math.sqrt(own_square) if 1 / TAME**2 < own_square < TAME**2 else 0.0
        square = _move(vector, width, factor, origin, scale, out, AHEAD // vectors.itemsize)
        if factor == 0:
            # A zero row is at right angles to all, as if it had length 1 along an axis of its own.
            # Squares of float64 can also underflow to zero.
            is_zero_row = own_square == 0 and vectors.itemsize < 8 and not shortest
            square = square + scale * scale if is_zero_row else own_square + np.inf
        squares[i] = square
        if not square <= longest * longest:
            for column in range(len(centre)):
                out[column] = 0
        elif shortest:
            _move(vector, width, factor, origin, scale / max(math.sqrt(square), shortest), out, 0)


@routine
def _square(vector: Pointer, width: int) -> float:
    squares = repeat(0.0)
    for column in range(0, width, LANES):
        x = widen(floats(vector, column, width))
        squares = times_plus(x, x, squares)
    return float(total(squares))


@routine
def _move(
    vector: Pointer,
    width: int,
    factor: float,
    centre: Pointer,
    scale: float,
    out: Pointer,
    ahead: int,
) -> float:
    """Writes `(vector * factor - centre) * scale`, and returns its squared length."""
    squares = repeat(0.0)
    for column in range(0, width, LANES):
        prefetch(vector, column + ahead)
        x = times(widen(floats(vector, column, width)), factor)
        x = times(minus(x, load(centre, column)), scale)
        squares = times_plus(x, x, squares)
        store(out, column, narrow(x))
    return float(total(squares))
