"""Sparse matrices as SciPy and AnnData save them: three arrays, in a file of any format."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, extent
from dtopk.io.sources.source import Source
from dtopk.io.storage.errors import as_damage, needing
from dtopk.io.storage.paths import Place

_INDEX_BYTES = 4
_BOUNDS_AT_ONCE = 1 << 22


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseSource(Source):
    """Its boxes are SciPy's CSR arrays, or CSC arrays if it is transposed."""

    entries: int

    @staticmethod
    def checked(shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) != 2:
            raise ValueError(f"it is a sparse array of shape {shape}, but only matrices are read")
        return shape

    @property
    def nbytes(self) -> int:
        return self.entries * (self.dtype.itemsize + _INDEX_BYTES) + 8 * self.stored_shape[0]

    @property
    def stored_bytes(self) -> int:
        return self.compressed_bytes or self.nbytes

    def read(self, box: Box) -> Array:
        import scipy.sparse

        if 0 in extent(box):
            return scipy.sparse.csr_array(extent(box), dtype=self.dtype)
        with self.reading():
            block = self.fetch(self._as_stored(box))
        return block.T if self.order else block


@dataclass(frozen=True, kw_only=True, eq=False)
class CsrSource(SparseSource):
    """CSR, and CSC as the CSR of the transpose."""

    PARTS: ClassVar = ("data", "indices", "indptr")
    data: Source
    indices: Source
    indptr: Source

    @classmethod
    def of(
        cls, place: Place, key: str | None, layout: str, shape: tuple[int, ...], *parts: Source
    ) -> "CsrSource":
        with needing("sparse", "a sparse array"):
            import scipy.sparse  # noqa: F401
        data, indices, indptr = parts
        shape = cls.checked(shape)[:: -1 if layout == "csc" else 1]
        if indptr.shape != (shape[0] + 1,) or data.shape != indices.shape:
            raise ValueError("it is damaged: the parts of its sparse matrix do not fit together")
        is_compressed = any(part.compressed_bytes for part in parts)
        return cls(
            place=place,
            key=key,
            stored_shape=shape,
            # SciPy has no arrays of half precision.
            stored=np.dtype(np.float32) if data.dtype == np.float16 else data.dtype,
            order=(1, 0) if layout == "csc" else None,
            entries=data.shape[0],
            compressed_bytes=sum(part.stored_bytes for part in parts) if is_compressed else None,
            linked=tuple({path: None for part in parts for path in part.linked}),
            indirect=tuple({path: None for part in parts for path in part.indirect}),
            data=data,
            indices=indices,
            indptr=indptr,
        )

    @property
    def stored_grain(self) -> tuple[int, ...]:
        return 1, self.stored_shape[1]

    def holders(self) -> list[Place]:
        parts = self.data, self.indices, self.indptr
        return list({str(place): place for part in parts for place in part.holders()}.values())

    def local_holders(self) -> list[Path]:
        parts = self.data, self.indices, self.indptr
        return list({path: None for part in parts for path in part.local_holders()})

    def cut(self, axis: int, step: int) -> tuple[int, ...]:
        """Pieces with as many bytes as `step` average rows, since some rows are far longer."""
        rows = self.stored_shape[0]
        if axis != (1 if self.order else 0) or step >= rows:
            return super().cut(axis, step)
        edges, budget = [np.array([0, rows])], self.nbytes / rows * step
        for start in range(0, rows, _BOUNDS_AT_ONCE):
            stop = min(start + _BOUNDS_AT_ONCE, rows) + 1
            before = self.indptr.read((slice(start, stop),)).astype(float)
            before = before * (self.dtype.itemsize + _INDEX_BYTES) + 8 * np.arange(start, stop)
            edges.append(start + 1 + np.flatnonzero(np.diff(before // budget)))
        return tuple(np.diff(np.unique(np.concatenate(edges))).tolist())

    def fetch(self, box: Box) -> Array:
        import scipy.sparse

        def part(source: Source, start: int, stop: int) -> Array:
            if start == stop:
                return np.empty(0, source.dtype)
            return source.decoding.apply(source.fetch((slice(start, stop),)))

        rows, columns = box
        bounds = part(self.indptr, rows.start, rows.stop + 1)
        first, last, width = int(bounds[0]), int(bounds[-1]), self.stored_shape[1]
        if not 0 <= first <= last <= self.entries or (bounds[1:] < bounds[:-1]).any():
            raise ValueError("it is damaged: the bounds of its rows are out of order")
        values, indices = part(self.data, first, last), part(self.indices, first, last)
        parts = values.astype(self.dtype, copy=False), indices, bounds - bounds[0]
        with as_damage("it", ValueError):
            block = scipy.sparse.csr_array(parts, (len(bounds) - 1, width))
            block.check_format()  # compiled code will trust the indices
        return block if extent(box)[1] == width else block[:, columns]
