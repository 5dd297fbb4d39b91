"""From what the user named to the files of an input: globs, folders and their order."""

import glob
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from dtopk.io.storage.endings import format_by_ending, zarr_metadata
from dtopk.io.storage.errors import InputWarning, blaming
from dtopk.io.storage.paths import Place, is_url
from dtopk.io.storage.redaction import redacted

# What lies beside the shards of a data set, and is none.
_COMPANIONS = (".crc", ".json", ".log", ".md", ".md5", ".sha256", ".txt", ".yaml", ".yml")
_NAMES_SHOWN = 3


def natural(name: str) -> list[Any]:
    """A key by which `part-2` comes before `part-10`."""
    words = re.split("([0-9]+)", name)
    return [[int(word) if number % 2 else word for number, word in enumerate(words)], name]


def files_of(path: str, format: str | None, options: Mapping[str, Any] | None) -> list[str]:
    """The shards that a glob or a folder stands for, in natural order, or else just `path`."""
    with blaming(path):
        if _is_glob(path):
            if not (found := _matches(path, options)):
                raise FileNotFoundError("no file matches it")
            found = _without_nesting(found, options)
            return [file for match in found for file in _inside(match, format, options)]
        return _inside(path, format, options)


def warn_of_disorder(paths: Sequence[str]) -> None:
    """A shell expands `part-*` so that part 10 comes second."""
    for first, second in pairwise(paths):
        words = [natural(path)[0] for path in (first, second)]
        if words[0][::2] == words[1][::2] and words[0] > words[1]:
            warnings.warn(
                f"{redacted(first)} is taken before {redacted(second)}, in the order given; "
                "for the order of their numbers, put the glob in quotes",
                InputWarning,
                stacklevel=2,
            )
            return


def _is_glob(path: str) -> bool:
    if path.startswith(("http://", "https://")):
        return "*" in path.partition("?")[0]
    return glob.has_magic(path) and (is_url(path) or not os.path.lexists(Path(path).expanduser()))


def _matches(pattern: str, options: Mapping[str, Any] | None) -> list[str]:
    if not is_url(pattern):
        found = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207
    else:
        place = Place.of(pattern, options)
        place.located()[0].invalidate_cache()
        found = [_url(place, path) for path in place.ask("glob")]
    return sorted(found, key=natural)


def _without_nesting(matches: list[str], options: Mapping[str, Any] | None) -> list[str]:
    """`**` matches a folder and what is in it. Only a Zarr store is kept in place of that."""

    def above(path: str) -> set[str]:
        inner, chained, rest = path.partition("::")
        return {inner[: slash.start()] + chained + rest for slash in re.finditer("/", inner)}

    paths = list(dict.fromkeys(match.rstrip("/") for match in matches))
    folders = set(paths) & {folder for path in paths for folder in above(path)}
    stores = {folder for folder in folders if zarr_metadata(Place.of(folder, options))}
    return [p for p in paths if (p in stores or p not in folders) and stores.isdisjoint(above(p))]


def _url(place: Place, path: str) -> str:
    """The URL of `path` in the file system of `place`, which may be a chain of several."""
    first, chained, rest = place.root.partition("::")
    url = path if is_url(path) else f"{first.partition('://')[0]}://{path}"
    return url + chained + rest


def _inside(path: str, format: str | None, options: Mapping[str, Any] | None) -> list[str]:
    ending = format_by_ending(path)
    if is_url(path):
        # Spark saves a table as a folder with the ending of its files.
        if ending not in (None, "parquet") and not path.endswith("/"):
            return [path]
        place = Place.of(path, options)
        if zarr_metadata(place) or not _is_remote_folder(place):
            return [path]
        listed = place.ask("ls", detail=True)
        found = {_url(place, i["name"].rstrip("/")): i["type"] == "directory" for i in listed}
        found.pop(path.rstrip("/"), None)
    else:
        if not os.path.isdir(folder := os.path.expanduser(path)) or zarr_metadata(Place.of(path)):  # noqa: PTH111, PTH112
            return [path]
        found = {entry.path: entry.is_dir() for entry in os.scandir(folder)}
    names = {file: file.partition("::")[0].rpartition("/")[2] for file in found}
    visible = sorted((f for f, name in names.items() if name[0] not in "._"), key=natural)
    visible = [file for file in visible if not names[file].lower().endswith(_COMPANIONS)]

    def is_shard(file: str) -> bool:
        if found[file] and "=" in names[file]:  # a partition, as in year=2020
            return True
        known = format_by_ending(file)
        return known == format if format else known is not None

    # Hive's files have no ending, and those of a forced format may have any.
    shards = list(filter(is_shard, visible)) or [
        file for file in visible if not found[file] and (format or "." not in names[file])
    ]
    if not shards:
        raise FileNotFoundError("there is no Zarr array or group there, and no shard in the folder")
    if left := [names[file] for file in sorted(set(visible) - set(shards), key=natural)]:
        shown = ", ".join(left[:_NAMES_SHOWN]) + (", ..." if len(left) > _NAMES_SHOWN else "")
        warnings.warn(
            redacted(f"not taken as shards of {path}: {shown}"), InputWarning, stacklevel=2
        )
    return [f for s in shards for f in (_inside(s, format, options) if found[s] else [s])]


def _is_remote_folder(place: Place) -> bool:
    if place.root.startswith(("http://", "https://")):
        return place.root.endswith("/")
    try:
        return place.size() is None
    except FileNotFoundError:
        return False
