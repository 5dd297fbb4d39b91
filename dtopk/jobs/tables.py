"""A result with a line for each winner: as CSV, as Parquet, and to be printed."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array

_TEXT_LINES_AT_ONCE = 1 << 16  # as text they take twenty times the memory
_LINES_IN_A_ROW_GROUP = 1 << 20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Column(NamedTuple):
    """`entries` broadcast to the result. With `labels` they are places in those, or -1 for none."""

    entries: Array
    labels: Array | None = None


def text_lines(columns: Mapping[str, Column], indices: Array) -> Iterator[tuple[str, ...]]:
    """A number's text is the shortest that reads back the same."""
    labels = [c.labels if c.labels is None else _text(c.labels) for c in columns.values()]
    for piece in _pieces(columns, indices, _TEXT_LINES_AT_ONCE):
        cells = (
            _text(entries) if texts is None else np.where(entries < 0, "", texts[entries])
            for entries, texts in zip(piece, labels, strict=True)
        )
        yield from zip(*(column.tolist() for column in cells), strict=True)


def write_csv(path: Path, columns: Mapping[str, Column], indices: Array) -> None:
    names = [name if name.isidentifier() else _as_text_cell(name) for name in columns]
    quoted = {
        name: column._replace(labels=np.array([*map(_as_text_cell, column.labels)], object))
        for name, column in columns.items()
        if column.labels is not None and column.labels.dtype == object
    }
    with path.open("w", encoding="utf-8", newline="") as file:
        print(*names, sep=",", file=file)
        file.writelines(
            f"{','.join(line)}\n" for line in text_lines({**columns, **quoted}, indices)
        )


def write_parquet(path: Path, columns: Mapping[str, Column], indices: Array) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def arrow(array: Array) -> Any:
        return pa.array(widened(array), pa.string() if array.dtype == object else None)

    labels = [c.labels if c.labels is None else arrow(c.labels) for c in columns.values()]

    def table(piece: list[Array]) -> Any:
        arrays = [
            arrow(entries) if known is None else known.take(pa.array(entries, mask=entries < 0))
            for entries, known in zip(piece, labels, strict=True)
        ]
        return pa.table(arrays, list(columns))

    schema = table([np.empty(0, column.entries.dtype) for column in columns.values()]).schema
    with pq.ParquetWriter(path, schema) as writer:
        for piece in _pieces(columns, indices, _LINES_IN_A_ROW_GROUP):
            writer.write_table(table(piece))


def widened(array: Array) -> Array:
    """`array` in a dtype that holds it exactly, and that netCDF and Parquet have."""
    if array.dtype.name in ("float16", "bfloat16"):
        return array.astype(np.float32)
    if array.dtype.kind in "mM":
        return array.astype(np.promote_types(array.dtype, f"{array.dtype.kind}8[s]"))
    return array


def _pieces(columns: Mapping[str, Column], indices: Array, size: int) -> Iterator[list[Array]]:
    """The entries of each column, some lines at a time, without those of padding."""
    for start in range(0, indices.size, size):
        lines = start + np.flatnonzero(indices.flat[start : start + size] >= 0)
        at = np.unravel_index(lines, indices.shape)
        yield [np.broadcast_to(column.entries, indices.shape)[at] for column in columns.values()]


def _text(array: Array) -> Array:
    if array.dtype == object:
        return array
    if array.dtype.kind == "m":
        return np.array([str(duration) for duration in array], str)  # a cast cuts the unit short
    return (widened(array) if array.dtype.name == "bfloat16" else array).astype(str)


def _as_text_cell(text: str) -> str:
    """Quoted, and with an apostrophe where a spreadsheet would otherwise run it as a formula."""
    if text.startswith(_FORMULA_STARTS) or text.lstrip().startswith(_FORMULA_STARTS):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"'
