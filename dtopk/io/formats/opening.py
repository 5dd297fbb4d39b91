"""Finds the array in a file of any format that we read, from its metadata alone."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from dtopk.core.order import is_supported
from dtopk.io.formats.catalog import Lookup, Shard
from dtopk.io.storage.endings import VECTOR_FORMATS, format_by_ending, zarr_metadata
from dtopk.io.storage.errors import blaming
from dtopk.io.storage.paths import Place
from dtopk.io.storage.versions import version_of

_TABLES_AS_TEXT = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_SIGNATURES = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
    b"PK\x05\x06": "npz",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"CDF\x01": "netcdf3",
    b"CDF\x02": "netcdf3",
    b"CDF\x05": "netcdf3",
    b"PAR1": "parquet",
}


def open_shard(
    path: str | os.PathLike[str],
    key: str | None = None,
    format: str | None = None,
    labelled: bool = False,
    options: Mapping[str, Any] | None = None,
    with_text: bool = False,
    ndim: int | None = None,
) -> Shard:
    """Describes the array at `path`, or raises an error that names the file and the cause."""
    with blaming(path := os.fspath(path)):
        place, named = Place.of(path, options), format or format_by_ending(path)
        size = _size(place, named)
        lookup = Lookup(key, labelled, size or 0, named, with_text, ndim)
        if size is None:
            if format not in (None, "zarr"):
                raise IsADirectoryError(f"it is a folder, not a {format} file")
            module = "zarr"
        elif named in VECTOR_FORMATS and (format or not _by_signature(place.read(0, 8))):
            module = "vectors"
        else:
            module = _module_for(place, size, named, format)
        shard: Shard = import_module(f"{__package__}.{module}").open_shard(place, lookup)
        if shard.text is None and not is_supported(dtype := shard.source.dtype):
            kind = "text" if dtype.kind in "UST" else "values"
            raise ValueError(f"it holds {kind} of dtype {dtype}, which cannot be ranked")
        if not shard.source.shape:
            raise ValueError("it holds a single number, not an array")
        files = shard.source.holders()
        if size is None:
            files = [zarr_metadata(folder) or zarr_metadata(place) or folder for folder in files]
        versions = tuple((file, version_of(file)) for file in files)
    opener = partial(open_shard, path, format=format, options=options)
    return replace(shard, source=replace(shard.source, versions=versions), opener=opener)


def _size(place: Place, named: str | None) -> int | None:
    # A web server knows no folders, or lists them as a page.
    if place.is_remote and named in (None, "zarr") and zarr_metadata(place):
        return None
    try:
        return place.size()
    except FileNotFoundError as error:
        if place.is_remote and named == "zarr":
            raise FileNotFoundError("there is no Zarr array or group there") from error
        reason = f" ({error.__cause__})" if error.__cause__ else ""
        raise FileNotFoundError(f"there is no such file or Zarr store{reason}") from error


def _by_signature(start: bytes) -> str | None:
    return next((name for mark, name in _SIGNATURES.items() if start.startswith(mark)), None)


def _module_for(place: Place, size: int, named: str | None, format: str | None) -> str:
    """The contents decide. The name only helps to say what is wrong with them."""
    if not size:
        raise ValueError("it is empty: it may have been truncated")
    start = place.read(0, min(size, 9))
    found = _by_signature(start)
    if not found and start[8:] == b"{" and not any(start[5:8]):
        found = "safetensors"
    # HDF5 may follow a block of the user's own, as in MATLAB's files.
    offsets = (1 << power for power in range(9, size.bit_length()) if (1 << power) + 8 <= size)
    if not found and any(_by_signature(place.read(at, at + 8)) == "hdf5" for at in offsets):
        found = "hdf5"
    if found:
        allowed = {"netcdf3": ["netcdf"], "hdf5": ["hdf5", "netcdf"]}.get(found, [found])
        if format and format not in allowed:
            raise ValueError(f"it is {allowed[0]}, not {format}")
        return found
    if str(place).partition("?")[0].lower().endswith(_TABLES_AS_TEXT):
        raise ValueError(
            "CSV and other text is not read; convert it to Parquet, as with "
            "pandas.read_csv('table.csv').to_parquet('table.parquet'), and name a column with --key"
        )
    if size < 9 and (named or any(mark.startswith(start) for mark in _SIGNATURES)):
        raise ValueError(f"it is truncated: it has only {size} bytes")
    raise ValueError(
        "it is not .npy, .npz, Zarr, HDF5, netCDF, Parquet or safetensors (text and pickles are "
        "not read; vectors such as .fvecs and .fbin go by their ending or by --format)"
    )
