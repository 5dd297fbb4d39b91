"""Hive's partitions: a column that a table keeps in the names of its folders, as in `year=2020`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from dtopk.arrays import Array
from dtopk.core.arrow import to_arrow

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # "007" is text, since a number would lose its zeros


@dataclass(frozen=True)
class PartitionColumn:
    entries: Any  # an Arrow array with one for each file
    lengths: Sequence[int]  # the rows of each file
    axis = 0

    @classmethod
    def of(cls, paths: Sequence[str], lengths: Sequence[int], name: str) -> Self | None:
        """None unless every path has a folder for `name`."""
        folders = [_folders_of(path) for path in paths]
        if not all(name in own for own in folders):
            return None
        words = [None if own[name] == _NULL else own[name] for own in folders]
        entries = pa.array(words, pa.string())
        are_integers = all(word is None or _INTEGER.fullmatch(word) for word in words)
        return cls(entries.cast(pa.int64()) if are_integers else entries, lengths)

    @property
    def is_nullable(self) -> bool:
        return bool(self.entries.null_count)

    @property
    def attributes(self) -> Mapping[str, Any]:
        return {}

    def read(self) -> Any:
        files = np.arange(len(self.lengths), dtype=np.int32).repeat(self.lengths)
        return pa.chunked_array([pa.DictionaryArray.from_arrays(to_arrow(files), self.entries)])

    def take(self, positions: Array) -> Any:
        files = np.cumsum(self.lengths).searchsorted(positions, "right")
        return pa.chunked_array([self.entries.take(to_arrow(files))])


def _folders_of(path: str) -> dict[str, str]:
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(name): unquote(entry) for name, entry in pairs}
