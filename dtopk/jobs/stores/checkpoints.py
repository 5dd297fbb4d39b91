"""The partial states that a draft keeps, so that a rerun need not read their input again.

A job cuts each row into numbered *parts*, by a grid that the draft records. A checkpoint is the
state of some rows after a range of those parts, and its name says which.
"""

import io
import json
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from zipfile import BadZipFile

import numpy as np

from dtopk.core.boxes import Box
from dtopk.jobs.stores.folders import blamed
from dtopk.local.transport import sendable
from dtopk.reductions.base import State

if TYPE_CHECKING:
    from dtopk.jobs.stores.draft import Draft


class Checkpoint(NamedTuple):
    rows: Box
    parts: range

    @property
    def name(self) -> str:
        sides = *self.rows, slice(self.parts.start, self.parts.stop)
        return "_".join(f"{side.start}-{side.stop}" for side in sides)


@dataclass(frozen=True)
class Shelf:
    """The checkpoints of one grid. It travels to workers."""

    draft: "Draft"
    name: str  # a random one, so that a task of an abandoned run cannot add to a new grid's

    @classmethod
    def found(cls, draft: "Draft") -> tuple[Self, dict[str, Any], list[Checkpoint]] | None:
        """The one that earlier runs have left, with its record and its checkpoints."""
        with blamed(draft.folder):
            if not (text := draft.folder.read(f"{draft.name}/grid.json")):
                return None
            record = json.loads(text)
            shelf = cls(draft, record["checkpoints"])
            return shelf, record, list(shelf._listed())

    @classmethod
    def new(cls, draft: "Draft", record: dict[str, Any]) -> Self:
        name = uuid.uuid4().hex[:8]
        with blamed(draft.folder):
            draft.check()
            text = json.dumps(record | {"checkpoints": name})
            draft.folder.write(f"{draft.name}/grid.json", text.encode())
        return cls(draft, name)

    def save(self, checkpoint: Checkpoint, state: State, replaced: Checkpoint | None) -> None:
        arrays = (sendable(x, on_host=True) for x in state)
        np.savez(file := io.BytesIO(), *arrays)
        with blamed(folder := self.draft.folder):
            self.draft.check()
            folder.write(self._file(checkpoint), file.getvalue())
            if replaced:
                folder.delete([self._file(replaced)])

    def load(self, checkpoint: Checkpoint) -> State:
        folder, file = self.draft.folder, self._file(checkpoint)
        with blamed(folder):
            data = folder.read(file)
            with (
                suppress(BadZipFile, EOFError, ValueError),
                np.load(io.BytesIO(data or b"")) as npz,
            ):
                return tuple(npz[name] for name in npz.files)
            self.draft.check()
            folder.delete([file])
            raise OSError(f"{file} was lost or damaged; run the command again")

    def _file(self, checkpoint: Checkpoint) -> str:
        return f"{self.draft.name}/{self.name}/{checkpoint.name}.npz"

    def _listed(self) -> Iterator[Checkpoint]:
        pattern = re.compile(rf"{self.draft.name}/{self.name}/([-\d_]+)\.npz")
        for match in filter(None, map(pattern.fullmatch, sorted(self.draft.folder.files()))):
            *rows, parts = (list(map(int, ends.split("-"))) for ends in match[1].split("_"))
            yield Checkpoint(tuple(slice(*ends) for ends in rows), range(*parts))
