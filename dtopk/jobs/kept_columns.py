"""Opens the columns of `--keep` and `--queries-keep`, and adds them to a job's contents."""

import re
from collections.abc import Iterator, Sequence

from dtopk.io.columns import SideColumn, open_column
from dtopk.io.formats.catalog import base_name
from dtopk.io.inputs import Input
from dtopk.jobs.outputs.contents import Contents
from dtopk.jobs.outputs.kept import Keeping, Kept


def keeping(contents: Contents, data: Input, words: Sequence[str]) -> Contents:
    columns = _opened(data, words, contents.spec.reduction.axes)
    kept = [(name, Kept(column, column.axis)) for name, column in columns]
    return Keeping(contents, kept) if kept else contents


def keeping_ids(contents: Contents, base: Sequence[str], queries: Sequence[str]) -> Contents:
    """For a search, whose first axis runs through the queries and whose second through the base."""
    kept = []
    for axis, words in enumerate([queries, base]):
        data = contents.spec.inputs[axis]
        for name, column in _opened(data, words, [0]):
            if column.axis:
                raise ValueError(f"{name!r} of {data.path} must have one entry for each vector")
            kept.append((name, Kept(column, axis)))
    return Keeping(contents, kept) if kept else contents


def _opened(
    data: Input, words: Sequence[str], axes: Sequence[int]
) -> Iterator[tuple[str, SideColumn]]:
    """Each column, after its name in the output. A word is `NAME`, or `NEW=NAME` to rename it."""
    for word in words:
        renaming = re.fullmatch(r"(\w+)=(.+)", word)
        name, key = renaming.groups() if renaming else (name_of(data, word), word)
        yield name, open_column(data, key, axes)


def name_of(data: Input, key: str) -> str:
    """A variable in a group goes by the last part of its path."""
    return key if data.shards[0].is_table else base_name(key)
