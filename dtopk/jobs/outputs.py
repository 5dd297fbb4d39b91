"""What all outputs share, and the two that are written whole: `.npz` and `.csv`."""

import csv
import math
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from dtopk.arrays import Array, TopK
from dtopk.io.formats import is_url
from dtopk.io.sources import BFLOAT16, Source
from dtopk.jobs.replacing import check_replaceable, link_targets

COLUMNS = ("row", "rank", "index", "value")
_ENTRIES_AT_ONCE = 1 << 16  # as text they take twenty times the memory


def checked_output(name: str, inputs: Sequence[Source]) -> Path:
    """The absolute path of an output that can be written without harm to any input."""
    if is_url(name):
        raise ValueError(f"cannot write {name}: an output must be a path, not a URL")
    if Path(name).suffix.lower() not in (".zarr", ".npz", ".csv"):
        raise ValueError(f"cannot write {name}: an output must end in .zarr, .npz or .csv")
    path = Path(name).expanduser().resolve()
    for source in inputs:
        read = [*filter(None, [_local_path(source)]), *holders(source)]
        read += [target for place in holders(source) for target in link_targets(place)]
        if any(_is_in(place, path) or _is_in(path, place) for place in read):
            raise ValueError(f"cannot write {name}: that would overwrite the input {source.path}")
    check_replaceable(path, name)
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"cannot write {name}: {path.parent}: {error.strerror}") from error
    return path


def holders(source: Source) -> list[Path]:
    """The files and folders on this file system that hold a source's data, past any links."""
    if (path := _local_path(source)) is None:
        return []
    own = path / (source.key or "").strip("/") if path.is_dir() else path
    return [own.resolve(), *map(Path, source.linked)]


def _local_path(source: Source) -> Path | None:
    """Where a source lies on this file system, if it does."""
    if not is_url(source.path):
        return Path(source.path)
    from fsspec.core import url_to_fs

    filesystem, path = url_to_fs(source.path.rpartition("::")[2])
    return Path(path).resolve() if "file" in filesystem.protocol else None


def _is_in(path: Path, folder: Path) -> bool:
    return folder.exists() and any(p.exists() and p.samefile(folder) for p in (path, *path.parents))


def draft_of(path: Path) -> Path:
    """A name beside `path`, from which a rename makes it appear all at once."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_npz(path: Path, result: TopK) -> None:
    with _atomically(path, "wb") as file:
        np.savez(file, values=result.values, indices=result.indices)


def write_csv(path: Path, result: TopK, axis: int) -> None:
    with _atomically(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        writer.writerows(entries(*(as_rows(array, axis) for array in result)))


def as_rows(array: Array, axis: int) -> Array:
    """One row for each position in the batch, in C order."""
    *batch, k = (array := np.moveaxis(array, axis, -1)).shape
    return array.reshape(math.prod(batch), k)


def entries(values: Array, indices: Array) -> Iterator[tuple[int, int, int, str]]:
    """The `COLUMNS` of 2-D results. A value's text is the shortest that reads back the same."""
    for start in range(0, values.size, _ENTRIES_AT_ONCE):
        rows, ranks = divmod(
            np.arange(start, min(start + _ENTRIES_AT_ONCE, values.size)), values.shape[1]
        )
        some = values[rows, ranks]
        text = (some.astype(np.float32) if some.dtype == BFLOAT16 else some).astype(str)
        columns = (rows, ranks, indices[rows, ranks], text)
        yield from zip(*(column.tolist() for column in columns), strict=True)


@contextmanager
def _atomically(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    draft = draft_of(path)
    try:
        with draft.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
