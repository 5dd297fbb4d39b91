"""Checks, before any work, that an output can be written where the user asked for it."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from dtopk.io.inputs import Input
from dtopk.io.storage.paths import is_url
from dtopk.io.storage.redaction import redacted
from dtopk.jobs.stores.replacement import check_replaceable


def check_path(path: Path, name: str, inputs: Iterable[Input]) -> None:
    """Raises an error unless `path` can be written without harm to any input or other file."""
    around = {_identity(place) for place in (path, *path.parents)} - {None}
    for data in inputs:
        holders = data.local_paths()
        folders = {
            folder for parent in {h.parent for h in holders} for folder in (parent, *parent.parents)
        }
        holds_input = path.exists() and _identity(path) in map(_identity, folders)
        if holds_input or not around.isdisjoint(map(_identity, holders)):
            raise ValueError(f"cannot write {name}: that would overwrite the input {data.path}")
    check_replaceable(path, name)
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"cannot write {name}: {path.parent}: {error.strerror}") from error


def check_url(url: str, inputs: Iterable[Input]) -> None:
    def folder(name: str) -> str:
        return redacted(name).rpartition("::")[2].partition("://")[2].rstrip("/") + "/"

    for data in inputs:
        for read in (folder(source.path) for source in data.shards if is_url(source.path)):
            if read.startswith(folder(url)) or folder(url).startswith(read):
                raise ValueError(f"cannot write {url}: that would overwrite the input {data.path}")


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
