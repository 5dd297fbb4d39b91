"""Opens the columns of `--keep` and `--queries-keep`, and adds them to a job's contents."""

from collections.abc import Sequence

from dtopk.io.columns import open_column
from dtopk.io.formats.catalog import base_name
from dtopk.io.inputs import Input
from dtopk.jobs.outputs.contents import Contents
from dtopk.jobs.outputs.kept import Keeping, Kept


def keeping(contents: Contents, data: Input, names: Sequence[str]) -> Contents:
    columns = [(name, open_column(data, name, contents.spec.reduction.axes)) for name in names]
    kept = [(name_of(data, name), Kept(column, column.axis)) for name, column in columns]
    return Keeping(contents, kept) if kept else contents


def keeping_ids(contents: Contents, base: Sequence[str], queries: Sequence[str]) -> Contents:
    """For a search, whose first axis runs through the queries and whose second through the base."""
    kept = []
    for axis, names in enumerate([queries, base]):
        data = contents.spec.inputs[axis]
        for name in names:
            if (column := open_column(data, name, [0])).axis:
                raise ValueError(f"{name!r} of {data.path} must have one entry for each vector")
            kept.append((name_of(data, name), Kept(column, axis)))
    return Keeping(contents, kept) if kept else contents


def name_of(data: Input, key: str) -> str:
    """A variable in a group goes by the last part of its path."""
    return key if data.shards[0].is_table else base_name(key)
