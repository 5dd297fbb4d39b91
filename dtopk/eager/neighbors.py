"""Nearest neighbours of arrays in memory. Each tile of scores is selected as soon as it is made."""

from typing import Any

import numpy as np

from dtopk.arrays import Array, Pair, is_cupy, is_masked, namespace, on_device_of
from dtopk.eager.candidates import padding
from dtopk.eager.merging import merge
from dtopk.eager.metrics import Cosine, Euclidean, InnerProduct, squared_norms
from dtopk.eager.selection import select
from dtopk.gpu import matmul
from dtopk.order import order_for
from dtopk.query import Query

# A tile is tall enough to make up for preparing its part of the base, and as long as its bytes
# allow, since selection is cheapest on long rows.
_TILE_ROWS = 2048
_CPU_TILE_BYTES = 64 << 20
_GPU_TILE_BYTES = 2 << 30
_COLUMNS_PER_WINNER = 64
_PARTS_PER_MERGE = 8
_FLOAT64 = np.dtype(np.float64)


def nearest(queries: Array, base: Array, metric: str, query: Query) -> Pair:
    """Sorted candidates for each query: `k` of them, or all the rows of a shorter `base`."""
    query = query._replace(k=min(query.length, len(base)))
    dtype, xp = query.order.dtype, namespace(base)
    queries, base = (x.astype(dtype).filled(np.nan) if is_masked(x) else x for x in (queries, base))
    with on_device_of(base), np.errstate(all="ignore"):
        if len(queries) == 0 or query.k == 0:
            return padding(base, (len(queries), query.length), query.order)
        find = {"l2": _by_distance, "ip": _by_inner_product, "cosine": _by_cosine}[metric]
        room = _tile_bytes(base)
        step = room // dtype.itemsize // max(_COLUMNS_PER_WINNER * query.length, base.shape[1])
        blocks = [
            find(queries[rows], base, query, room)
            for rows in _slices(len(queries), min(step, _TILE_ROWS))
        ]
        return xp.concatenate([b for b, _ in blocks]), xp.concatenate([i for _, i in blocks])


def check_count(k: int, n: float, exclude_self: bool) -> None:
    if k + exclude_self > n:
        less = ", less one for exclude_self" if exclude_self else ""
        raise ValueError(f"k={k} is larger than the n={n} rows of base{less}")


def without_self(x: Array, indices: Array, first_query: int = 0) -> Array:
    """Drops from each row of `x` the entry at the query's own index, or else the last."""
    xp, last = namespace(x), x.shape[1] - 1
    with on_device_of(x):
        own, places = xp.arange(first_query, first_query + len(x)), xp.arange(last + 1)
        dropped = xp.where(indices == own[:, None], places, last).min(axis=1, keepdims=True)
        return xp.where(places[:-1] < dropped, x[:, :-1], x[:, 1:])


def _by_inner_product(queries: Array, base: Array, query: Query, room: int) -> Pair:
    metric = InnerProduct(queries, base, query.order.dtype)
    scores, indices = _best_scores(metric, base, query.length, room)
    return query.order.bits(scores), indices


def _by_cosine(queries: Array, base: Array, query: Query, room: int) -> Pair:
    metric = Cosine(queries, base, query.order.dtype)
    scores, indices = _best_scores(metric, base, query.length, room)
    return merge([(query.order.bits(metric.similarities(scores)), indices)], query)


def _by_distance(queries: Array, base: Array, query: Query, room: int) -> Pair:
    """Proposes neighbours by the product, and proposes again where rounding may have hidden one."""
    dtype, xp = query.order.dtype, namespace(base)
    bits, indices = padding(base, (len(queries), query.length), query.order)
    pending = [(xp.arange(len(queries)), dtype)]
    while pending:
        rows, precision = pending.pop()
        found, in_doubt = _propose(queries[rows], base, query, precision, room)
        bits[rows], indices[rows] = found
        doubtful = rows[in_doubt]
        if doubtful.size and precision != _FLOAT64:
            pending.append((doubtful, _FLOAT64))
        elif doubtful.size and len(rows) > 1:
            # Even float64 needs an origin near these queries, which smaller groups provide.
            pending += [(doubtful[half], _FLOAT64) for half in _halves(queries[doubtful])]
    return bits, indices


def _propose(
    queries: Array, base: Array, query: Query, precision: np.dtype[Any], room: int
) -> tuple[Pair, Array]:
    """The nearest by direct distance among the best scores, and which queries are left in doubt."""
    order, k, xp = query.order, query.length, namespace(base)
    # The spare candidates open a gap between the k-th neighbour and everything that was left out.
    count = min(k + k // 4 + 8, len(base))
    metric = Euclidean(queries, base, precision)
    scores, indices = _best_scores(metric, base, count, room)
    distances = _distances(queries, base, indices, room).astype(order.dtype)
    found = merge([(order.bits(distances), indices)], query)
    if count == len(base):
        return found, xp.zeros(len(queries), bool)

    radius = order.values(found[0])[:, -1].astype(np.float64)
    left_out = metric.least_square(scores[:, -1], radius)
    if precision != _FLOAT64:
        return found, ~(left_out > radius**2)
    # No precision opens a gap in a tie, so what is no nearer than rounding may stay out.
    rounding = max(4 * float(np.finfo(order.dtype).eps), 1e-10)
    return found, (left_out < radius**2 * (1 - rounding)) & (radius > 0)


def _best_scores(metric: InnerProduct, base: Array, k: int, room: int) -> Pair:
    """The `k` greatest scores of each query, sorted, and the rows of `base` that have them."""
    rows, query = len(metric.queries), Query(order_for(metric.dtype), k)
    # The metric's copies of a tile of the base need room as well.
    columns = room // metric.dtype.itemsize // max(rows, 4 * base.shape[1])
    columns = min(max(columns, 1), len(base))
    tile = metric.xp.empty((rows, columns + -columns % 32), metric.dtype)  # rows start aligned
    parts: list[Pair] = []
    for stretch in _slices(len(base), columns):
        scores = tile[:, : stretch.stop - stretch.start]
        metric.score(base[stretch], scores)
        bits, indices = select(scores, (1,), query)
        parts.append((bits, indices + stretch.start))
        if len(parts) > _PARTS_PER_MERGE and stretch.stop >= k:
            parts = [merge(parts, query, in_order=True)]
    bits, indices = merge(parts, query, in_order=True) if len(parts) > 1 else parts[0]
    return query.order.values(bits), indices


def _distances(queries: Array, base: Array, indices: Array, room: int) -> Array:
    """From each query to its rows `indices` of `base`, by differences in float64."""
    xp = namespace(base)
    squares = xp.empty(indices.shape, np.float64)
    for rows in _slices(len(queries), room // (32 * indices.shape[1] * base.shape[1])):
        differences = base[indices[rows]].astype(np.float64, copy=False)
        differences -= queries[rows, None].astype(np.float64)
        squares[rows] = squared_norms(differences)
    return xp.sqrt(squares)


def _halves(points: Array) -> list[Array]:
    """The numbers of `points`, in two groups along the axis on which they spread most."""
    points = points.astype(np.float64)
    widest = int((points.max(axis=0) - points.min(axis=0)).argmax())
    ranked = points[:, widest].argsort()
    return [ranked[half] for half in _slices(len(points), -(-len(points) // 2))]


def _tile_bytes(base: Array) -> int:
    if not is_cupy(base):
        return _CPU_TILE_BYTES
    share = max(matmul.free_bytes() // 4, _CPU_TILE_BYTES)
    return min(1 << share.bit_length() - 1, _GPU_TILE_BYTES)


def _slices(length: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]
