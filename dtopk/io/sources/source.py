"""An array in one file. A source is only a description: the worker that reads opens the file."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, extent
from dtopk.io.sources.buffers import Buffers, shared_buffers
from dtopk.io.sources.chunking import steps
from dtopk.io.sources.decoding import Decoding
from dtopk.io.storage.errors import blaming
from dtopk.io.storage.paths import Place
from dtopk.io.storage.redaction import redacted
from dtopk.io.storage.versions import version_of

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True, eq=False)
class Source(ABC):
    place: Place
    key: str | None = None
    stored_shape: tuple[int, ...]  # the last axis is the contiguous one
    stored: np.dtype[Any]
    order: tuple[int, ...] | None = None  # the stored axis behind each of the user's, if another
    decoding: Decoding = field(default_factory=Decoding)
    linked: tuple[str, ...] = ()  # other files that hold some of the data
    indirect: tuple[str, ...] = ()  # yet others, which a store of version 1 does not stamp
    compressed_bytes: int | None = None  # None unless it is compressed
    versions: tuple[tuple[Place, str], ...] = ()  # of the files that this was parsed from
    buffers: Buffers = field(default_factory=shared_buffers, repr=False)
    # Names what a process remembers of the file, which may have changed when it is next opened.
    token: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    @property
    @abstractmethod
    def stored_grain(self) -> tuple[int, ...]:
        """The smallest box that is worth reading by itself."""

    @abstractmethod
    def fetch(self, box: Box) -> Array:
        """The stored numbers in `box`, which is along the stored axes and not empty."""

    def fetch_into(self, box: Box, out: Array) -> None:
        out[...] = self.fetch(box)

    @property
    def path(self) -> str:
        """For messages and records."""
        return redacted(self.place.root)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._for_user(self.stored_shape)

    @property
    def grain(self) -> tuple[int, ...]:
        return self._for_user(self.stored_grain)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.decoding.apply(np.empty(0, self.stored)).dtype
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        return self.compressed_bytes or math.prod(self.stored_shape) * self.stored.itemsize

    @property
    def is_table(self) -> bool:
        """Whether its file holds columns, which all run along its first axis."""
        return False

    @property
    def may_be_masked(self) -> bool:
        return self.dtype.kind in "iu" and (bool(self.decoding.gaps) or self.decoding.wide)

    def has_masked(self) -> bool:
        """`may_be_masked`, but a format whose metadata may leave that open reads the data."""
        return self.may_be_masked

    @property
    def may_need_width(self) -> bool:
        """Whether `dtype` may be too narrow for some values, which only reading them can tell."""
        return self.decoding.may_need_width(self.stored)

    def needs_width(self, box: Box) -> bool:
        return self.decoding.needs_width(self.fetch(box))

    def widened(self) -> Self:
        return replace(self, decoding=replace(self.decoding, wide=True))

    def holders(self) -> list[Place]:
        """The files or folders that hold its data, besides the `linked` and `indirect` ones."""
        return [self.place]

    def local_holders(self) -> list[Path]:
        return [path] if (path := self.place.on_disk()) else []

    def cut(self, axis: int, step: int) -> tuple[int, ...]:
        """The lengths of pieces of about `step` along `axis`."""
        return steps(self.shape[axis], step)

    def transposed(self, axes: Sequence[int]) -> Self:
        order = tuple(self.order[axis] if self.order else axis for axis in axes)
        return replace(self, order=None if order == tuple(sorted(order)) else order)

    def read(self, box: Box) -> Array:
        if 0 in extent(box):
            return np.empty(extent(box), self.dtype)
        with self.reading():
            block = self.decoding.apply(self.fetch(self._as_stored(box)))
        return block.transpose(self.order) if self.order else block

    def read_into(self, box: Box, out: Array) -> Array | None:
        """Fills `out`. Where integers are missing it returns their mask."""
        if self.order or not (self.decoding.changes_nothing and self.stored.isnative):
            out[...] = block = self.read(box)
            return np.ma.getmaskarray(block) if np.ma.isMaskedArray(block) else None
        if out.size:
            with self.reading():
                self.fetch_into(box, out.view(self.stored))
        return None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Fails if the file has changed, since this description would misread the new one."""
        with blaming(self.path, OSError):
            try:
                yield
            finally:
                if any(version_of(file) != version for file, version in self.versions):
                    raise OSError("it has changed since it was opened")

    def _for_user(self, stored: tuple[Item, ...]) -> tuple[Item, ...]:
        return tuple(stored[axis] for axis in self.order) if self.order else stored

    def _as_stored(self, box: Box) -> Box:
        return tuple(box[axis] for axis in np.argsort(self.order)) if self.order else box
