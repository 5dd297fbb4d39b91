"""Arrays in storage. A source is only a description: whichever worker reads it opens the file."""

import math
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from dtopk.arrays import Array
from dtopk.graph.blocks import Box

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SHORTEST_READ = 64 << 10  # bytes; storage delivers shorter runs far below its full speed


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    path: str  # absolute, or a URL
    key: str | None
    shape: tuple[int, ...]  # as stored: the last axis is the contiguous one
    stored: np.dtype[Any]
    transposed: bool = False  # whether the user's array has the axes in reverse, as in Fortran
    holds_bfloat16: bool = False
    packing: dict[str, Any] = field(default_factory=dict)  # the attributes that xarray decodes by
    units: str | None = None  # of the decoded numbers, where the file says
    linked: tuple[str, ...] = ()  # other files that hold some of the data

    @property
    @abstractmethod
    def grain(self) -> tuple[int, ...]:
        """The smallest box that is worth reading by itself."""

    @abstractmethod
    def fetch(self, box: Box) -> Array:
        """The stored values in `box`."""

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._decode(np.zeros(1, self.stored)).dtype
        return dtype

    def read(self, box: Box) -> Array:
        try:
            return self._decode(self.fetch(box))
        except MemoryError:
            raise
        except Exception as error:  # each codec has its own errors, and none names the file
            raise OSError(f"cannot read {self.path}: {error}") from error

    def read_into(self, box: Box, out: Array) -> None:
        out[...] = self.read(box)

    def _decode(self, block: Array) -> Array:
        block = np.require(block, block.dtype.newbyteorder("="), "A")
        # NumPy's formats have no name for bfloat16, and save it as two bytes of no type.
        if self.holds_bfloat16 or block.dtype == np.dtype("V2"):
            return block.view(BFLOAT16)
        if not self.packing:
            return block
        import xarray

        variable = xarray.Variable([f"axis{a}" for a in range(block.ndim)], block, self.packing)
        return xarray.decode_cf(xarray.Dataset({"block": variable}))["block"].to_numpy()


@dataclass(frozen=True, kw_only=True)
class Plain(Source):
    """Values that lie one after another in a file, from `offset` on."""

    offset: int

    @property
    def grain(self) -> tuple[int, ...]:
        grain, wanted = [], SHORTEST_READ // self.stored.itemsize
        for size in reversed(self.shape):
            grain.append(max(1, min(size, wanted)))
            wanted //= grain[-1]
        return tuple(reversed(grain))

    def fetch(self, box: Box) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self.stored)[box]
        # The mapping, and so the memory that it has touched, goes away with the chunk.
        return np.asarray(np.memmap(self.path, self.stored, "r", self.offset, self.shape))[box]

    def read_into(self, box: Box, out: Array) -> None:
        first = int(np.ravel_multi_index([part.start for part in box], self.shape))
        last = int(np.ravel_multi_index([part.stop - 1 for part in box], self.shape))
        if last - first + 1 != out.size or self.packing or not self.stored.isnative:
            return super().read_into(box, out)
        # Unlike a copy from a mapping, this takes no page faults, on which threads would queue.
        with Path(self.path).open("rb") as file:
            file.seek(self.offset + first * self.stored.itemsize)
            if file.readinto(out.reshape(-1).view(np.uint8)) < out.nbytes:
                raise OSError(f"cannot read {self.path}: it has been truncated")
        return None

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.stored.itemsize


@dataclass(frozen=True, kw_only=True)
class Deflated(Source):
    """A compressed member of a `.npz`, which can only be read from its start."""

    @property
    def grain(self) -> tuple[int, ...]:
        return self.shape

    def fetch(self, box: Box) -> Array:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{self.key}.npy") as member:
            whole = np.lib.format.read_array(member, allow_pickle=False)
        return (whole.T if self.transposed else whole)[box]


@dataclass(frozen=True, kw_only=True)
class Chunked(Source):
    chunks: tuple[int, ...]

    @property
    def grain(self) -> tuple[int, ...]:
        return self.chunks


class Zarr(Chunked):
    def fetch(self, box: Box) -> Array:
        import zarr

        # An array opened elsewhere would read as all fill values on a host that cannot see it.
        return zarr.open_array(self.path, path=self.key or "", mode="r")[box]


class Hdf5(Chunked):
    def fetch(self, box: Box) -> Array:
        import h5py

        with h5py.File(self.path, "r") as file:
            return file[self.key][box]
