"""A job from files to a file: checks everything first, and then computes only what is missing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from dask.utils import format_bytes

from dtopk.core.boxes import Box, extent, whole
from dtopk.io.storage.paths import Place
from dtopk.jobs import appending, planning
from dtopk.jobs.appending import Earlier
from dtopk.jobs.device import Choice
from dtopk.jobs.machine import Machine
from dtopk.jobs.outputs import tables
from dtopk.jobs.outputs.contents import Contents
from dtopk.jobs.outputs.formats import format_of
from dtopk.jobs.outputs.kept import Keeping
from dtopk.jobs.spec import Result, Spec
from dtopk.jobs.stores import destinations
from dtopk.jobs.stores.folders import Folder, LocalFolder, RemoteFolder, blamed
from dtopk.jobs.stores.lock import claimed
from dtopk.jobs.stores.replacement import drafted

if TYPE_CHECKING:
    from dtopk.jobs.stores.draft import Draft

# Gathering holds a result's blocks, their concatenation and the copy that is sent or written.
_COPIES_WHILE_GATHERING = 3
_ALWAYS_FITS = 64 << 20  # bytes; asking how much memory there is takes longer than a small job


class Outcome(NamedTuple):
    """What one run did."""

    choice: Choice
    share: float  # of the input, that it read
    blocks: int = 1
    of_blocks: int = 1


@dataclass(frozen=True)
class Job:
    contents: Contents
    machine_for: Callable[[float], AbstractContextManager[Machine]]  # for that share of the input
    say: Callable[[str], None]

    @property
    def spec(self) -> Spec:
        return self.contents.spec

    def first_rows(self, rows: int, entries: int) -> tuple[list[Sequence[str]], Outcome]:
        """The head of the result's table, from only the parts of the input that hold it."""
        spec = self.spec
        *shape, k = spec.batch + (spec.answer or (1,))
        corner = [
            min(n, -(-rows // max(1, math.prod(shape[a + 1 :])))) for a, n in enumerate(shape)
        ]
        box = whole(corner[: len(spec.batch)])
        share = self._share([spec.spliced(box, whole(spec.answer))])
        with self.machine_for(share) as machine:
            result = self._gather(machine, box)
        rows = min(rows, math.prod(shape))
        ranks = min(k, entries // max(1, rows))
        if rows * ranks < spec.size:
            first = f"the first {rows} of {math.prod(shape)} rows"
            self.say(f"showing {ranks} of {k} entries for {first}; pass -o to write them all")
        return tables.head(self.contents, result, rows, ranks), Outcome(machine.choice, share)

    def write(self, name: str, overwrite: bool, append: bool = False) -> Outcome:
        write, place = format_of(name).write, Place.of(name.rstrip("/"))
        if (path := place.on_disk()) is None:
            destinations.check_url(name, self.spec.inputs)
            return self._write_store(RemoteFolder(place), overwrite, append)
        destinations.check_path(path, name, self.spec.inputs)
        with claimed(path, name):
            if write is None:
                return self._write_store(LocalFolder(path), overwrite, append)
            if path.exists() and not overwrite:
                raise FileExistsError(f"{name} exists; pass --overwrite to replace it")
            format_of(name).check(self.contents)
            with self.machine_for(1) as machine, self._watching(self._describe_inputs()):
                self._check_memory(machine, name)
                result = self._gather(machine, whole(self.spec.batch))
            with blamed(path), drafted(path, like=path) as draft:
                write(draft, self.contents, result)
        return Outcome(machine.choice, 1)

    def _write_store(self, folder: Folder, overwrite: bool, append: bool) -> Outcome:
        from dtopk.jobs.stores.store import Store  # Zarr loads slower than a small job runs

        spec, described = self.spec, self._describe_inputs()
        job = spec.options | {"inputs": [shard for data in described for shard in data]}
        store = Store(folder, job, self.contents)
        against_growth = partial(appending.objection, spec, described)
        is_resumed = not overwrite and store.resume(self._matches, against_growth, append)
        share, earlier = self._share(store.missing()) if is_resumed else 1, None
        if store.earlier:
            published, earlier_job = store.earlier
            earlier = Earlier(spec, published, appending.shape_of(spec, earlier_job))
            share = min(share, 1 - earlier.share)
            old, count = len(earlier_job["inputs"]), len(job["inputs"])
            self.say(f"appending: {count - old} of {count} shards are new")
        with self.machine_for(share) as machine:
            if not is_resumed:
                shape = planning.block_shape(spec, machine.capacity(spec))
                store.begin([shape[axis] for axis in spec.output_axes])
            blocks, missing = len(store.blocks()), store.missing()
            if missing and (finished := blocks - len(missing)):
                self.say(f"resuming: {finished} of {blocks} blocks are already finished")
            if draft := store.draft:
                with self._watching(described, draft.forget):
                    writers = [self._writing(draft, box, earlier) for box in missing]
                    share = self._fill(machine, writers, draft, earlier) if missing else 0
        store.finish()
        return Outcome(machine.choice, share, len(missing), blocks)

    def _fill(
        self,
        machine: Machine,
        blocks: Sequence[tuple[Box, Callable[[Result], None]]],
        draft: "Draft",
        earlier: Earlier | None,
    ) -> float:
        """Computes `blocks` of a draft, and returns the share of the input that it read."""
        plan = planning.plan(self.spec, blocks, machine.capacity(self.spec), draft, earlier)
        if plan.resumed:
            self.say(f"resuming: checkpoints cover {plan.resumed:.0%} of the input")
        machine.compute(plan.graph, plan.end)
        return plan.read

    def _writing(
        self, draft: "Draft", box: Box, earlier: Earlier | None
    ) -> tuple[Box, Callable[[Result], None]]:
        """The block of the result that is `box` of the output, and what writes it there."""
        axes = self.spec.output_axes
        block = tuple(box[axes.index(axis)] for axis in range(len(axes)))
        contents, rows = self.contents, block[: len(self.spec.batch)]
        if earlier and isinstance(contents, Keeping):
            recall = earlier.recall(draft.fields, rows, contents.hides_missing)
            encode = contents.encoder(rows, recall)
        else:
            encode = contents.encoder(rows)
        return block, partial(draft.deliver, box, encode)

    def _gather(self, machine: Machine, rows: Box) -> Result:
        if not self.spec.size:
            return self.spec.empty(extent(rows))
        blocks = [(rows + whole(self.spec.answer), tuple)]
        plan = planning.plan(self.spec, blocks, machine.capacity(self.spec))
        return tuple(machine.compute(plan.graph, plan.end)[0])

    def _share(self, blocks: Iterable[Box]) -> float:
        """That of the rows which `blocks` of the output belong to. Several may have the same."""
        start, stop = self.spec.axis, self.spec.axis + len(self.spec.answer)
        rows = {str(own): own for own in (block[:start] + block[stop:] for block in blocks)}
        count = sum(math.prod(extent(own)) for own in rows.values())
        return count / max(1, math.prod(self.spec.batch))

    def _check_memory(self, machine: Machine, name: str) -> None:
        size = self.spec.result_bytes(self.spec.batch)
        if size > _ALWAYS_FITS and size * _COPIES_WHILE_GATHERING > (
            limit := machine.memory_limit()
        ):
            raise ValueError(
                f"cannot write {name}: a result of {format_bytes(size)} is too large to gather in "
                f"{format_bytes(limit)} of memory; write a .zarr instead"
            )

    def _describe_inputs(self) -> list[list[Any]]:
        return [data.describe() for data in self.spec.inputs]

    def _matches(self, recorded: Sequence[Any]) -> bool:
        """Whether a store's record of the shards of all inputs, one after another, still holds."""
        shards = iter(recorded)
        inputs = self.spec.inputs
        matching = all(data.matches(list(islice(shards, len(data.shards)))) for data in inputs)
        return matching and next(shards, None) is None

    @contextmanager
    def _watching(
        self, described: list[list[Any]], on_change: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Fails if an input has changed by the end. That is then also why anything else failed."""

        def check() -> None:
            for data, before in zip(self.spec.inputs, described, strict=True):
                if not data.matches(before):
                    on_change()  # it may yet be put back as it was
                    which = data.path if len(data.shards) == 1 else f"a shard beside {data.path}"
                    raise OSError(f"{which} changed during the job, so its result was discarded")

        try:
            yield
        except OSError:
            check()
            raise
        check()
