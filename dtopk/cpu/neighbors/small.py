"""Scores every pair in plain NumPy, for work too small to be worth waiting for the compiler."""

import numpy as np

from dtopk.arrays import Array
from dtopk.core.scoring import LANES, RESCALE, RESCALINGS, Search, slices

_BYTES_PER_TERM = 32  # a few arrays of float64


def nearest(queries: Array, base: Array, search: Search, room: int) -> tuple[Array, Array]:
    pairs = max(room // (_BYTES_PER_TERM * max(base.shape[1], LANES)), 1)
    scores = np.empty((len(queries), len(base)))
    for block in slices(len(queries), pairs // len(base)):
        left = queries[block, None].astype(np.float64)
        for rows in slices(len(base), pairs):
            scores[block, rows] = score(left, base[rows].astype(np.float64), search.metric)

    barred = np.zeros(scores.shape, bool)
    if search.where is not None:
        barred[:] = ~search.where
    if search.exclusions:
        excluded, starts, stops, _ = search.exclusions
        for own, start, stop in zip(barred, starts, stops, strict=True):
            rows = excluded[start:stop] - search.first_row
            own[rows[(rows >= 0) & (rows < len(base))]] = True

    best = np.lexsort([scores if search.metric == "l2" else -scores, barred])[:, : search.k]
    scores, barred = (np.take_along_axis(x, best, 1) for x in (scores, barred))
    scores[barred | np.isnan(scores)] = np.nan  # the same NaN on any device
    return scores, np.where(barred, -1, best + search.first_row)


def score(left: Array, right: Array, metric: str) -> Array:
    """The definition of the score, for float64 vectors along the last axis."""
    if metric == "ip":
        return _sum(left * right)
    if metric == "l2":
        _, square, scale = _rescaled(left - right)
        return np.sqrt(square) / scale
    (left, left_square, _), (right, right_square, _) = _rescaled(left), _rescaled(right)
    both = _sum(left * right)
    cosine = np.where(both == 0, 0, both / np.sqrt(left_square * right_square))
    return cosine.clip(-1, 1) + 0.0  # which leaves only one zero


def _rescaled(vectors: Array) -> tuple[Array, Array, Array]:
    """`vectors` at scales where their squares fit, the sums of those, and the scales."""
    scaled, scale = vectors, np.ones(vectors.shape[:-1])
    square = _sum(vectors * vectors)
    for _ in range(RESCALINGS):
        step = np.where(
            square > RESCALE**2, 1 / RESCALE, np.where(square < RESCALE**-2, RESCALE, 1)
        )
        if (step == 1).all():
            break
        scale *= step
        scaled = vectors * scale[..., None]
        square = _sum(scaled * scaled)
    return scaled, square, scale


def _sum(terms: Array) -> Array:
    lanes = np.zeros((*terms.shape[:-1], LANES))
    for lap in slices(terms.shape[-1], LANES):
        lanes[..., : lap.stop - lap.start] += terms[..., lap]
    while lanes.shape[-1] > 1:
        lanes = lanes[..., ::2] + lanes[..., 1::2]
    return lanes[..., 0]
