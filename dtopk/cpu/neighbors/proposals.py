"""The four ways to multiply directions and points, one tile of rows at a time."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array, Pair
from dtopk.core.scoring import HALF_LONGEST, HALF_ROUNDING, HALF_TINY, Bound, Prepared, slices
from dtopk.cpu import threads
from dtopk.cpu.compiling import Pointer, inlined, kernel, scratch
from dtopk.cpu.floats import floats, stored, times_plus, total
from dtopk.cpu.neighbors import panels
from dtopk.cpu.neighbors.frames import AHEAD, RAW_COSINE, Frame, row_terms
from dtopk.cpu.vectors import (
    LANES,
    advance,
    load,
    pointer_to,
    prefetch,
    processor_has,
    repeat,
    row_at,
)

FEW_QUERIES = 8  # up to this many are bound by reading the base
SLAB = 1024  # columns that BLAS sums at once, since the bound grows with their number
WIDEST_IN_INTEGERS = 4096  # rounding to them errs more in wider vectors
MOST_THREADS_IN_INTEGERS = 4  # ours start anew for each tile, so with 16, BLAS's pool is faster
PLACED_ROWS = 2016  # whole panels, and no power of two, whose rows would share sets of the cache
TERMS_PER_BYTE = 16  # so many integers are multiplied in the time that it takes to read one
READ_ROWS = 1 << 17
# Unit vectors that a frame magnifies more than this are too alike for their raw cosines.
MOST_RAW_COSINE_SCALE = 1024
_ROUNDING = 2.0**-23  # twice that of float32, which also covers the float64 before it
# Covers what underflows: elements, products, and the squares from which a margin is worked out.
_TINY = 2.0**-70
_LONGEST = 2.0**50
_SHORTEST_RAW = 2.0**-30  # a shorter row's square may have lost terms to underflow


class Tile(NamedTuple):
    products: Array  # queries x rows
    half_squares: Array
    margins: Array


class Proposer(ABC):
    frame: Frame
    bound: Bound
    tile_rows: int

    def directions(self, queries: Array) -> tuple[Array, Array, Array]:
        """Those of `Frame.directions`, in the form that `tile` takes."""
        return self.frame.directions(queries, self.bound)

    @abstractmethod
    def tile(self, directions: Array, rows: slice) -> Tile:
        """It is good until the next."""


def proposer_for(
    queries: int, base: Array, metric: str, prepared: Prepared | None, room: int
) -> Proposer:
    if queries <= FEW_QUERIES and prepared:
        return FromCopy(base.shape[1], metric, prepared, room)
    frame = Frame.of(base, metric)
    if queries > FEW_QUERIES and _gains_from_integers(queries, base):
        return InIntegers(base, frame, room)
    too_alike = metric == "cosine" and frame.scale > MOST_RAW_COSINE_SCALE
    if queries > FEW_QUERIES or base.itemsize == 8 or too_alike:
        return ThroughBlas(base, frame, room)
    return AsStored(base, Frame.of(base, RAW_COSINE) if metric == "cosine" else frame, room)


def _gains_from_integers(queries: int, base: Array) -> bool:
    return (
        processor_has("avx2")
        and base.shape[1] <= WIDEST_IN_INTEGERS
        and threads.count_for(base.size * queries // TERMS_PER_BYTE) <= MOST_THREADS_IN_INTEGERS
    )


def prepare(base: Array, metric: str, room: int) -> Prepared:
    frame, bound = Frame.of(base, metric), _bound_of_copy(base.shape[1])
    halves, squares = np.empty(base.shape, np.float16), np.empty(len(base))
    points = _buffer_for(base, frame, room)
    for rows in slices(len(base), len(points)):
        squares[rows] = frame.points(base[rows], bound.longest, points)
        halves[rows] = points[: rows.stop - rows.start, : base.shape[1]]
    return halves, *row_terms(squares, bound, metric), frame.centre, np.array([frame.scale])


class InIntegers(Proposer):
    """Places a tile of rows, and rounds it to 16 bits for a matrix product with many queries."""

    def __init__(self, base: Array, frame: Frame, room: int) -> None:
        width = base.shape[1]
        # Each element of either vector moves by up to half of 1 / UNIT of the vector's length.
        rounding = math.sqrt(width) / panels.UNIT + 4 * _ROUNDING
        self.frame, self.bound = frame, Bound.of(width, rounding, _TINY, 32 * _ROUNDING, _LONGEST)
        self._base, self._points = base, _buffer_for(base, frame, room * 2 // 3)
        self.tile_rows = len(self._points)
        self._pitch = self.tile_rows + -self.tile_rows % panels.ROWS
        self._panels = scratch(self._pitch * -(-width // 2), np.int32)
        self._steps = np.zeros_like(scratch(self._pitch, np.float32))
        self._products = np.empty((0, self._pitch), np.float32)

    def directions(self, queries: Array) -> tuple[Array, Array, Array]:
        directions, weights, slacks = super().directions(queries)
        return panels.pairs_of(directions), weights, slacks

    def tile(self, directions: Array, rows: slice) -> Tile:
        if len(directions) > len(self._products):
            self._products = np.empty((len(directions), self._pitch), np.float32)
        vectors, squares = self._base[rows], np.empty(rows.stop - rows.start)

        def work(part: slice) -> None:
            points, width = self._points[part], vectors.shape[1]
            squares[part] = self.frame.points(vectors[part], self.bound.longest, points)
            space = self._panels, self._steps, self._products, part.start
            panels.multiply(points[None], squares[part], width, directions, *space)

        count = threads.count_for(vectors.size * len(directions) // TERMS_PER_BYTE)
        share = panels.ROWS * -(-len(vectors) // (panels.ROWS * count))
        threads.for_each(work, list(slices(len(vectors), share)), count)
        products = self._products[:, : len(vectors)]
        return Tile(products, *row_terms(squares, self.bound, self.frame.metric))


class ThroughBlas(Proposer):
    """Places a tile of rows in float32, for a matrix product with many queries."""

    def __init__(self, base: Array, frame: Frame, room: int) -> None:
        width = base.shape[1]
        summing = (min(width, SLAB) + width // SLAB + 32) * _ROUNDING / 2
        self.frame, self.bound = frame, Bound.of(width, 2 * _ROUNDING, _TINY, summing, _LONGEST)
        self._base, self._points = base, _buffer_for(base, frame, room)
        self._products = np.empty(0, np.float32)
        self.tile_rows = len(self._points)

    def tile(self, directions: Array, rows: slice) -> Tile:
        squares = self.frame.points(self._base[rows], self.bound.longest, self._points)
        points, size = self._points[: len(squares)], len(directions) * len(squares)
        if size > self._products.size:
            self._products = np.empty(size, np.float32)
        products = self._products[:size].reshape(len(directions), len(points))
        np.matmul(directions[:, :SLAB], points[:, :SLAB].T, out=products)
        for start in range(SLAB, points.shape[1], SLAB):
            products += directions[:, start : start + SLAB] @ points[:, start : start + SLAB].T
        return Tile(products, *row_terms(squares, self.bound, self.frame.metric))


class AsStored(Proposer):
    """Places each row in registers, on its way to a few queries."""

    def __init__(self, base: Array, frame: Frame, room: int) -> None:
        width = base.shape[1]
        self.frame, self.tile_rows = frame, _rows_to_read(len(base), room)
        self.bound = Bound.of(width, 2 * _ROUNDING, _TINY, _summing_in_lanes(width), _LONGEST)
        self._base, self._shifts = base, (-frame.scale * frame.centre).astype(np.float32)

    def tile(self, directions: Array, rows: slice) -> Tile:
        products, squares = _read(self._base[rows], self.frame.scale, self._shifts, directions)
        half_squares, margins = row_terms(squares, self.bound, self.frame.metric)
        is_cosine, summing = self.frame.metric == RAW_COSINE, np.float32(self.bound.summing)
        _settle_raw(squares, is_cosine, summing, products, margins)
        return Tile(products, half_squares, margins)


class FromCopy(Proposer):
    """Reads the points in half precision that `prepare` has made, for a few queries."""

    def __init__(self, width: int, metric: str, prepared: Prepared, room: int) -> None:
        self._halves, self._half_squares, self._margins, centre, scale = prepared
        self.frame, self.bound = Frame(metric, centre.copy(), scale.item()), _bound_of_copy(width)
        self.tile_rows = _rows_to_read(len(self._halves), room)

    def tile(self, directions: Array, rows: slice) -> Tile:
        products, _ = _read(self._halves[rows], 1.0, np.zeros_like(directions[0]), directions)
        return Tile(products, self._half_squares[rows], self._margins[rows])


def _bound_of_copy(width: int) -> Bound:
    rounding = HALF_ROUNDING + _ROUNDING
    return Bound.of(width, rounding, HALF_TINY, _summing_in_lanes(width), HALF_LONGEST)


def _summing_in_lanes(width: int) -> float:
    return (width / LANES + 32) * _ROUNDING


def _buffer_for(base: Array, frame: Frame, room: int) -> Array:
    rows = min(max(room * 3 // 8 // (4 * len(frame.centre)), 1), PLACED_ROWS, len(base))
    return np.empty((rows, len(frame.centre)), np.float32)


def _rows_to_read(rows: int, room: int) -> int:
    return min(max(room // (32 * FEW_QUERIES), 1), READ_ROWS, rows)


def _read(rows: Array, scale: float, shifts: Array, directions: Array) -> tuple[Array, Array]:
    """The products of `rows * scale + shifts` with each direction, and with themselves."""
    products = np.empty((len(directions), len(rows)), np.float32)
    squares, count = np.empty(len(rows), np.float32), threads.count_for(rows.nbytes)

    def work(part: slice) -> None:
        placing = np.float32(scale), shifts
        _multiply(stored(rows), part.start, part.stop, *placing, directions, products, squares)

    threads.for_each(work, list(slices(len(rows), -(-len(rows) // count))), count)
    return products, squares


@kernel
def _multiply(
    rows: Array,
    start: int,
    stop: int,
    scale: np.float32,
    shifts: Array,
    directions: Array,
    products: Array,
    squares: Array,
) -> None:
    """Takes a row from each half of the range, as some cores read two streams faster than one."""
    width, zeros, half = rows.shape[2], repeat(np.float32(0)), (stop - start + 1) // 2
    in_vectors, ahead = width - width % LANES, AHEAD // 2 // rows.itemsize
    for first in range(start, start + half):
        second = min(first + half, stop - 1)
        one, other = row_at(rows, 0, first), row_at(rows, 0, second)
        for query in range(len(directions)):
            terms = scale, pointer_to(shifts), advance(pointer_to(directions), query * len(shifts))
            of_one = of_other = zeros, zeros
            for column in range(0, in_vectors, LANES):
                prefetch(one, column + ahead)
                prefetch(other, column + ahead)
                of_one = _add_terms(of_one, one, terms, column, column + LANES)
                of_other = _add_terms(of_other, other, terms, column, column + LANES)
            if in_vectors < width:
                of_one = _add_terms(of_one, one, terms, in_vectors, width)
                of_other = _add_terms(of_other, other, terms, in_vectors, width)
            products[query, first], products[query, second] = total(of_one[0]), total(of_other[0])
            if query == 0:
                squares[first], squares[second] = total(of_one[1]), total(of_other[1])


@inlined
def _add_terms(sums: Pair, row: Pointer, terms: tuple[Any, ...], column: int, stop: int) -> Pair:
    """Adds a vector of columns to a row's products with a direction and with itself."""
    scale, shifts, direction = terms
    x = times_plus(floats(row, column, stop), scale, load(shifts, column))
    return times_plus(x, load(direction, column), sums[0]), times_plus(x, x, sums[1])


@kernel
def _settle_raw(
    squares: Array, is_cosine: bool, summing: np.float32, products: Array, margins: Array
) -> None:
    """Divides cosines by the rows' lengths, and has each row scored whose product says nothing.

    Among those is one that is NaN, which here may also come of a shift that overflows.
    """
    endless, zero = np.float32(np.inf), np.float32(0)
    for i in range(len(margins)):
        norm = np.sqrt(pointer_to(squares)[i]) if is_cosine else np.float32(1)
        margin = margins[i] / norm + summing if is_cosine else margins[i]
        is_tame = (abs(margins[i]) < endless) & (norm > np.float32(_SHORTEST_RAW))
        margins[i] = margin if is_tame else endless
    for query in range(len(products)):
        for i in range(len(margins)):
            norm = np.sqrt(pointer_to(squares)[i]) if is_cosine else np.float32(1)
            products[query, i] = products[query, i] / norm if margins[i] < endless else zero
