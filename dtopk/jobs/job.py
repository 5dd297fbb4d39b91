"""A job from files to a file: checks everything first, and then computes only what is missing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.utils import format_bytes

from dtopk.arrays import Array, with_fill_value
from dtopk.core import boxes
from dtopk.core.boxes import Block, Box, extent, whole
from dtopk.io.storage.paths import Place
from dtopk.jobs import planning
from dtopk.jobs.device import Choice
from dtopk.jobs.outputs import tables
from dtopk.jobs.outputs.contents import Contents
from dtopk.jobs.outputs.formats import format_of
from dtopk.jobs.running import Machine
from dtopk.jobs.spec import Question, Result
from dtopk.jobs.stores import destinations
from dtopk.jobs.stores.folders import Folder, LocalFolder, RemoteFolder
from dtopk.jobs.stores.lock import claimed

if TYPE_CHECKING:
    from dtopk.jobs.stores.store import Progress, Store

# Gathering holds a result's blocks, their concatenation and the copy that is sent or written.
_COPIES_WHILE_GATHERING = 3
_ALWAYS_FITS = 64 << 20  # bytes; asking how much memory there is takes longer than a small job


class Work(NamedTuple):
    """What one run did."""

    choice: Choice
    share: float  # of the rows
    blocks: int = 1
    of_blocks: int = 1


@dataclass(frozen=True)
class Job:
    contents: Contents
    machine_for: Callable[[float], AbstractContextManager[Machine]]  # for that share of the rows
    say: Callable[[str], None]

    @property
    def question(self) -> Question:
        return self.contents.question

    def first_rows(self, rows: int, entries: int) -> tuple[list[Sequence[str]], Work]:
        """The head of the result's table, from only the parts of the input that hold it."""
        question = self.question
        *shape, k = question.batch + (question.answer or (1,))
        corner = [
            min(n, -(-rows // max(1, math.prod(shape[a + 1 :])))) for a, n in enumerate(shape)
        ]
        box = whole(corner[: len(question.batch)])
        with self.machine_for(share := self._share([box])) as machine:
            result = self._gather(machine, box)
        rows = min(rows, math.prod(shape))
        ranks = min(k, entries // max(1, rows))
        if rows * ranks < question.size:
            first = f"the first {rows} of {math.prod(shape)} rows"
            self.say(f"these are {ranks} of {k} entries for each of {first}; -o writes all")
        return tables.head(self.contents, result, rows, ranks), Work(machine.choice, share)

    def write(self, name: str, overwrite: bool) -> Work:
        write, place = format_of(name).write, Place.of(name.rstrip("/"))
        if (path := place.on_disk()) is None:
            destinations.check_url(name, self.question.inputs)
            return self._write_store(RemoteFolder(place), overwrite)
        destinations.check_path(path, name, self.question.inputs)
        with claimed(path, name):
            if write is None:
                return self._write_store(LocalFolder(path), overwrite)
            if path.exists() and not overwrite:
                raise FileExistsError(f"{name} exists; pass --overwrite to replace it")
            with self.machine_for(1) as machine, self._watching(self._describe_inputs()):
                self._check_memory(machine, name)
                result = self._gather(machine, whole(self.question.batch))
            with destinations.atomically(path) as draft:
                write(draft, self.contents, result)
        return Work(machine.choice, 1)

    def _write_store(self, folder: Folder, overwrite: bool) -> Work:
        from dtopk.jobs.stores.store import Store  # Zarr loads slower than a small job runs

        question, described = self.question, self._describe_inputs()
        job = question.options | {"inputs": [shard for data in described for shard in data]}
        store = None if overwrite else Store.resume(folder, job, self.contents, self._matches)
        if store:
            blocks, missing = self._blocks(store)
        share = self._share(missing.values()) if store else 1
        with self.machine_for(share) as machine:
            if not store:
                rows = planning.block_shape(question, machine.choice.device)
                chunks = question.spliced(rows, question.answer)
                store = Store.create(folder, job, self.contents, chunks)
                blocks, missing = self._blocks(store)
            if missing and (finished := blocks - len(missing)):
                self.say(f"resuming: {finished} of {blocks} blocks are already finished")
            with self._watching(described, store.progress.forget):
                write, encoder = partial(_store_block, store.progress), self.contents.encoder
                writes = [(rows, partial(write, b, encoder(rows))) for b, rows in missing.items()]
                self._compute(machine, writes)
        store.finish()
        return Work(machine.choice, share, len(missing), blocks)

    def _blocks(self, store: "Store") -> tuple[int, dict[Block, Box]]:
        """How many blocks a store has, and the rows of those that are missing.

        Its blocks are all alike, and may have been sized for another device.
        """
        question, chunks = self.question, store.chunks()
        if not question.size:
            return 0, {}
        steps = [chunks[question.output_axes.index(axis)] for axis in range(len(question.batch))]
        everything = boxes.cut(whole(question.batch), boxes.even_grid(question.batch, steps))
        if store.is_complete:
            return len(everything), {}
        finished, missing = store.finished(), {}
        for rows in everything:
            number = [side.start // step for side, step in zip(rows, steps, strict=True)]
            if (block := question.spliced(number, [0] * len(question.answer))) not in finished:
                missing[block] = rows
        return len(everything), missing

    def _gather(self, machine: Machine, rows: Box) -> Result:
        if not self.question.size:
            return self.question.empty(extent(rows))
        return tuple(self._compute(machine, [(rows, _sendable)])[0])

    def _compute(
        self, machine: Machine, blocks: Sequence[tuple[Box, Callable[[Result], Any]]]
    ) -> Any:
        if not blocks:
            return []
        device = machine.choice.device
        return machine.compute(*planning.plan(self.question, blocks, device, machine.threads))

    def _share(self, blocks: Iterable[Box]) -> float:
        rows = sum(math.prod(extent(block)) for block in blocks)
        return rows / max(1, math.prod(self.question.batch))

    def _check_memory(self, machine: Machine, name: str) -> None:
        size = self.question.result_bytes(self.question.batch)
        if size > _ALWAYS_FITS and size * _COPIES_WHILE_GATHERING > (
            limit := machine.memory_limit()
        ):
            raise ValueError(
                f"cannot write {name}: a result of {format_bytes(size)} is too large to gather in "
                f"{format_bytes(limit)} of memory; write a .zarr instead"
            )

    def _describe_inputs(self) -> list[list[Any]]:
        return [data.describe() for data in self.question.inputs]

    def _matches(self, recorded: Sequence[Any]) -> bool:
        """Whether a store's record of the shards of all inputs, one after another, still holds."""
        shards = iter(recorded)
        inputs = self.question.inputs
        matching = all(data.matches(list(islice(shards, len(data.shards)))) for data in inputs)
        return matching and next(shards, None) is None

    @contextmanager
    def _watching(
        self, described: list[list[Any]], on_change: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Fails if an input has changed by the end. That is then also why anything else failed."""

        def check() -> None:
            for data, before in zip(self.question.inputs, described, strict=True):
                if not data.matches(before):
                    on_change()  # it may yet be put back, with its old size and time
                    which = data.path if len(data.shards) == 1 else f"a shard beside {data.path}"
                    raise OSError(f"{which} changed during the job, so the result is of no use")

        try:
            yield
        except OSError:
            check()
            raise
        check()


def _sendable(result: Result) -> Result:
    return tuple(map(with_fill_value, result))


def _store_block(
    progress: "Progress", block: Block, encode: Callable[[Result], dict[str, Array]], result: Result
) -> None:
    progress.write(block, encode(result))
