"""A `.zarr` output, which workers fill block by block, and which a later run can finish.

The group's attribute `dtopk` records the job. While that is incomplete, a folder in the store has
an empty file for each block whose arrays have all been stored for good.
"""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import zarr

from dtopk.arrays import Array
from dtopk.core.boxes import Block
from dtopk.jobs.outputs.contents import Contents, as_json
from dtopk.jobs.stores.folders import Folder

FORMAT_VERSIONS = (1, 2)
# A job with any other field has version 2, which an older dtopk refuses by its number.
_FIELDS_OF_VERSION_1 = {
    *("command", "inputs", "k", "axis", "largest", "nan", "metric", "exclude_self"),
    *("recall_target", "reduction_input_size_override", "seed"),
}


@dataclass(frozen=True)
class Progress:
    """What a worker needs of a store. The record can be large, and stays with the client."""

    folder: Folder
    name: str

    def write(self, block: Block, arrays: Mapping[str, Array]) -> None:
        with _blamed(self.folder):
            for name, chunk in arrays.items():
                self._check()
                self.folder.attempt(partial(self._write_chunk, name, block, chunk))
            self._check()
            self.folder.touch(f"{self.name}/{'.'.join(map(str, block))}")

    def forget(self) -> None:
        self.folder.remove(self.name)

    def _check(self) -> None:
        if not self.folder.has(self.name):
            raise FileNotFoundError(
                "another run has replaced or finished it, or a worker does not share its folder"
            )

    def _write_chunk(self, name: str, block: Block, chunk: Array) -> None:
        # Zarr would leave out a chunk that equals the fill value, as -0.0 does.
        array = _array(self.folder, name).with_config({"write_empty_chunks": True})
        chunk = np.ascontiguousarray(chunk)  # Zarr writes strings in the order of their memory
        array.blocks[block] = chunk.view(np.uint16) if chunk.dtype.name == "bfloat16" else chunk
        self.folder.flush(f"{name}/{array.metadata.encode_chunk_key(block)}")


@dataclass(frozen=True)
class Store:
    folder: Folder
    record: dict[str, Any]
    contents: Contents

    @classmethod
    def resume(
        cls, folder: Folder, job: dict[str, Any], contents: Contents, matches: Callable[[Any], bool]
    ) -> "Store | None":
        """The store that `job` began in `folder`, or None if there is nothing to go on with.

        `matches` says whether a record of the inputs still holds.
        """
        with _blamed(folder):
            if folder.is_vacant():
                return None
            try:
                group = folder.attempt(partial(_group, folder, "r"))
                record: Any = group.attrs["dtopk"]
                version, store = record["format_version"], cls(folder, record, contents)
            except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
                problem = "is not a result of dtopk"
            else:
                if version not in FORMAT_VERSIONS:
                    problem = f"has format version {version}, which needs a later dtopk"
                elif difference := _difference(record["job"], job, matches):
                    problem = f"belongs to another job ({difference})"
                elif not (store.is_complete or folder.is_built(store.progress.name)):
                    return None
                elif lost := folder.attempt(lambda: [n for n in contents.names if n not in group]):
                    problem = f"has lost its {' and '.join(lost)}"
                else:
                    return store
        raise FileExistsError(f"{folder} {problem}; pass --overwrite to replace it")

    @classmethod
    def create(
        cls, folder: Folder, job: dict[str, Any], contents: Contents, chunks: tuple[int, ...]
    ) -> "Store":
        """Replaces what is in `folder` with an empty store."""
        record = {
            "format_version": 1 if job.keys() <= _FIELDS_OF_VERSION_1 else 2,
            "job": job,
            # A new name each time, so that a task left over from a replaced job cannot write here.
            "progress": f"finished-{uuid.uuid4().hex[:8]}",
            "complete": False,
        }
        with _blamed(folder), folder.replaced() as draft:
            contents.begin_store(draft)
            group = zarr.open_group(draft, mode="a", zarr_format=3)
            group.attrs["dtopk"] = record
            for name, (dtype, attributes, fill_value) in contents.fields().items():
                is_bfloat16 = dtype.name == "bfloat16"  # which Zarr has no type for
                group.create_array(
                    name,
                    shape=contents.shape,
                    dtype=np.uint16 if is_bfloat16 else str if dtype.kind in "UO" else dtype,
                    chunks=tuple(max(size, 1) for size in chunks),
                    attributes=as_json(attributes) | ({"dtype": "bfloat16"} if is_bfloat16 else {}),
                    dimension_names=contents.dims,
                    fill_value=fill_value,
                )
        return cls(folder, record, contents)

    @property
    def is_complete(self) -> bool:
        return bool(self.record["complete"])

    @property
    def progress(self) -> Progress:
        return Progress(self.folder, PurePosixPath(self.record["progress"]).name)

    def chunks(self) -> tuple[int, ...]:
        with _blamed(self.folder):
            return tuple(
                self.folder.attempt(lambda: _array(self.folder, self.contents.names[0])).chunks
            )

    def finished(self) -> set[Block]:
        with _blamed(self.folder):
            self.folder.make(self.progress.name)  # a copy may have left out an empty folder
            markers = [name.split(".") for name in self.folder.names(self.progress.name)]
        return {tuple(map(int, marker)) for marker in markers if all(map(str.isdigit, marker))}

    def finish(self) -> None:
        with _blamed(self.folder):
            if not self.is_complete:
                self.folder.attempt(self._mark_complete)
            for name in self.folder.names(""):
                if re.fullmatch(r"finished-\w{8}", name):
                    self.folder.remove(name)

    def _mark_complete(self) -> None:
        if _group(self.folder, "r").attrs["dtopk"] != self.record:
            raise FileExistsError("another run has replaced or finished it")
        self.contents.end_store(_group(self.folder, "r+"))
        # Without its random name, a finished store is the same however its job went.
        ending: dict[str, Any] = {"progress": "finished", "complete": True}
        zarr.open_group(self.folder.for_zarr, mode="r+").attrs["dtopk"] = self.record | ending
        self.folder.flush("zarr.json")


def _group(folder: Folder, mode: Any) -> zarr.Group:
    return zarr.open_group(folder.for_zarr, mode=mode, zarr_format=3, use_consolidated=False)


def _array(folder: Folder, name: str) -> Any:
    return zarr.open_array(folder.for_zarr, path=name, mode="r+", zarr_format=3)


@contextmanager
def _blamed(folder: Folder) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each kind of storage has its own, and none names the store
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"cannot write {folder}: {cause}") from error


def _difference(
    recorded: dict[str, Any], job: dict[str, Any], matches: Callable[[Any], bool]
) -> str | None:
    for name in job | recorded:
        if name != "inputs" and (was := recorded.get(name)) != (now := job.get(name)):
            return f"{name} was {was}, and is now {now}"
    return None if matches(recorded["inputs"]) else "its input is another, or has changed since"
