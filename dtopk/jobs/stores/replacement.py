"""Replacing what is at an output's path: a file, an empty folder or a Zarr store, and no more."""

import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_METADATA = {"zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"}
_CHUNK = re.compile(r"c|(c[./])?\d+([./]\d+)*")
_PROGRESS = re.compile(r"(draft-\d+|finished-\w{8})/.+")
_STATE = re.compile(rf"[^/]+/state/\w+/({_CHUNK.pattern})")
# What a kill leaves of a file that we were writing, or that Zarr was.
_PARTIAL = re.compile(r"(.*/)?(\..+\.[0-9a-f]{8}|.+\.[0-9a-f]{32})\.partial")


@contextmanager
def drafted(path: Path, like: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`, with the permissions of `like`."""
    draft, is_modelled = _draft_of(path), like.is_file()
    try:
        draft.touch(0o600 if is_modelled else 0o666)
        yield draft
        # A machine that loses power must not keep the name of a file and lose its contents.
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if is_modelled:
            with suppress(OSError, AttributeError):  # not every system has groups and modes
                shutil.copymode(like, draft)
                os.chown(draft, -1, like.stat().st_gid)
        if path.is_dir():
            check_replaceable(path, str(path))  # hours may have passed since the job began
            folder = path.rename(_draft_of(path))
            draft.rename(path)
            shutil.rmtree(folder)
        else:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_drafts(path: Path) -> None:
    pattern = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{8}}\.partial")
    for draft in (other for other in path.parent.iterdir() if pattern.fullmatch(other.name)):
        with suppress(OSError):  # another user's, say
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def check_replaceable(path: Path, name: str) -> None:
    if path.is_dir():
        files = set(files_in(path))
        if strays := {file for file in files if (path / file).is_symlink()} or strays_in(files):
            raise FileExistsError(
                f"cannot write {name}: it holds {min(strays)}, which is not part of a Zarr store"
            )
    elif path.exists() and not path.is_file():
        raise FileExistsError(f"cannot write {name}: it is neither a file nor a folder")


def strays_in(files: Collection[str]) -> set[str]:
    """Those of a folder's `files` that neither Zarr nor a job put there."""
    files = {file for file in files if not _PARTIAL.fullmatch(file)}
    if _METADATA.isdisjoint(files):
        return files
    has_draft = any(map(_PROGRESS.fullmatch, files))

    def is_chunk(file: str) -> bool:
        starts = [0, *(slash.end() for slash in re.finditer("/", file))]
        return any(
            _CHUNK.fullmatch(file, start)
            # The arrays of a draft have no metadata yet.
            and (
                (has_draft and depth == 1)
                or not files.isdisjoint(file[:start] + name for name in ("zarr.json", ".zarray"))
            )
            for depth, start in enumerate(starts)
        )

    known = (f for f in files if f.rpartition("/")[2] in _METADATA or _PROGRESS.fullmatch(f))
    return {
        file for file in files.difference(known) if not (_STATE.fullmatch(file) or is_chunk(file))
    }


def files_in(folder: Path) -> Iterator[str]:
    """The files and links below `folder`, if it is one."""
    with suppress(FileNotFoundError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from (f"{entry.name}/{file}" for file in files_in(Path(entry)))
            else:
                yield entry.name
