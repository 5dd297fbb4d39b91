"""`knn`: checks the arguments, then searches now or builds a graph."""

import math
from typing import Any

import numpy as np

from dtopk import api, checks
from dtopk.arrays import Array, Pair, TopK, is_dask
from dtopk.eager import neighbors as eager
from dtopk.frameworks import gradients
from dtopk.frameworks.bridges import bridge_for
from dtopk.order import is_supported, order_for
from dtopk.query import Query

METRICS = ("l2", "ip", "cosine")


def knn(queries: Any, base: Any, k: int, *, metric: str = "l2", exclude_self: bool = False) -> TopK:
    """The `k` rows of `base` nearest to each row of `queries`, best first, by exhaustive search.

    The matrix of all scores never exists. Values are float64 if either input needs that, and
    otherwise float32. A vector with a NaN or a masked entry scores NaN, and ranks last.

    Args:
        queries: Vectors, one a row. The result is of their kind, and lazy if either input is.
        base: The vectors to search, of the same width and on the same device.
        metric: "l2" for the Euclidean distance, "ip" for the inner product, or "cosine" for the
            cosine similarity, which is 0 for a zero vector.
        exclude_self: Leaves row i of `base` out of the answer for query i.
    """
    if metric not in METRICS:
        raise ValueError(f"metric must be 'l2', 'ip' or 'cosine', got metric={metric!r}")
    exclude_self = checks.flag("exclude_self", exclude_self)
    with bridge_for(queries, base) as bridge:
        arrays = bridge.borrow(queries), bridge.borrow(base)
        _check_vectors(*arrays)
        k = checks.count(k)
        _check_lengths(arrays[0].shape[0], arrays[1].shape[0], k, exclude_self)
        dtype = np.result_type(*(np.promote_types(x.dtype, np.float32) for x in arrays))
        query = Query(order_for(dtype, largest=metric != "l2"), k + exclude_self)
        values, indices = map(bridge.wrap, _search(*arrays, metric, query, exclude_self))
        if bridge.tracks(queries, base):
            queries, base = bridge.adopt(queries), bridge.adopt(base)
            values = gradients.scored(values, indices, queries, base, metric)
        return TopK(values, indices)


def _search(queries: Array, base: Array, metric: str, query: Query, exclude_self: bool) -> Pair:
    search: Any = eager
    if is_dask(queries) or is_dask(base):
        from dtopk.graph import neighbors  # loading `dask.array` takes longer than a small search

        search = neighbors
        values, indices = neighbors.nearest(queries, base, metric, query, exclude_self)
    else:
        bits, indices = eager.nearest(queries, base, metric, query)
        values = query.order.values(bits)
    if exclude_self:
        return search.without_self(values, indices), search.without_self(indices, indices)
    return values, indices


def _check_vectors(queries: Array, base: Array) -> None:
    for name, x in ("queries", queries), ("base", base):
        if x.ndim != 2 or not x.shape[1] > 0:
            raise ValueError(
                f"{name} must have one vector a row, of a known width above 0, but has shape "
                f"{x.shape}"
            )
        if not is_supported(x.dtype) or x.dtype.kind in "mM":
            raise TypeError(f"{name} must hold real numbers, but has dtype {x.dtype}")
    if queries.shape[1] != base.shape[1]:
        raise ValueError(
            f"queries of shape {queries.shape} and base of shape {base.shape} differ in width"
        )
    api.check_one_device("the pair of queries and base", [queries, base])


def _check_lengths(queries: float, base: float, k: int, exclude_self: bool) -> None:
    eager.check_count(k, base, exclude_self)
    if exclude_self and math.isnan(queries):
        raise ValueError(
            "exclude_self needs the number of each query, but the chunk sizes of queries are "
            "unknown; call compute_chunk_sizes() on them first"
        )
