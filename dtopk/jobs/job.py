"""A job from files to a file: checks everything first, and then computes only what is missing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.utils import format_bytes

from dtopk.arrays import Array
from dtopk.core.boxes import Box, extent, whole
from dtopk.io.storage.paths import Place
from dtopk.jobs import planning
from dtopk.jobs.device import Choice
from dtopk.jobs.outputs import tables
from dtopk.jobs.outputs.contents import Contents
from dtopk.jobs.outputs.formats import format_of
from dtopk.jobs.running import Machine
from dtopk.jobs.spec import Question, Result
from dtopk.jobs.stores import destinations
from dtopk.jobs.stores.folders import Folder, LocalFolder, RemoteFolder, blamed
from dtopk.jobs.stores.lock import claimed
from dtopk.jobs.stores.replacing import drafted

if TYPE_CHECKING:
    from dtopk.jobs.stores.draft import Draft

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
        share = self._share([question.spliced(box, whole(question.answer))])
        with self.machine_for(share) as machine:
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
            with blamed(path), drafted(path, like=path) as draft:
                write(draft, self.contents, result)
        return Work(machine.choice, 1)

    def _write_store(self, folder: Folder, overwrite: bool) -> Work:
        from dtopk.jobs.stores.store import Store  # Zarr loads slower than a small job runs

        question, described = self.question, self._describe_inputs()
        job = question.options | {"inputs": [shard for data in described for shard in data]}
        store = Store(folder, job, self.contents)
        is_resumed = not overwrite and store.resume(self._matches)
        share = self._share(store.missing()) if is_resumed else 1
        with self.machine_for(share) as machine:
            if not is_resumed:
                shape = planning.block_shape(question, machine.capacity(question))
                store.begin([shape[axis] for axis in question.output_axes])
            blocks, missing = len(store.blocks()), store.missing()
            if missing and (finished := blocks - len(missing)):
                self.say(f"resuming: {finished} of {blocks} blocks are already finished")
            if draft := store.draft:
                with self._watching(described, draft.forget):
                    self._compute(machine, [self._writing(draft, box) for box in missing])
        store.finish()
        return Work(machine.choice, share, len(missing), blocks)

    def _writing(self, draft: "Draft", box: Box) -> tuple[Box, Callable[[Result], None]]:
        """The block of the result that is `box` of the output, and what writes it there."""
        axes = self.question.output_axes
        block = tuple(box[axes.index(axis)] for axis in range(len(axes)))
        encode = self.contents.encoder(block[: len(self.question.batch)])
        return block, partial(_write_blocks, draft, box, encode)

    def _gather(self, machine: Machine, rows: Box) -> Result:
        if not self.question.size:
            return self.question.empty(extent(rows))
        return tuple(self._compute(machine, [(rows + whole(self.question.answer), tuple)])[0])

    def _compute(
        self, machine: Machine, blocks: Sequence[tuple[Box, Callable[[Result], Any]]]
    ) -> Any:
        if not blocks:
            return []
        capacity = machine.capacity(self.question)
        return machine.compute(*planning.plan(self.question, blocks, capacity))

    def _share(self, blocks: Iterable[Box]) -> float:
        """That of the rows which `blocks` of the output belong to. Several may have the same."""
        start, stop = self.question.axis, self.question.axis + len(self.question.answer)
        rows = {str(own): own for own in (block[:start] + block[stop:] for block in blocks)}
        count = sum(math.prod(extent(own)) for own in rows.values())
        return count / max(1, math.prod(self.question.batch))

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
                    on_change()  # it may yet be put back as it was
                    which = data.path if len(data.shards) == 1 else f"a shard beside {data.path}"
                    raise OSError(f"{which} changed during the job, so the result is of no use")

        try:
            yield
        except OSError:
            check()
            raise
        check()


def _write_blocks(
    draft: "Draft", box: Box, encode: Callable[[Result], dict[str, Array]], result: Result
) -> None:
    draft.write(box, encode(result))
