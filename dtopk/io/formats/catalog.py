"""What a file holds, which of its arrays is meant, and which others label that one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dtopk.arrays import Array
from dtopk.io.sources.decoding import text
from dtopk.io.sources.source import Source

# The attributes by which the CF conventions name the variables that serve another.
_HELPERS = (
    "ancillary_variables",
    "bounds",
    "cell_measures",
    "climatology",
    "formula_terms",
    "grid_mapping",
)


class ArrayInfo(NamedTuple):
    """An array in a file, before decoding."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dims: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = {}
    load: Callable[[], Array] | None = None  # works while the file is open


class Coordinate(NamedTuple):
    """As it is stored, and as xarray takes a variable."""

    dims: tuple[str, ...]
    data: Array
    attrs: Mapping[str, Any]


@dataclass(frozen=True)
class Shard:
    """A source with what its file says about it, which workers have no need of."""

    source: Source
    dims: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    coords: Mapping[str, Coordinate] = field(default_factory=dict)
    file_attrs: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None  # where the key does not give it
    text: Array | None = None  # all of it, where the lookup takes text
    opener: Callable[..., "Shard"] | None = None  # opens another `key` of the same file


class Lookup(NamedTuple):
    key: str | None
    labelled: bool  # whether to read the coordinates
    size: int  # of the file
    format: str | None  # as the user or the file's ending names it
    with_text: bool = False  # whether the array is to be kept, not ranked, and so may be text
    ndim: int | None = None  # that of the array to prefer where no key is given

    def text_of(self, entry: ArrayInfo) -> Array | None:
        is_wanted = self.with_text and entry.dtype.kind in "OSTU" and len(entry.shape) <= 2
        return entry.load() if is_wanted and entry.load else None


def choose(key: str | None, entries: Mapping[str, ArrayInfo], ndim: int | None = None) -> str:
    """`key`, or else the only data variable. Scalars, coordinates, bounds and text are none."""
    if not entries:
        raise ValueError("it holds no arrays")
    if key is not None and key.strip("/") in entries:
        return key.strip("/")
    coordinates, helpers = _named(entries, "coordinates"), _named(entries, *_HELPERS)
    tests: list[Callable[[str, ArrayInfo], bool]] = [
        lambda name, entry: bool(entry.shape),
        lambda name, entry: entry.dims != (name,) and name not in coordinates,
        lambda name, entry: entry.dtype.kind not in "OSTU",
        lambda name, entry: name not in helpers and not name.endswith(("_bnds", "_bounds")),
        lambda name, entry: key is not None or len(entry.shape) == ndim,
    ]
    likely = list(entries)
    for test in tests:
        likely = [name for name in likely if test(base_name(name), entries[name])] or likely
    if key is None and len(likely) == 1:
        return likely[0]
    problem = "it holds several arrays" if key is None else f"it has no array {key!r}"
    raise ValueError(f"{problem}; choose a key from: {', '.join(sorted(likely))}")


def refuse_key(key: str | None) -> None:
    if key is not None:
        raise ValueError(f"it is one array without a name, so it has no array or column {key!r}")


def coordinates_of(
    name: str, entries: Mapping[str, ArrayInfo], file_attrs: Mapping[str, Any]
) -> dict[str, Coordinate]:
    """Those of `entries` that xarray would attach to the variable `name`."""
    named = _named(entries, "coordinates") | set(text(file_attrs, "coordinates").split())
    own, found = set(entries[name].dims or ()), {}
    for other, entry in entries.items():
        dims = entry.dims if entry.shape else ()
        if dims is None or entry.load is None or other == name:
            continue
        # The last axis of netCDF's characters runs through the letters of each label.
        along = dims[:-1] if entry.dtype == "S1" and not own.issuperset(dims) else dims
        if own.issuperset(along) and (along == (other,) or other in named):
            found[other] = Coordinate(dims, entry.load(), entry.attrs)
    return found


def base_name(key: str) -> str:
    return key.rstrip("/").rpartition("/")[2]


def _named(entries: Mapping[str, ArrayInfo], *attributes: str) -> set[str]:
    words = (text(entry.attrs, name).split() for entry in entries.values() for name in attributes)
    return {base_name(word.rstrip(":")) for some in words for word in some}
