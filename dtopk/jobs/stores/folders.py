"""The two places that a store can lie in: a folder of this file system, or one at a URL.

In both a file appears all at once. `swap` writes a file only if it still has the contents that the
caller expects (None if it should not exist), and says whether the file has the new contents now.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from dtopk.io.storage.paths import Place, retrying
from dtopk.jobs.stores.replacement import drafted, files_in


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def files(self) -> set[str]:
        return {""} if self.path.is_file() else set(files_in(self.path))

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return (self.path / name).read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        if not data:
            return file.touch()
        with drafted(file, like=self.path / "zarr.json") as draft:
            draft.write_bytes(data)
        return None

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """The lock beside the folder keeps other runs from coming between the two steps."""
        if (found := self.read(name)) == old:
            self.write(name, new)
        return found in (old, new)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        folders = {folder for name in names for folder in PurePosixPath(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it is not empty
                (self.path / folder).rmdir()


@dataclass(frozen=True)
class RemoteFolder:
    place: Place

    def __str__(self) -> str:
        return str(self.place)

    def files(self) -> set[str]:
        root = self.place.located()[1].rstrip("/")
        paths = (path for path in self.place.ask("find") if not path.endswith("/"))
        return {path.removeprefix(root).lstrip("/") for path in paths}

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.place / name).read()
        return None

    def write(self, name: str, data: bytes, **condition: Any) -> None:
        if not self.place.located()[0].async_impl:  # unlike object stores, those have real folders
            (self.place / name.rpartition("/")[0]).ask("makedirs", exist_ok=True)
        (self.place / name).ask("pipe_file", data, **condition)

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        condition = {"mode": "create"}
        if old is not None:
            # fsspec has no common way to replace only a certain version of an object.
            is_s3 = "s3" in self.place.located()[0].protocol
            condition = {"IfMatch": (self.place / name).ask("info")["ETag"]} if is_s3 else {}
            if (found := self.read(name)) != old:
                return found == new
        try:
            self.write(name, new, **condition)
        except Exception:  # each library reports a failed condition in its own way
            if (found := self.read(name)) == old:
                raise
            return found == new  # as after an attempt whose reply was lost
        return True

    def delete(self, names: Collection[str]) -> None:
        filesystem = self.place.located()[0]
        paths = [(self.place / name).located()[1] for name in names]
        # Object stores take many in one request. The others would stop at a missing file.
        for some in [paths] if paths and filesystem.async_impl else paths:
            with suppress(FileNotFoundError):
                retrying(filesystem.rm, some)


Folder = LocalFolder | RemoteFolder


@contextmanager
def blamed(folder: Folder | Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each library has its own, and none names the output
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"cannot write {folder}: {cause}") from error
