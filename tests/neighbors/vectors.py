"""Vectors that trouble a search, and the answer of scoring every pair."""

import ml_dtypes
import numpy as np

from dtopk.cpu.neighbors.small import score

METRICS = ["l2", "ip", "cosine"]
DTYPES = [np.float32, np.float16, np.float64, ml_dtypes.bfloat16, np.int8]
KINDS = ["normal", "copies", "far", "clusters", "scales", "specials", "ties", "ordered", "rounding"]


def make(kind, queries, rows, width, dtype=np.float32, seed=0):
    """Queries and a base of one of `KINDS`."""
    rng, count = np.random.default_rng(seed), queries + rows
    x = rng.standard_normal((count, width))
    is_float = np.dtype(dtype).kind != "i"
    top = float(ml_dtypes.finfo(dtype).max) if is_float else 127
    if kind == "copies":
        x = x[rng.integers(0, 1 + count // 40, count)] + 1e-6 * x
    elif kind == "far":
        x += 1000
    elif kind == "clusters":
        x += 3000 * rng.standard_normal((3, width))[rng.integers(0, 3, count)]
    elif kind == "scales":
        x *= (top / 8 / width) ** rng.uniform(-1, 1, (count, 1))
    elif kind == "specials" and is_float:
        x[rng.random(count) < 0.05] = 0
        for special in np.nan, np.inf, -np.inf:
            x[rng.integers(0, count, 1 + count // 30), rng.integers(0, width)] = special
    elif kind == "ties":
        x = x.round() * (rng.random(x.shape) < 3 / width)
    elif kind == "ordered":  # a sample of these says little about the rest
        x[queries:] *= np.linspace(4, 0.01, rows)[:, None]
        x[queries + 1 :: 3] *= 50
    elif kind == "rounding":
        # Half precision rounds every entry of a row the same way, by nearly half a step, while the
        # rows differ by less than that. Their opposites keep the centre at the origin.
        ways = rng.choice([0.499, 0.501, 1.499, 1.501], (count, 1))
        x = (1 + (ways + 1e-4 * x) / 1024) * rng.choice([-1, 0, 1], (count, 1))
    with np.errstate(over="ignore"):
        x = x.astype(dtype) if is_float else (20 * x).clip(-top, top).astype(dtype)
    return x[:queries], x[queries:]


def nearest(queries, base, k, metric, barred=False):
    """By the definition of the score, which `test_the_score_is_exact_to_rounding` checks."""
    wide = base.astype(np.float64)
    with np.errstate(all="ignore"):
        scores = [score(query[None], wide, metric) for query in queries.astype(np.float64)]
        scores = np.pad(np.reshape(scores, (len(queries), len(base))), ((0, 0), (0, k)))
        barred = np.broadcast_to(barred, (len(queries), len(base)))
        barred = np.pad(barred, ((0, 0), (0, k)), constant_values=True)
        rows = np.lexsort([scores if metric == "l2" else -scores, barred])[:, :k]
        scores, barred = (np.take_along_axis(x, rows, 1) for x in (scores, barred))
        dtype = np.float64 if np.float64 in (queries.dtype, base.dtype) else np.float32
        values = np.where(barred | np.isnan(scores), np.nan, scores).astype(dtype)
    return values, np.where(barred, -1, rows)
