"""`knn` and `Index`: check the arguments, then search now or build a graph."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from dtopk import dispatch
from dtopk.arrays import Array, TopK, chunk_of, is_dask, is_sparse, on_device_of
from dtopk.core import checks, names, operands
from dtopk.core.containers import lazily, settled
from dtopk.core.missing import filled
from dtopk.cpu.loading import load
from dtopk.frameworks import is_jax, is_tensor, untraced
from dtopk.frameworks.bridges import bridge_for, is_foreign
from dtopk.local import neighbors as in_memory
from dtopk.reductions.knn import NeighborRanking, check_exclusions, check_metric, check_vectors

_GRAPH = "dtopk.graph.vectors"  # loading `dask.array` takes longer than a small search


def knn(
    queries: Any,
    base: Any,
    k: int,
    *,
    metric: str = "l2",
    exclude_self: bool = False,
    exclude: Any = None,
    where: Any = None,
) -> TopK:
    """Finds the `k` nearest rows of `base` for each query, by exhaustive search.

    Rows rank by their float64 score, so integers that float64 would round are refused. A vector
    with a NaN or a masked entry scores NaN and ranks last.

    Args:
        queries, base: Real vectors, one in each row, on the same device. Tables must have their
            columns in the same order.
        k: How many rows to find. With `exclude` or `where`, it may exceed the size of `base`.
        metric: "l2" for Euclidean distance, "ip" for inner product, or "cosine" for cosine
            similarity, which is 0 for a zero vector.
        exclude_self: Leaves out row i for query i. Other copies of that vector remain.
        exclude: The rows to leave out for each query. Pass a sparse matrix of shape (queries,
            base), whose stored entries count, or integers of shape (queries, m) padded with -1.
        where: A bool for each row of `base`. Rows are left out where it is false or missing.

    Returns:
        Scores and row numbers, each of shape (queries, k). They have the array type of `queries`,
        and are lazy if any input is. Scores are float32, or float64 if an input is float64 or has
        integers of 32 bits or more.

    Raises:
        ValueError: Shapes disagree, `k` is too large, `exclude` names no row of `base`, the arrays
            are on two GPUs, or an integer has no exact float64.
        TypeError: An array has the wrong dtype, or one is on the CPU and one on a GPU.

    Example:
        >>> dtopk.knn([[0, 0]], [[3, 4], [1, 0], [0, 2]], 2, exclude=[[1]])
        TopK(values=array([[2., 5.]]), indices=array([[2, 0]]))
    """
    return _search(queries, base, None, None, k, metric, exclude_self, exclude, where)


class Index:
    """Prepares a base for many searches.

    A base of more than 16 bits gets an extra half-precision copy, so that small batches of queries
    read less. A Dask array is persisted on the workers.

    Args:
        base, metric: As in `knn`.
        copy: True keeps a private copy of a base that could change. False saves that memory, and
            you must then not write to the base.

    Raises:
        ValueError: `base` is not 2-D, or an integer has no exact float64.
        TypeError: `base` does not hold real numbers.

    Example:
        >>> index = dtopk.Index([[3, 4], [1, 0], [0, 2]], metric="ip")
        >>> index.search([[1, 1]], 2)
        TopK(values=array([[7., 2.]]), indices=array([[0, 2]]))
    """

    @untraced
    def __init__(self, base: Any, metric: str = "l2", *, copy: bool = True) -> None:
        check_metric(metric)
        self._metric, self._axes = metric, names.axes_of(base)
        copy = checks.flag("copy", copy) and not is_jax(base)  # JAX's arrays cannot change
        with bridge_for(base) as bridge:
            vectors = bridge.borrow(lazily(base, sized=True))
            self._answers_lazily = is_dask(base)
            _check_vectors(base=vectors)
            if is_dask(vectors):
                copy = copy and not load("dtopk.graph.placement").is_persisted(vectors)
                vectors = vectors.map_blocks(_copy, meta=vectors._meta) if copy else vectors
                self._base, self._prepared = load(_GRAPH).prepare(vectors, metric)
            else:
                self._base = base if is_foreign(base) else vectors
                self._base = _copy(self._base) if copy else self._base
                self._prepared = in_memory.prepare(bridge.borrow(self._base), metric)
            self._copied_bytes = vectors.nbytes if copy and not is_dask(vectors) else 0

    def search(self, queries: Any, k: int, *, exclude: Any = None, where: Any = None) -> TopK:
        """Returns what `knn` would for this base and metric.

        Raises:
            ValueError: As in `knn`.
            TypeError: As in `knn`.

        Example:
            >>> dtopk.Index([[0], [2], [5]]).search([[1]], 2, where=[True, False, True]).indices
            array([[0, 2]])
        """
        base = self._base, self._axes, self._prepared
        found = _search(queries, *base, k, self._metric, False, exclude, where)
        return found if self._answers_lazily else TopK(*settled(found, queries, exclude, where))

    @cached_property
    def nbytes(self) -> int:
        """The size of the index's copies. On Dask, this waits for the workers."""
        added = (load(_GRAPH) if is_dask(self._base) else in_memory).added_bytes(self._prepared)
        return int(self._copied_bytes + added)


def _copy(x: Any) -> Any:
    if is_tensor(x):
        return x.clone()  # which passes gradients on
    with on_device_of(x):
        return x.copy(order="C")


@untraced
def _search(
    given_queries: Any,
    given_base: Any,
    base_axes: list[names.NamedAxis] | None,
    prepared: Any,
    k: int,
    metric: str,
    exclude_self: bool,
    exclude: Any,
    where: Any,
) -> TopK:
    base_axes = base_axes or names.axes_of(given_base)
    if len(base_axes) == 2:
        names.matched("queries", given_queries, [names.NamedAxis(), base_axes[1]])
        where = names.matched("where", where, base_axes[:1])
    names.matched("exclude", exclude, [*names.axes_of(given_queries)[:1], names.NamedAxis()])
    if isinstance(exclude, list | tuple) and len(set(map(np.shape, exclude))) > 1:
        raise ValueError(
            "the rows of exclude differ in length; pad them with -1, or pass a sparse matrix"
        )
    given = given_queries, given_base, exclude, where
    with bridge_for(*given) as bridge:
        queries, base = (bridge.borrow(lazily(x, sized=True)) for x in given[:2])
        _check_vectors(queries=queries, base=base)
        if exclude is not None:
            exclude = _checked_exclusions(bridge.borrow(lazily(exclude, True)), queries, base)
        if where is not None:
            where = _checked_where(bridge.borrow(lazily(where, True)), base)
        padded = exclude is not None or where is not None
        reduction = NeighborRanking.of(queries, base, k, metric, exclude_self, padded)
        if exclude_self:
            _check_length_is_known("exclude_self", "queries", queries)
        shape = queries.shape[0], base.shape[0]
        if any(map(is_dask, (queries, base, exclude, where))):
            queries, base, prepared = load(_GRAPH).operands(queries, base, prepared)
        found = dispatch.reduce(
            reduction, (queries, base, exclude, where, prepared), 1, None, shape
        )
        values, indices = map(bridge.wrap, settled(found, *given))
        if bridge.tracks(given_queries, given_base) and not is_dask(values):
            tensors = bridge.adopt(given_queries), bridge.adopt(given_base)
            values = bridge.gradients.scored(values, indices, *tensors, metric)
        return TopK(values, indices)


def _check_vectors(**arrays: Array) -> None:
    for name, x in arrays.items():
        operands.check_dense(name, x)
    check_vectors(arrays)
    operands.check_one_device("the pair of queries and base", list(arrays.values()))


def _checked_exclusions(exclude: Array, queries: Array, base: Array) -> Array:
    _check_length_is_known("exclude", "queries", queries)
    _check_length_is_known("exclude", "base", base)
    sparse = is_sparse(chunk_of(exclude))
    check_exclusions("exclude", exclude, sparse, (queries.shape[0], base.shape[0]))
    if sparse:
        return exclude
    return filled("exclude", exclude if exclude.dtype.kind in "iu" else exclude.astype(np.int64))


def _checked_where(where: Array, base: Array) -> Array:
    _check_length_is_known("where", "base", base)
    where = operands.bools("where", where, where)
    if where.shape != base.shape[:1]:
        raise ValueError(
            f"where must have a bool for each of the {base.shape[0]} rows of base, but has shape "
            f"{where.shape}"
        )
    return where


def _check_length_is_known(option: str, name: str, x: Array) -> None:
    if math.isnan(x.shape[0]):
        raise ValueError(
            f"{option} needs the number of each row of {name}, but its chunk sizes are unknown; "
            "call compute_chunk_sizes() on it first"
        )
