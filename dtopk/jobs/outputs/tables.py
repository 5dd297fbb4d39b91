"""A result with a line for each entry: as CSV, as Parquet, and to be printed."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dtopk.arrays import Array, is_masked
from dtopk.core.arrow import take, to_arrow
from dtopk.jobs.outputs.contents import Column, Contents, row_numbers
from dtopk.jobs.spec import Result

_TEXT_LINES_AT_ONCE = 1 << 16  # as text they take twenty times the memory
_LINES_IN_A_ROW_GROUP = 1 << 18
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def head(contents: Contents, result: Result, rows: int, ranks: int) -> list[Sequence[str]]:
    """The names of the columns, and then the first `ranks` lines of the first `rows` rows."""
    columns, shape = contents.columns(result, as_text=True), result[0].shape
    shown = _lines(contents, result) & (row_numbers(contents.spec, shape) < rows)
    if contents.spec.answer:
        shown &= np.arange(shape[-1]) < ranks
    return [list(columns), *_text_lines(columns, shown)]


def write_csv(path: Path, contents: Contents, result: Result) -> None:
    columns = contents.columns(result, as_text=True)
    names = [name if name.isidentifier() else _as_text_cell(name) for name in columns]
    columns |= {
        name: column._replace(labels=np.array([*map(_as_text_cell, column.labels)], object))
        for name, column in columns.items()
        if column.labels is not None and column.labels.dtype == object
    }
    with path.open("w", encoding="utf-8", newline="") as file:
        print(*names, sep=",", file=file)
        lines = _text_lines(columns, _lines(contents, result))
        file.writelines(f"{','.join(line)}\n" for line in lines)


def write_parquet(path: Path, contents: Contents, result: Result) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def arrow(array: Array, absent: Array = None) -> Any:
        return to_arrow(widened(array), absent)

    columns = contents.columns(result, as_text=False)
    labels = [
        arrow(c.labels) if isinstance(c.labels, np.ndarray) else c.labels for c in columns.values()
    ]

    def table(piece: Sequence[tuple[Array, Array]]) -> Any:
        arrays = [
            arrow(*cells) if known is None else take(known, *cells)
            for cells, known in zip(piece, labels, strict=True)
        ]
        return pa.Table.from_arrays(arrays, list(columns))

    schema = table(
        [(np.empty(0, c.entries.dtype), np.empty(0, bool)) for c in columns.values()]
    ).schema
    with pq.ParquetWriter(path, schema) as writer:
        for piece in _pieces(columns, _lines(contents, result), _LINES_IN_A_ROW_GROUP):
            writer.write_table(table(piece))


def widened(array: Array) -> Array:
    """`array` in a dtype that holds it exactly, and that netCDF and Parquet have."""
    if array.dtype.name in ("float16", "bfloat16"):
        return array.astype(np.float32)
    if array.dtype.kind in "mM":
        return array.astype(np.promote_types(array.dtype, f"{array.dtype.kind}8[s]"))
    return array


def _lines(contents: Contents, result: Result) -> Array:
    """Which entries of a result get a line: all but padding."""
    kept = np.ones(result[0].shape, bool)
    for output, array in zip(contents.spec.outputs, result, strict=True):
        if output.is_position:
            kept &= array >= 0
    return kept


def _pieces(
    columns: Mapping[str, Column], shown: Array, size: int
) -> Iterator[list[tuple[Array, Array]]]:
    """The entries of each column and which of them are missing, some lines at a time."""
    shown = np.atleast_1d(shown)
    arrays = [
        (np.asarray(c.entries), c.entries.mask if is_masked(c.entries) else False)
        for c in columns.values()
    ]
    for start in range(0, shown.size, size):
        at = np.unravel_index(start + np.flatnonzero(shown.flat[start : start + size]), shown.shape)
        yield [
            (np.broadcast_to(entries, shown.shape)[at], np.broadcast_to(absent, shown.shape)[at])
            for entries, absent in arrays
        ]


def _text_lines(columns: Mapping[str, Column], shown: Array) -> Iterator[tuple[str, ...]]:
    """A number's text is the shortest that reads back the same."""
    labels = [c.labels if c.labels is None else _text(c.labels) for c in columns.values()]
    for piece in _pieces(columns, shown, _TEXT_LINES_AT_ONCE):
        cells = (
            np.where(absent, "", _text(entries) if texts is None else texts[entries]).tolist()
            for (entries, absent), texts in zip(piece, labels, strict=True)
        )
        yield from zip(*cells, strict=True)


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
