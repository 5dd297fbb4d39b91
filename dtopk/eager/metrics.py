"""Each metric as one matrix product, in which the greater score is the nearer neighbour.

A metric is made for a block of queries, and then scores one tile of the base after another.
"""

from typing import Any

import numpy as np

from dtopk.arrays import Array, is_cupy, namespace
from dtopk.gpu import matmul

_CENTRE_SAMPLE = 63


class InnerProduct:
    def __init__(self, queries: Array, base: Array, dtype: np.dtype[Any]) -> None:
        self.dtype, self.xp = dtype, namespace(queries)
        # Rescaling or centring half-precision operands would round them, so their scores are
        # corrected after the product. Others are copied anyway, and carry the correction into it.
        self.as_they_are = multiplies_halves(queries, base) and dtype == np.float32
        self.queries = queries if self.as_they_are else self._prepare(queries)

    def score(self, base: Array, out: Array) -> None:
        self._multiply(base if self.as_they_are else self._prepare(base), out)

    def _prepare(self, vectors: Array) -> Array:
        return vectors.astype(self.dtype, copy=False)

    def _multiply(self, base: Array, out: Array) -> None:
        if is_cupy(base):
            matmul.inner_products(self.queries, base, out)
        else:
            np.matmul(self.queries, base.T, out=out, dtype=self.dtype)


class Cosine(InnerProduct):
    def score(self, base: Array, out: Array) -> None:
        super().score(base, out)
        if self.as_they_are:
            out *= self._inverse_norms(base)

    def similarities(self, scores: Array) -> Array:
        if self.as_they_are:
            scores = scores * self._inverse_norms(self.queries)[:, None]
        # A comparison leaves NaN alone on either device.
        return self.xp.where(abs(scores) > 1, self.xp.sign(scores), scores)

    def _prepare(self, vectors: Array) -> Array:
        vectors = super()._prepare(vectors)
        return vectors * self._inverse_norms(vectors)[:, None]

    def _inverse_norms(self, vectors: Array) -> Array:
        norms = self.xp.sqrt(squared_norms(vectors))
        return (1 / self.xp.where(norms == 0, 1, norms)).astype(self.dtype)


class Euclidean(InnerProduct):
    """Scores by `q.b - b.b / 2`, which is `(q.q - distance ** 2) / 2`, around a nearby origin."""

    def __init__(self, queries: Array, base: Array, dtype: np.dtype[Any]) -> None:
        # A median ignores outliers, and being one of the values, it keeps integer data exact.
        xp, sample = namespace(queries), queries[:: -(-len(queries) // _CENTRE_SAMPLE)]
        median = xp.sort(sample.astype(dtype), axis=0)[len(sample) // 2]
        self.centre, self.width = xp.where(xp.isfinite(median), median, 0), queries.shape[1]
        super().__init__(queries, base, dtype)
        self.query_squares = squared_norms(self.queries[:, : self.width])
        if not self.as_they_are:
            self.queries[:, self.width] = 1

    def score(self, base: Array, out: Array) -> None:
        if self.as_they_are:
            self._multiply(base, out)
            out -= (squared_norms(base) / 2).astype(self.dtype)
        else:
            base = self._prepare(base)
            base[:, self.width] = squared_norms(base, self.dtype) / -2
            if self.dtype == np.float64:  # the last try, where infinity must not score as NaN does
                infinite = self.xp.isinf(base[:, self.width, None])
                self.xp.copyto(base[:, : self.width], 0, where=infinite)
            self._multiply(base, out)

    def least_square(self, score: Array, radius: Array) -> Array:
        """A floor, whatever the rounding, under the squared distance of any vector that lies
        within `radius` of its query and scored no more than `score`."""
        # Such a vector is at most `radius` further from the origin than the query is.
        reach = (2 * self.xp.sqrt(self.query_squares) + radius) ** 2
        limits = np.finfo(self.dtype)
        error = (self.width + 4) * (float(limits.eps) * reach + 4 * float(limits.tiny))
        floor = self.query_squares - 2 * score.astype(np.float64) - error
        return self.xp.where(reach < float(limits.max), floor, np.nan)

    def _prepare(self, vectors: Array) -> Array:
        """Centred, with one more column, and on the GPU with rows that cuBLAS loads whole."""
        width = self.width // 8 * 8 + 8 if is_cupy(vectors) else self.width + 1
        prepared = self.xp.empty((len(vectors), width), self.dtype)
        vectors = super()._prepare(vectors)
        self.xp.subtract(vectors, self.centre, out=prepared[:, : self.width])
        prepared[:, self.width :] = 0
        return prepared


def multiplies_halves(queries: Array, base: Array) -> bool:
    """BLAS has no half precision. Widening is exact, so the CPU gets the same products."""
    is_half = queries.dtype.name in ("float16", "bfloat16")
    return is_cupy(queries) and is_half and queries.dtype == base.dtype


def squared_norms(vectors: Array, dtype: Any = np.float64) -> Array:
    if is_cupy(vectors):
        return namespace(vectors).square(vectors.astype(dtype, copy=False)).sum(axis=-1)
    return np.einsum("...i,...i->...", vectors, vectors, dtype=dtype, casting="unsafe")
