"""A job from files to a file: checks everything first, and then computes only what is missing."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from dask.utils import format_bytes

from dtopk.arrays import Array, TopK
from dtopk.graph.blocks import write_blocks
from dtopk.io.inputs import shape_of
from dtopk.io.sources import Source
from dtopk.jobs import outputs

# Gathering holds a result's blocks, their concatenation and the copy that is sent or written.
_COPIES_WHILE_GATHERING = 3


class Runner(Protocol):
    def compute(self, *arrays: Array) -> Sequence[Array]: ...

    def memory_limit(self) -> int:
        """How many bytes the smallest process that may gather a result has."""


class Work(NamedTuple):
    """How much of a job one run did."""

    blocks: int
    of_blocks: int
    share: float  # of the rows


@dataclass(frozen=True)
class Job:
    options: dict[str, Any]  # all that the answer depends on, besides the inputs
    inputs: Sequence[Source]
    result: TopK  # lazy
    axis: int  # the result's axis of length k

    @property
    def input_bytes(self) -> int:
        return sum(math.prod(source.shape) * source.dtype.itemsize for source in self.inputs)

    @property
    def rows(self) -> int:
        return math.prod(np.delete(self.result.values.shape, self.axis).tolist())

    def first_rows(self, runner: Runner, rows: int, ranks: int) -> tuple[TopK, Work]:
        """The top left corner of the result as 2-D arrays, from only the blocks that hold it."""
        result = [np.moveaxis(x, self.axis, -1) for x in self.result]
        batch = result[0].shape[:-1]
        corner = [-(-rows // max(1, math.prod(batch[a + 1 :]))) for a in range(len(batch))]
        lazy = [x[tuple(slice(stop) for stop in (*corner, ranks))] for x in result]
        computed = TopK(*(outputs.as_rows(x, -1)[:rows] for x in runner.compute(*lazy)))
        read = result[0].blocks[tuple(slice(count) for count in lazy[0].numblocks)]
        return computed, Work(read.npartitions, read.npartitions, _share(read.size, result[0]))

    def write(self, runner: Runner, name: str, overwrite: bool, say: Callable[[str], None]) -> Work:
        path = outputs.checked_output(name, self.inputs)
        suffix = Path(name).suffix.lower()
        if suffix == ".zarr":
            return self._write_store(runner, path, overwrite, say)
        if path.is_dir():
            raise IsADirectoryError(f"cannot write {name}: it is a folder")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{name} exists; pass --overwrite to replace it")
        size, limit = sum(x.nbytes for x in self.result), runner.memory_limit()
        if size * _COPIES_WHILE_GATHERING > limit:
            raise ValueError(
                f"cannot write {name}: a result of {format_bytes(size)} is too large to gather in "
                f"{format_bytes(limit)} of memory; write a .zarr instead"
            )
        result = TopK(*runner.compute(*self.result))
        if suffix == ".npz":
            outputs.write_npz(path, result)
        else:
            outputs.write_csv(path, result, self.axis)
        return Work(self.result.values.npartitions, self.result.values.npartitions, 1)

    def _write_store(
        self, runner: Runner, path: Path, overwrite: bool, say: Callable[[str], None]
    ) -> Work:
        from dtopk.jobs.store import Store

        job = self.options | {"inputs": [_describe(source) for source in self.inputs]}
        store = None if overwrite else Store.resume(path, job)
        store = store or Store.create(path, job, self.result)
        # The store's blocks are all alike, and may have been sized for another device.
        block_shape = store.block_shape
        result = TopK(*(x.rechunk(block_shape, method="tasks") for x in self.result))
        chunks, blocks = result.values.chunks, result.values.npartitions
        missing = store.missing(result)
        if 0 < len(missing) < blocks:
            say(f"resuming: {blocks - len(missing)} of {blocks} blocks are already finished")
        if missing:
            runner.compute(write_blocks(store.write, result, missing))
        store.finish()
        size = sum(math.prod(c[i] for c, i in zip(chunks, b, strict=True)) for b in missing)
        return Work(len(missing), blocks, _share(size, result.values))


def _share(size: int, whole: Array) -> float:
    return float(size / max(whole.size, 1))


def _describe(source: Source) -> dict[str, Any]:
    return {
        "path": source.path,
        "key": source.key,
        "shape": list(shape_of(source)),
        "dtype": str(source.dtype),
        "stamp": _stamp(source),
    }


def _stamp(source: Source) -> str | None:
    """A digest of the sizes and times of an input's files, which tells when it was rewritten."""
    if not (holders := outputs.holders(source)):
        return None
    files = [file for path in holders for file in (path, *sorted(path.rglob("*")))]
    digest = hashlib.sha256()
    for status in (file.stat() for file in files if file.is_file()):
        digest.update(f"{status.st_size} {status.st_mtime_ns};".encode())
    return digest.hexdigest()[:16]
