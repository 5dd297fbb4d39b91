"""The options of the selections. Every way into the package has them checked here.

`exact`, `approximate` and `normalised` check what they can without an array, and return a key for
the caches of calls. Its `query` checks the rest against a shape whose last axis is the row.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dtopk.core import checks, softmax
from dtopk.core.order import check_nan_rule, order_for
from dtopk.core.query import Query
from dtopk.core.windows import check_recall_target, windows_for


class Exact(NamedTuple):
    k: int
    largest: bool
    sorted: bool
    nan: str
    by_magnitude: bool = False
    index_dtype: str = "int64"

    def query(self, shape: Sequence[int], dtype: np.dtype[Any], padded: bool = False) -> Query:
        k = checks.count(self.k, math.nan if padded else shape[-1])
        order = order_for(dtype, self.largest, self.nan, self.by_magnitude)
        index_dtype = checks.index_dtype(self.index_dtype, shape[-1])
        return Query(order, k, self.sorted, padded=padded, index_dtype=index_dtype)


class Approximate(NamedTuple):
    k: int
    largest: bool
    nan: str
    recall_target: float
    aggregate_to_topk: bool
    reduction_input_size_override: int
    seed: int
    mapped_axes: int = 0  # that `vmap` has put in front, and that must not change the windows

    def query(self, shape: Sequence[int], dtype: np.dtype[Any], padded: bool = False) -> Query:
        if padded:
            raise TypeError("approximate top-k takes no sparse array or groups; exact top-k does")
        if math.isnan(n := shape[-1]):
            raise ValueError(
                "approximate top-k needs the row length, which is unknown; "
                "call compute_chunk_sizes() on the array first"
            )
        k, rank = checks.count(self.k, n), len(shape) - self.mapped_axes
        options = self.aggregate_to_topk, self.reduction_input_size_override, self.seed
        windows = windows_for(n, rank, k, self.recall_target, *options)
        order = order_for(dtype, self.largest, self.nan)
        if not self.aggregate_to_topk:
            return Query(order, None, windows=windows)
        # With a window for every entry, the answer is the exact one.
        return Query(order, k, windows=windows if windows.count < n else None)


class Normalised(NamedTuple):
    k: int
    temperature: float
    index_dtype: str

    def query(self, shape: Sequence[int], dtype: np.dtype[Any], padded: bool = False) -> Query:
        if padded:
            raise TypeError("logits must be dense, but got a sparse array")
        softmax.result_dtype(dtype)
        query = Exact(self.k, True, True, "last", False, self.index_dtype).query(shape, dtype)
        return query._replace(temperature=softmax.check_temperature(self.temperature))


Request: TypeAlias = Exact | Approximate | Normalised


def exact(
    k: Any,
    largest: Any,
    sorted: Any,
    nan: Any,
    by_magnitude: Any = False,
    index_dtype: Any = "int64",
) -> Exact:
    """Makes the types plain, since 2.0 must not find the call that was cached for 2."""
    are_flags = type(largest) is bool and type(sorted) is bool and type(by_magnitude) is bool
    if type(k) is int and are_flags and type(nan) is str and type(index_dtype) is str:
        return Exact(k, largest, sorted, nan, by_magnitude, index_dtype)
    check_nan_rule(nan)
    flags = checks.flag("largest", largest), checks.flag("sorted", sorted)
    by_magnitude = checks.flag("by_magnitude", by_magnitude)
    return Exact(_size("k", k), *flags, str(nan), by_magnitude, checks.index_name(index_dtype))


def approximate(
    k: Any, largest: Any, nan: Any, recall_target: Any, aggregate: Any, override: Any, seed: Any
) -> Approximate:
    k, largest, _, nan, *_ = exact(k, largest, True, nan)
    if type(recall_target) is not float:
        check_recall_target(recall_target)
    return Approximate(
        k, largest, nan, float(recall_target), checks.flag("aggregate_to_topk", aggregate),
        _size("reduction_input_size_override", override), checks.integer("seed", seed, minimum=0),
    )  # fmt: skip


def normalised(k: Any, temperature: Any, index_dtype: Any) -> Normalised:
    if type(temperature) is not float:
        temperature = softmax.check_temperature(temperature)
    return Normalised(_size("k", k), temperature, checks.index_name(index_dtype))


def _size(name: str, value: Any) -> Any:
    """An integer. One that `torch.export` keeps symbolic would be fixed by a closer look."""
    return value if type(value).__name__ == "SymInt" else checks.integer(name, value)
