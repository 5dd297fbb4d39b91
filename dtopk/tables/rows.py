"""`top_rows`, for every kind of table."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar, cast

from dtopk.core import checks
from dtopk.core.containers import class_names
from dtopk.cpu.loading import load
from dtopk.tables.ranking import RowQuery

Table = TypeVar("Table")


def top_rows(
    table: Table,
    k: int,
    by: Hashable,
    *,
    groupby: Hashable | Sequence[Hashable] | None = None,
    largest: bool = True,
) -> Table:
    """Returns the `k` best rows of a table, or of each group, as a table of the same type.

    Args:
        table: A pandas DataFrame, a Dask DataFrame or an Arrow table.
        k: How many rows to keep. A smaller table or group is kept whole.
        by: The column to rank: numbers, decimals, dates, periods, durations or ordered categories.
        groupby: A column's name, or a list of names.
        largest: False selects the smallest entries.

    Raises:
        TypeError: `table` is no such table, or a column cannot be ranked or grouped by.
        ValueError: A column does not exist, or `k` is negative.

    Example:
        >>> import pandas as pd, dtopk
        >>> sales = pd.DataFrame({"shop": ["b", "a", "b"], "price": [4, 2, 9]})
        >>> dtopk.top_rows(sales, 1, "price", groupby="shop")
          shop  price
        1    a      2
        2    b      9
    """
    kinds = class_names(cast(Any, table).__class__)
    if not {"pandas.DataFrame", "dask.DataFrame", "pyarrow.Table"}.intersection(kinds):
        raise TypeError(
            f"table must be a pandas or Dask DataFrame or an Arrow table, got a {kinds[0]}"
        )
    query = RowQuery(checks.count(k), by, _keys(table, groupby), checks.flag("largest", largest))
    if "dask.DataFrame" in kinds:
        return cast(Table, load("dtopk.tables.partitioned").best_of(table, query))
    return cast(Table, query.best_of(table))


def _keys(table: Any, groupby: Any) -> list[Hashable]:
    """A tuple is several names, unless a column has it for its own."""
    if isinstance(groupby, tuple) and groupby in getattr(table, "column_names", table.columns):
        return [groupby]
    if isinstance(groupby, list | tuple):
        return list(groupby)
    return [] if groupby is None else [groupby]
