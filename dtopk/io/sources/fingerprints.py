"""What a result store records of an input, by which it tells when that has changed."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtopk.io.sources.source import Source
from dtopk.io.storage.endings import zarr_metadata
from dtopk.io.storage.errors import blaming
from dtopk.io.storage.paths import Place
from dtopk.io.storage.redaction import redacted
from dtopk.io.storage.versions import version_in

_SAMPLE_BYTES = 1 << 16


def describe(source: Source) -> dict[str, Any]:
    """`stamp` is as in stores of version 1, and `linked` covers the files that it leaves out.

    `identity` tells apart files that have the same size and time.
    """
    about = {
        "path": source.path,
        "key": source.key,
        "shape": list(source.shape),
        "dtype": str(source.dtype),
    }
    if not (holders := source.local_holders()):
        with blaming(source.path):
            marks = (mark for place in source.holders() for mark in _remote_marks(place))
            return about | {"stamp": _digest(marks), "identity": _sample(source.place)}
    files, links = _walk([*holders, *map(Path, source.linked)])
    others, _ = _walk([*_targets(links), *map(Path, source.indirect)])
    own, linked = _statuses(files), _statuses(others)
    about["stamp"] = _digest(_marks(own))
    # No program can set back the time at which a file's status last changed.
    about["identity"] = _digest(f"{status.st_ino} {status.st_ctime_ns}" for status in own + linked)
    return about | {"linked": _digest(_marks(linked))} if others else about


def agree(recorded: dict[str, Any], now: dict[str, Any]) -> bool:
    """An older record may lack some fields and the stamp of a remote input, or hold a secret."""
    recorded = recorded | {"path": redacted(recorded["path"])}
    unknown = set() if "identity" in recorded else {"identity", "linked"} - recorded.keys()
    unknown |= {"stamp"} if recorded.get("stamp") is None else set()
    return all(recorded.get(name) == now.get(name) for name in (now | recorded).keys() - unknown)


def local_paths(source: Source) -> list[Path]:
    """All on this file system that holds some of its data, past any links."""
    holders = source.local_holders()
    paths = [source.place.on_disk(), *holders, *map(Path, (*source.linked, *source.indirect))]
    return [*filter(None, paths), *_targets(_walk(holders)[1], files_too=True)]


def _walk(paths: Iterable[Path]) -> tuple[list[str], list[Path]]:
    """The files at or under `paths`, in the order of sorted paths, and the links among them."""
    files, links = [], []

    def visit(path: str) -> None:
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError:  # it is a file, or gone
            return files.append(path)
        for entry in entries:
            if entry.is_symlink():
                links.append(Path(entry.path))
            (visit if entry.is_dir(follow_symlinks=False) else files.append)(entry.path)
        return None

    for path in paths:
        visit(str(path))
    return files, links


def _targets(links: list[Path], files_too: bool = False) -> list[Path]:
    """Where `links` lead, and where the links in those folders do."""
    found: dict[Path, None] = {}
    while links:
        targets = {Path(os.path.realpath(link)): None for link in links}
        new = [path for path in targets if path not in found and (files_too or path.is_dir())]
        found |= dict.fromkeys(new)
        _, links = _walk(new)
    return list(found)


def _statuses(files: list[str]) -> list[os.stat_result]:
    found = []
    for file in files:
        with suppress(FileNotFoundError, NotADirectoryError):
            found.append(os.stat(file))  # noqa: PTH116
    return [status for status in found if stat.S_ISREG(status.st_mode)]


def _marks(statuses: list[os.stat_result]) -> Iterator[str]:
    return (f"{status.st_size} {status.st_mtime_ns}" for status in statuses)


def _sample(place: Place) -> str | None:
    """Both ends of a web server's file. The query string that may have chosen it is not kept."""
    if not place.root.startswith(("http://", "https://")) or "?" not in place.root:
        return None
    size = place.size() or 0
    starts = sorted({0, max(0, size - _SAMPLE_BYTES)})
    return _digest(place.read(at, min(size, at + _SAMPLE_BYTES)).hex() for at in starts)


def _remote_marks(place: Place) -> Iterator[str]:
    if "::" in place.root:  # the archive changes with any of its members
        url = place.root.rpartition("::")[2]
        place = Place(url, place.options.get(url.partition("://")[0], {}))
    for name, info in sorted(_listing(place).items()):
        yield f"{name} {version_in(info)}"


def _listing(place: Place) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        if place.root.startswith(("http://", "https://")):  # which lists nothing that one can trust
            place = zarr_metadata(place) or place
        if (info := place.ask("info"))["type"] != "directory":
            return {"": info}
        root = place.located()[1].rstrip("/")
        return {name.removeprefix(root): i for name, i in place.ask("find", detail=True).items()}
    return {}


def _digest(marks: Iterable[str]) -> str:
    return hashlib.sha256("".join(f"{mark};" for mark in marks).encode()).hexdigest()[:16]
