"""A `.zarr` output, which workers fill block by block, and which a later run can finish.

The group's attribute `dtopk` records the job. While that is incomplete, a folder in the store has
an empty file for each block whose values and indices have both reached the disk.
"""

import os
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dtopk.arrays import Array, TopK
from dtopk.graph.blocks import Block, blocks_of
from dtopk.io.sources import BFLOAT16
from dtopk.jobs.outputs import draft_of

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Store:
    path: Path
    record: dict[str, Any]

    @classmethod
    def resume(cls, path: Path, job: dict[str, Any]) -> "Store | None":
        """The store that `job` began at `path`, or None if nothing is there."""
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return None
        try:
            group = zarr.open_group(path, mode="r")
            record: Any = group.attrs["dtopk"]
            version = record["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            problem = "is not a result of dtopk"
        else:
            if version != FORMAT_VERSION:
                problem = f"has format version {version}, but this dtopk writes {FORMAT_VERSION}"
            elif lost := [name for name in TopK._fields if name not in group]:
                problem = f"has lost its {' and '.join(lost)}"
            elif difference := _difference(record["job"], job):
                problem = f"belongs to another job ({difference})"
            else:
                return cls(path, record)
        raise FileExistsError(f"{path} {problem}; pass --overwrite to replace it")

    @classmethod
    def create(cls, path: Path, job: dict[str, Any], result: TopK) -> "Store":
        """Replaces whatever is at `path` with an empty store, chunked like the lazy `result`."""
        record = {
            "format_version": FORMAT_VERSION,
            "job": job,
            # A new name each time, so that a task left over from a replaced job cannot write here.
            "progress": f"finished-{uuid.uuid4().hex[:8]}",
            "complete": False,
        }
        draft, replaced = cls(draft_of(path), record), draft_of(path)
        group = zarr.create_group(draft.path, zarr_format=3, attributes={"dtopk": record})
        for name, x in result._asdict().items():
            is_bfloat16 = x.dtype == BFLOAT16  # which Zarr has no type for
            group.create_array(
                name,
                shape=x.shape,
                dtype=np.uint16 if is_bfloat16 else x.dtype,
                chunks=tuple(max(size, 1) for size in result.values.chunksize),
                attributes={"dtype": "bfloat16"} if is_bfloat16 else {},
                dimension_names=[f"dim_{axis}" for axis in range(x.ndim)],
                fill_value=-1 if name == "indices" else None,
            )
        draft._progress.mkdir()
        _flush(*draft.path.rglob("zarr.json"))
        if path.exists():
            path.rename(replaced)
        draft.path.rename(path)
        try:
            if replaced.is_dir():
                shutil.rmtree(replaced)
            replaced.unlink(missing_ok=True)
        except OSError as error:
            raise OSError(
                f"cannot remove what was at {path}, which is now {replaced}: {error.strerror}"
            ) from error
        return cls(path, record)

    @property
    def block_shape(self) -> tuple[int, ...]:
        return zarr.open_array(self.path / "values", mode="r").chunks

    def missing(self, result: TopK) -> list[Block]:
        """The blocks still to write, of a `result` that is chunked like the store."""
        if self.record["complete"] or not result.values.size:
            return []
        self._progress.mkdir(exist_ok=True)  # a copy of a store may have left out an empty folder
        finished = {marker.name for marker in self._progress.iterdir()}
        return [b for b in blocks_of(result.values.chunks) if _marker(b) not in finished]

    def write(self, block: Block, values: Array, indices: Array) -> None:
        if not self._progress.is_dir():
            raise FileNotFoundError(
                f"cannot write {self.path}: it was replaced, or a worker does not share its folder"
            )
        try:
            for name, chunk in (("values", values), ("indices", indices)):
                array = zarr.open_array(self.path / name, mode="r+")
                # Zarr would leave out a chunk that equals the fill value, as -0.0 does.
                array = array.with_config({"write_empty_chunks": True})
                array.blocks[block] = chunk.view(array.dtype)
                _flush(self.path / name / array.metadata.encode_chunk_key(block))
            (self._progress / _marker(block)).touch()
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror or error}") from error

    def finish(self) -> None:
        if not self.record["complete"]:
            zarr.open_group(self.path, mode="r+").attrs["dtopk"] = self.record | {"complete": True}
            _flush(self.path / "zarr.json")
        shutil.rmtree(self._progress, ignore_errors=True)

    @property
    def _progress(self) -> Path:
        return self.path / Path(self.record["progress"]).name


def _marker(block: Block) -> str:
    return ".".join(map(str, block))


def _flush(*files: Path) -> None:
    """A machine that loses power must not keep a block's marker and lose the block."""
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _difference(recorded: dict[str, Any], job: dict[str, Any]) -> str | None:
    for name in job | recorded:
        if (was := recorded.get(name)) != (now := job.get(name)):
            if name == "inputs":
                return "its input is another, or has changed since"
            return f"{name} was {was}, and is now {now}"
    return None
