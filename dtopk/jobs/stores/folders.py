"""The two places that a store can lie in: a folder of this file system, or one at a URL."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dtopk.io.storage.paths import Place, retrying
from dtopk.jobs.stores.destinations import flush
from dtopk.jobs.stores.replacing import draft_of, put_in_place, stray_in

Result = TypeVar("Result")


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def for_zarr(self) -> Path:
        """Zarr takes text for a URL, and cuts it off at a ";", "?" or "#"."""
        return self.path

    def attempt(self, action: Callable[[], Result]) -> Result:
        return action()

    def is_vacant(self) -> bool:
        return not self.path.exists() or (self.path.is_dir() and not self.names(""))

    def names(self, folder: str) -> list[str]:
        return [entry.name for entry in (self.path / folder).iterdir()]

    def has(self, folder: str) -> bool:
        return (self.path / folder).is_dir()

    def make(self, folder: str) -> None:
        (self.path / folder).mkdir(exist_ok=True)

    def is_built(self, progress: str) -> bool:
        """Whether a store that has a record was created to the end. A rename sees to that."""
        return True

    def touch(self, file: str) -> None:
        (self.path / file).touch()

    def flush(self, file: str) -> None:
        flush(self.path / file)

    def remove(self, folder: str) -> None:
        shutil.rmtree(self.path / folder, ignore_errors=True)

    @contextmanager
    def replaced(self) -> Iterator[Path]:
        """A local folder to fill, which then takes this one's place."""
        draft = draft_of(self.path)
        try:
            yield draft
            for file in draft.rglob("*"):
                if file.is_file():
                    flush(file)
            put_in_place(draft, self.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@dataclass(frozen=True)
class RemoteFolder:
    """Object stores have neither renames nor empty folders, but each object appears at once."""

    place: Place

    def __str__(self) -> str:
        return str(self.place)

    @property
    def for_zarr(self) -> str:
        return str(self.place)

    def attempt(self, action: Callable[[], Result]) -> Result:
        return retrying(action)

    def is_vacant(self) -> bool:
        return not self._files()

    def names(self, folder: str) -> list[str]:
        paths = (self.place / folder).ask("ls", detail=False)
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def has(self, folder: str) -> bool:
        try:
            (self.place / folder / "begun").read()  # `exists` takes any failure for a no
        except FileNotFoundError:
            return False
        return True

    def make(self, folder: str) -> None:
        self.touch(f"{folder}/begun")

    def is_built(self, progress: str) -> bool:
        return self.has(progress)

    def touch(self, file: str) -> None:
        self._put(file, b"")

    def flush(self, file: str) -> None:
        pass

    def remove(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            (self.place / folder).ask("rm", recursive=True)

    @contextmanager
    def replaced(self) -> Iterator[Path]:
        """The record goes first, so that whatever a kill leaves is known as this job's store."""
        if stray := stray_in(self._files()):
            raise FileExistsError(f"it holds {stray}, which is no part of a Zarr store")
        with tempfile.TemporaryDirectory() as name:
            yield (draft := Path(name, "draft"))
            self._put("zarr.json", (draft / "zarr.json").read_bytes())
            # Chunks go before their array's metadata, without which they would look foreign.
            old = [file for file in self._files() if file != "zarr.json"]
            for last in False, True:
                self._delete([f for f in old if f.endswith(("zarr.json", ".zarray")) == last])
            new = [file for file in draft.glob("*/**/*") if file.is_file()]
            for file in sorted(new, key=lambda file: file.name != "zarr.json"):
                self._put(file.relative_to(draft).as_posix(), file.read_bytes())

    def _files(self) -> list[str]:
        root = self.place.located()[1].rstrip("/")
        return [path.removeprefix(root).lstrip("/") for path in self.place.ask("find")]

    def _put(self, file: str, contents: bytes) -> None:
        if not self.place.located()[0].async_impl:  # unlike object stores, those have real folders
            (self.place / file.rpartition("/")[0]).ask("makedirs", exist_ok=True)
        (self.place / file).ask("pipe_file", contents)

    def _delete(self, files: list[str]) -> None:
        if paths := [(self.place / file).located()[1] for file in files]:
            retrying(self.place.located()[0].rm, paths)


Folder = LocalFolder | RemoteFolder
