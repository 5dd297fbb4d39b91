"""Tells whether a file is still the one that was opened, cheaply enough to ask at every read."""

import os
import zlib
from typing import Any

from dtopk.io.storage.paths import Place

# Each kind of server has its own name for a version, or for a time. The first found counts.
_VERSIONS = ("ETag", "etag", "generation", "sha", "blob_id", "md5Hash", "Content-MD5", "Digest")
_TIMES = ("LastModified", "last_modified", "Last-Modified", "updated", "mtime", "created")
_HEADER_BYTES = 4096


def version_of(file: Place) -> str:
    """The same on every host that sees the file, which its inode and device need not be."""
    if file.is_remote:
        return version_in(file.ask("info"))
    status = os.stat(str(file))  # noqa: PTH116, as a Path costs more than the call
    # A file can be rewritten within one tick of the file system's clock.
    return f"{status.st_size} {status.st_mtime_ns} {zlib.crc32(file.read(0, _HEADER_BYTES))}"


def version_in(info: dict[str, Any]) -> str:
    """From what fsspec says of a file. Result stores record it, so its form must not change."""
    version = next((info[field] for field in _VERSIONS + _TIMES if info.get(field)), "")
    return f"{info.get('size')} {version}"
