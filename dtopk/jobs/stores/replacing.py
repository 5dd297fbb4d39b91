"""Replacing what is at an output's path: a file, an empty folder or a Zarr store, and no more."""

import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

_ARRAY = {"zarr.json", ".zarray"}
_METADATA = _ARRAY | {".zgroup", ".zattrs", ".zmetadata"}
# Below an array: a chunk, or the draft of one that Zarr was killed in writing.
_CHUNK = re.compile(r"(c|(c[./])?\d+([./]\d+)*)(\.\w+\.partial)?")
_OURS = re.compile(r"finished-\w{8}/([\d.]+|begun)|(.*/)?zarr\.\w+\.partial")


def draft_of(path: Path) -> Path:
    """A name beside `path`, from which a rename makes it appear all at once."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def drafts_of(path: Path) -> list[Path]:
    pattern = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}\.partial")
    return [other for other in path.parent.iterdir() if pattern.fullmatch(other.name)]


def put_in_place(draft: Path, path: Path) -> None:
    check_replaceable(path, str(path))  # hours may have passed since the job began
    if not path.exists() or not (path.is_dir() or draft.is_dir()):
        draft.replace(path)
        return
    replaced = path.rename(draft_of(path))
    draft.rename(path)
    try:
        remove(replaced)
    except OSError as error:
        raise OSError(
            f"cannot remove what was at {path}, which is now {replaced}: {error.strerror}"
        ) from error


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def check_replaceable(path: Path, name: str) -> None:
    if path.is_dir():
        files = list(_files_in(path))
        links = (file for file in files if (path / file).is_symlink())
        if stray := next(links, None) or stray_in(files):
            raise FileExistsError(
                f"cannot write {name}: it holds {stray}, which is no part of a Zarr store"
            )
    elif path.exists() and not path.is_file():
        raise FileExistsError(f"cannot write {name}: it is neither a file nor a folder")


def stray_in(files: Collection[str]) -> str | None:
    """The first of a folder's `files` that Zarr or a job did not put there."""
    paths = [PurePosixPath(file) for file in files]
    if not _METADATA.intersection(files):
        return min(files, default=None)
    arrays = {path.parent for path in paths if path.name in _ARRAY}
    for path in paths:
        in_arrays = (str(path.relative_to(array)) for array in path.parents if array in arrays)
        is_chunk = any(map(_CHUNK.fullmatch, in_arrays))
        if not (is_chunk or path.name in _METADATA or _OURS.fullmatch(str(path))):
            return str(path)
    return None


def _files_in(folder: Path) -> Iterator[str]:
    return (Path(entry).relative_to(folder).as_posix() for entry in _entries(folder))


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """The files and links below `folder`, if it is one."""
    if folder.is_dir():
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from _entries(Path(entry))
            else:
                yield entry
