"""What will run a graph, and the sizes of states and of results that follow from that."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import dask.config
from dask.system import CPU_COUNT

from dtopk.reductions.base import Reduction

# Less than this moves in the time that a round of tasks takes, so its graph need not know more.
LARGE_BYTES = 2 << 20
RESULT_CHUNK_BYTES = 32 << 20  # of each output, so that several workers receive a large result
# A task needs this many times its state, for the entries that it gathers and for sorting them.
STATES_IN_MEMORY = 12
RESULT_CHUNKS_IN_MEMORY = 64
_FITS_ANY_MACHINE_BYTES = 64 << 20
_AMPLE_BYTES = 32 << 30  # stands for memory that nobody has reported


class Capacity(NamedTuple):
    """It decides only the shape of a graph. Any graph gives the same answer anywhere."""

    device: str
    workers: int = 1  # processes, between which a state has to be sent
    threads: int = 1  # of all workers
    memory: int = _AMPLE_BYTES  # for each thread

    @classmethod
    def of_cluster(cls, device: str, client: Any) -> Self:
        workers = client.scheduler_info(n_workers=-1)["workers"].values()

        def memory_of(worker: dict[str, Any]) -> int:
            gpu = worker.get("gpu", {}).get("memory-total")
            return int((gpu if device == "gpu" else worker["memory_limit"]) or _AMPLE_BYTES)

        memory = min((memory_of(w) // w["nthreads"] for w in workers), default=_AMPLE_BYTES)
        # More workers may yet come.
        return cls(device, max(2, len(workers)), sum(w["nthreads"] for w in workers) or 2, memory)

    @classmethod
    def of_process(cls, device: str, threads: int, size: int) -> Self:
        """For a result of `size` bytes."""
        if device == "gpu" or size <= _FITS_ANY_MACHINE_BYTES:
            return cls(device, 1, threads)
        from distributed.system import MEMORY_LIMIT  # which loads slower than a small job runs

        return cls(device, 1, threads, MEMORY_LIMIT // threads)

    @classmethod
    def current(cls, device: str, size: int) -> Self:
        """That of Dask's default scheduler, for a result of `size` bytes."""
        if size < LARGE_BYTES:
            return cls(device)
        with suppress(KeyError, ValueError):  # there is no client
            client = sys.modules["distributed"].default_client()
            if not client.asynchronous and client.status == "running":
                return cls.of_cluster(device, client)
        threads = dask.config.get("num_workers", None) or CPU_COUNT
        return cls.of_process(device, 1 if device == "gpu" else threads, size)

    @property
    def state_bytes(self) -> int:
        """The largest state that a task should hold."""
        return self.memory // STATES_IN_MEMORY

    @property
    def chunk_bytes(self) -> int:
        """The largest piece of a result that a task should sort."""
        return min(RESULT_CHUNK_BYTES, self.memory // RESULT_CHUNKS_IN_MEMORY)

    def band_shape(self, reduction: Reduction, batch: Sequence[int]) -> list[int]:
        """The part of a block of rows of shape `batch` whose state a task can hold."""
        return _within(batch, self.state_bytes // max(1, reduction.state_bytes(1)))

    def result_shape(self, reduction: Reduction, batch: Sequence[int]) -> list[int]:
        """That of a chunk of the result for a block of rows, with the answer's axes last."""
        itemsize = max(output.dtype.itemsize for output in reduction.outputs)
        return _within([*batch, *reduction.answer], self.chunk_bytes // itemsize)


def _within(shape: Sequence[int], entries: int) -> list[int]:
    """An even part of `shape` with at most so many entries. The first axes are cut first."""
    part = list(shape)
    for axis, size in enumerate(shape):
        if math.prod(part) > entries:
            most = max(1, entries // math.prod(part[axis + 1 :]))
            part[axis] = -(-size // -(-size // most))
    return part
