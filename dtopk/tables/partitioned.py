"""The best rows of a Dask DataFrame. Each partition is read once, and pruned before rows move."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dtopk.core import checks, config
from dtopk.core.categories import with_known_categories
from dtopk.tables.ranking import RowQuery

_SAMPLES_PER_PARTITION = 256
_ROW_BITS = 40  # of a position, below those of its partition


def best_of(table: Any, query: RowQuery) -> Any:
    query.best_of(table._meta)  # checks the columns
    named = [name for name in (query.by, *query.keys) if table.dtypes[name] == "category"]
    table = with_known_categories(table, named)
    if query.keys and table.npartitions > 1:
        return _in_groups(table, query)
    best = _mapped(table, query.best_of, meta=table._meta)
    width = checks.integer("split_every", config.get("split-every"), minimum=2)
    while best.npartitions > 1:  # neighbours are joined in order, so ties stay as they were
        best = best.repartition(npartitions=-(-best.npartitions // width))
        best = _mapped(best, query.best_of, meta=table._meta)
    return best


def _in_groups(table: Any, query: RowQuery) -> Any:
    """A shuffle by hash finds the winners, and one by ranges of keys puts them in order.

    The ranges are known only once all rows have been seen. In this order, only the winners wait
    for that in memory.
    """
    count, names = table.npartitions, list(table.columns)
    by, *keys = (str(names.index(name)) for name in (query.by, *query.keys))
    own, meta = query._replace(by=by, keys=keys), _packed(table._meta, query)
    pruned = _mapped(table, _packed, query, meta=meta)
    winners = _mapped(pruned.shuffle(keys, ignore_index=True), _merged, own, meta=meta)

    samples = _mapped(winners, _sample, _SAMPLES_PER_PARTITION, meta=meta)
    splitters = _mapped(samples.repartition(npartitions=1), _splitters, own, count, meta=meta)
    ranged = _mapped(winners, _with_range, splitters, own, meta=meta.assign(range=0))
    # Unlike `sort_values`, this places rows without computing the table beforehand.
    placed = ranged.set_index("range", divisions=list(range(count + 1)))
    unpack = partial(_unpacked, own, table._meta.columns, list(table._meta.index.names))
    return _mapped(placed, unpack, meta=table._meta)


def _mapped(table: Any, function: Any, *arguments: Any, **options: Any) -> Any:
    return table.map_partitions(
        function, *arguments, enforce_metadata=False, clear_divisions=True, **options
    )


def _packed(part: Any, query: RowQuery, partition_info: Any = None) -> Any:
    """The best rows, with their labels and their order in columns, which a shuffle would lose.

    The table's own columns are named by their numbers, since a shuffle refuses some names.
    """
    best = query.best_of(part)
    index, first = best.index, (partition_info or {}).get("number", 0) << _ROW_BITS
    labels = {f"label {n}": index.get_level_values(n) for n in range(index.nlevels)}
    best = best.set_axis(list(map(str, range(best.shape[1]))), axis=1).reset_index(drop=True)
    return best.assign(**labels, position=first + np.arange(len(best)))


def _merged(part: Any, query: RowQuery) -> Any:
    return query.best_of(part.sort_values("position"))


def _sample(part: Any, size: int) -> Any:
    """Rows at even steps, the first of which is the first row."""
    return part.iloc[:: -(-len(part) // size) or 1].copy()


def _splitters(samples: Any, query: RowQuery, count: int) -> Any:
    """A row with the least key of each range but the first. None of those ranges is empty."""
    groups = query._replace(k=1).best_of(samples)
    return _sample(groups, count).iloc[1:]


def _with_range(part: Any, splitters: Any, query: RowQuery) -> Any:
    keys = list(dict.fromkeys(query.keys))
    filled = [rows[keys] for rows in (splitters, part) if len(rows)] or [part[keys]]
    groups, _ = query.groups_of(pd.concat(filled))
    starts, own = np.split(groups, [len(splitters)])
    return part.assign(range=starts.searchsorted(own, "right"))


def _unpacked(query: RowQuery, names: Any, levels: list[Any], part: Any) -> Any:
    best, width = _merged(part, query), len(names)
    labels = best.iloc[:, width : width + len(levels)]
    index = pd.MultiIndex.from_frame(labels) if len(levels) > 1 else pd.Index(labels.iloc[:, 0])
    return best.iloc[:, :width].set_axis(names, axis=1).set_axis(index.set_names(levels))
