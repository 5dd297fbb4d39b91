"""The score of `dtopk.core.scoring`, compiled. `small.score` does the same operations in NumPy."""

import math
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.scoring import METRICS, RESCALE, RESCALINGS
from dtopk.cpu.compiling import Pointer, inlined, kernel, routine
from dtopk.cpu.floats import floats, minus, plus, times, total_in_pairs, widen
from dtopk.cpu.vectors import LANES, advance, pointer_to, repeat, row_at

L2, INNER_PRODUCT, COSINE = range(len(METRICS))


@kernel
def score_lists(
    base: Array, queries: Array, metric: int, rows: Array, counts: Array, scores: Array
) -> None:
    """Scores float64 query i against the first `counts[i]` of `rows[i]` of the `stored` base."""
    width = base.shape[2]
    for i in range(len(counts)):
        query = advance(pointer_to(queries), i * width)
        for place in range(counts[i]):
            score = _score(query, row_at(base, 0, np.intp(rows[i, place])), width, metric)
            scores[i, place] = np.nan if math.isnan(score) else score


@routine
def _score(query: Pointer, row: Pointer, width: int, metric: int) -> Any:
    left_scale = right_scale = 1.0
    both, left_square, right_square = _sums(query, row, width, metric, left_scale, right_scale)
    if metric == INNER_PRODUCT:
        return both
    for _ in range(RESCALINGS):
        left_step, right_step = _rescaling(left_square), _rescaling(right_square)
        if left_step == 1 and right_step == 1:
            break
        left_scale, right_scale = left_scale * left_step, right_scale * right_step
        both, left_square, right_square = _sums(query, row, width, metric, left_scale, right_scale)
    if metric == L2:
        return math.sqrt(both) / left_scale
    cosine = 0.0 if both == 0 else both / math.sqrt(left_square * right_square)
    return 1.0 if cosine > 1 else -1.0 if cosine < -1 else cosine + 0.0


@inlined
def _rescaling(square: float) -> float:
    return 1 / RESCALE if square > RESCALE**2 else RESCALE if square < 1 / RESCALE**2 else 1.0


@routine
def _sums(
    query: Pointer, row: Pointer, width: int, metric: int, left_scale: float, right_scale: float
) -> tuple[float, float, float]:
    """The score's 32 lanes are two vectors, whose sums are the last to be added."""
    both = left_square = right_square = 0.0
    for half in range(2):
        boths = left_squares = right_squares = repeat(0.0)
        for column in range(half * LANES, width, 2 * LANES):
            left, right = floats(query, column, width), widen(floats(row, column, width))
            if metric == L2:
                left = right = times(minus(left, right), left_scale)
            elif metric == COSINE:
                left, right = times(left, left_scale), times(right, right_scale)
                left_squares = plus(left_squares, times(left, left))
                right_squares = plus(right_squares, times(right, right))
            boths = plus(boths, times(left, right))
        both += total_in_pairs(boths)
        if metric == COSINE:
            left_square += total_in_pairs(left_squares)
            right_square += total_in_pairs(right_squares)
    return (both, left_square, right_square) if metric == COSINE else (both, both, both)
