"""Brings vectors and exclusions into the forms that the back ends take."""

from functools import cache
from typing import Any

import numpy as np

from dtopk.arrays import Array, is_cupy, is_masked, is_sparse, namespace, on_device_of
from dtopk.core.missing import filled
from dtopk.core.order import order_for
from dtopk.core.query import Query
from dtopk.core.scoring import Exclusions, element_of
from dtopk.local import dense


@cache
def result_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(*(np.promote_types(dtype, np.float32) for dtype in dtypes))


def is_readable(x: Array) -> bool:
    """Whether a back end can take these vectors as they are."""
    is_packed = x.shape[1] == 1 or x.strides[1] == x.itemsize
    return is_packed and bool(element_of(x.dtype)) and not is_masked(x)


def readable(x: Array) -> Array:
    """The same numbers in a form that a back end can take. A masked entry becomes NaN."""
    if is_readable(x):
        return x
    if is_masked(x):
        _check_exact(x.filled(0))
        return x.astype(result_dtype(x.dtype), order="C").filled(np.nan)
    if element_of(x.dtype):  # copied as bits, since CuPy's arithmetic flushes subnormal numbers
        return namespace(x).ascontiguousarray(x.view(f"u{x.itemsize}")).view(x.dtype)
    _check_exact(x)
    return x.astype(np.uint8 if x.dtype == bool else result_dtype(x.dtype), order="C")


def exclusions_of(exclude: Array, like: Array, n: int) -> Exclusions:
    """From a sparse matrix or rows of integers, for a base of `n` rows on the device of `like`."""
    xp = namespace(like)
    with on_device_of(like):
        if is_sparse(exclude):
            matrix = exclude.tocsr()
            matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
            most = int((matrix.indptr[1:] - matrix.indptr[:-1]).max()) if matrix.shape[0] else 0
            rows, bounds = (moved(x, like, np.int64) for x in (matrix.indices, matrix.indptr))
            return Exclusions(rows, bounds[:-1], bounds[1:], most)

        count, most = exclude.shape
        rows = moved(filled("exclude", exclude), like)
        if rows.size:
            rows = _sorted(rows)
            for end in int(rows[:, 0].min()), int(rows[:, -1].max()):
                if not -1 <= end < n:
                    raise ValueError(
                        f"exclude holds {end}, which is neither -1 nor among the n={n} rows of base"
                    )
        bounds = xp.arange(count + 1, dtype=np.int64) * most
        return Exclusions(moved(rows, like, np.int64).ravel(), bounds[:-1], bounds[1:], most)


def moved(x: Array, like: Array, dtype: Any = None) -> Array:
    """`x`, contiguous, and on the current device, which is that of `like`."""
    xp = namespace(like)
    return xp.ascontiguousarray(xp.asarray(x.get() if is_cupy(x) and xp is np else x), dtype)


def _sorted(rows: Array) -> Array:
    if not is_cupy(rows):
        return np.sort(rows)
    order = order_for(rows.dtype, largest=False)  # CuPy's own sort is slow on many short rows
    return order.values(dense.select(order.bits(rows), (1,), Query(order, rows.shape[1]))[0])


def _check_exact(x: Array) -> None:
    if x.dtype.kind not in "iu" or x.itemsize < 8:
        return
    rounded = x.astype(np.float64)
    # The greatest integers round up to a float that has no way back.
    inexact = (rounded.astype(x.dtype) != x) | (rounded >= float(np.iinfo(x.dtype).max))
    if inexact.any():
        raise ValueError(
            f"float64, in which neighbours are ranked, cannot hold the integer "
            f"{int(x[inexact][0])}; subtract a common offset, or round with astype(float)"
        )
