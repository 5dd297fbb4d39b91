"""The best rows of a table in memory. Its library takes the rows, and dtopk ranks one column."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtopk.api import topk
from dtopk.arrays import Array
from dtopk.core.categories import rankable
from dtopk.core.containers import in_memory, masked
from dtopk.core.order import is_supported
from dtopk.cpu.loading import load
from dtopk.groups import group_topk
from dtopk.tables.keys import encode, encode_together, is_arrow

# A table of k places for each group may have this many for each row. Past it most would be empty.
_MOST_PLACES_PER_ROW = 4
# As pandas infers them. It reads Parquet's decimals and days as objects.
_ORDERED_OBJECTS = {"decimal", "date", "period", "empty"}


class RowQuery(NamedTuple):
    k: int
    by: Hashable
    keys: Sequence[Hashable]
    largest: bool

    def best_of(self, table: Any) -> Any:
        scores = _scores(_column(table, self.by), self.by)
        if not self.keys:
            return table.take(self._ranked(scores, self.k))
        return table.take(self._ranked_in_groups(scores, *self.groups_of(table)))

    def groups_of(self, table: Any) -> tuple[Array, int]:
        """The group of each row, numbered in the order of the keys, and a bound on the numbers."""
        return encode_together([encode(_column(table, key), key).numbers for key in self.keys])

    def _ranked(self, scores: Array, k: int) -> Array:
        return topk(scores, min(k, len(scores)), largest=self.largest).indices

    def _ranked_in_groups(self, scores: Array, groups: Array, count: int) -> Array:
        k = min(self.k, len(scores))
        if count * k <= _MOST_PLACES_PER_ROW * len(scores):
            best = group_topk(scores, k, groups, num_groups=count, largest=self.largest).indices
            return best[best >= 0]
        best = self._ranked(scores, len(scores))
        best = best[topk(groups[best], len(best), largest=False).indices]
        groups = groups[best]
        return best[(groups >= 0) & (np.arange(len(best)) - groups.searchsorted(groups) < k)]


def _column(table: Any, name: Any) -> Any:
    if not isinstance(name, Hashable):
        raise TypeError(f"a column must be given by its name, got a {type(name).__name__}")
    names = table.column_names if is_arrow(table) else list(table.columns)
    if (count := names.count(name)) != 1:
        problem = "several columns" if count else "no column"
        raise ValueError(f"the table has {problem} {name!r}; it has {', '.join(map(str, names))}")
    return table[name] if is_arrow(table) else table.iloc[:, names.index(name)]


def _scores(column: Any, name: Hashable) -> Array:
    """An array that ranks as `column` does."""
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = column.array.__arrow_array__()
    kind = column.type if is_arrow(column) else column.dtype
    if _is_ranked_by_sorting(column, kind):
        numbers = encode(column, name).numbers
        return masked(numbers, numbers < 0)
    if not is_supported(_as_array(column[:0]).dtype):
        raise TypeError(
            f"cannot rank the column {name!r} of type {kind}: it must hold numbers, dates, "
            "durations or ordered categories"
        )
    scores = _as_array(column)
    # In a table 0 and -0 are equal, whereas `topk` tells them apart.
    return scores + 0 if scores.dtype.kind == "f" else scores


def _is_ranked_by_sorting(column: Any, kind: Any) -> bool:
    """Whether it has an order, but no NumPy array that has it too."""
    if getattr(kind, "ordered", False) or hasattr(kind, "precision"):  # the second of decimals
        return True
    if is_arrow(column):
        return False
    if kind == np.dtype(object):  # a partition may have no entry that tells its type
        column = column.dropna()
    return load("pandas").api.types.infer_dtype(column) in _ORDERED_OBJECTS


def _as_array(column: Any) -> Array:
    return in_memory(rankable(column)[0])
