"""Packs `RankParams` of `kernels/ranks/params.cuh`, and launches on CuPy's current stream."""

import struct
import sys
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.order import Order
from dtopk.core.ranks import Ranks
from dtopk.gpu import nvrtc, params, program
from dtopk.gpu.neighbors.params import address_of
from dtopk.gpu.nvrtc import Kernel
from dtopk.gpu.recipe import Limits, Problem, RecipeBuilder, clamp, power_above
from dtopk.gpu.tuning import TUNING, Device

_OWN = nvrtc.fields_of("ranks/params.cuh", "RankParams : KernelParams")
_FIELDS = [*params.POINTERS, *params.FIELDS, *_OWN]
_OFFSETS = {name: 8 * number for number, name in enumerate(_FIELDS)}
_INTEGER, _FLOAT = struct.Struct("q").pack_into, struct.Struct("d").pack_into
MOST_PLACES = 128  # that one launch takes
RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block
Macros = tuple[tuple[str, int], ...]


class RowAccess(NamedTuple):
    """What the kernels know about some rows before they are given any buffer."""

    rows: int
    inner: int  # how many of them are evenly spaced
    n: int
    key_bytes: int
    entry_bytes: int
    position_bytes: int
    strided: bool
    side_by_side: bool  # neighbouring rows lie closer than neighbouring entries
    device: Device
    macros: Macros
    packed: bytes

    def resident(self, resident_threads: int, threads: int, shared_bytes: int) -> int:
        """How many blocks a multiprocessor can surely hold at once, up to so many threads."""
        device = self.device
        by_threads = min(resident_threads, device.threads_per_multiprocessor) // threads
        most = 32 if device.threads_per_multiprocessor >= 2048 else 16
        by_memory = device.shared_bytes // (shared_bytes + RESERVED_BYTES)
        return clamp(min(by_threads, by_memory), 1, most)


class Call:
    """Launches on one set of rows. Fields keep their values from one launch to the next."""

    def __init__(self, rows: Array, where: Array | None, order: Order, ranks: Ranks) -> None:
        where_strides = None if where is None else where.strides
        self.layout = _layout(rows.shape, rows.strides, where_strides, order, ranks, describe())
        self._packed = bytearray(self.layout.packed)
        self._arrays: list[Array] = []  # which must outlive the launches that use them
        self.xp, self.ranks = namespace(rows), ranks
        self.marks: Array | None = None
        self.set(input=rows, where=where)

    def set(self, **fields: Array | int | float | None) -> None:
        for name, value in fields.items():
            if isinstance(value, float):
                _FLOAT(self._packed, _OFFSETS[name], value)
            elif isinstance(value, int):
                _INTEGER(self._packed, _OFFSETS[name], value)
            elif value is not None:
                self._arrays.append(value)
                _INTEGER(self._packed, _OFFSETS[name], address_of(value))

    def reserve(self, **sizes: int) -> None:
        """Sets fields to so many bytes of new memory each."""
        self.set(**{name: self.xp.empty(size, np.uint8) for name, size in sizes.items()})

    def set_marks(self, marks: Array) -> None:
        """`marks` has the shape of the rows."""
        self.marks, (outer, inner, along) = marks, marks.strides
        inner = outer if marks.shape[1] == 1 else inner  # as the common parameters count such rows
        self.set(
            marks=marks, marks_outer_stride=outer, marks_inner_stride=inner, marks_stride=along
        )

    def launch(
        self, name: str, blocks: int, shared_bytes: int = 0, together: int = False, **macros: int
    ) -> None:
        """`together` makes all blocks run at the same time."""
        kernel = Kernel(f"ranks/{name}", (*macros.items(), *self.layout.macros))
        launch(kernel, blocks, shared_bytes, bytes(self._packed), bool(together))


def moves_in_vectors(array: Array, axis: int, width: int) -> bool:
    """Whether every run of `width` elements along `axis` is contiguous, whole and aligned."""
    steps = [array.strides[a] for a in range(3) if a != axis and array.shape[a] > 1]
    aligned = not any(step % (width * array.itemsize) for step in (address_of(array), *steps))
    return aligned and array.strides[axis] == array.itemsize and array.shape[axis] % width == 0


def is_aligned_alike(rows: Array, marks: Array) -> bool:
    """Whether each vector of the contiguous `rows` has its marks in an aligned vector too."""
    steps = [(rows.strides[a], marks.strides[a]) for a in range(2) if rows.shape[a] > 1]
    pairs = (address_of(rows), address_of(marks)), *steps
    return marks.strides[2] == 1 and not any((a - b * rows.itemsize) % 16 for a, b in pairs)


def describe() -> Device:
    return program.describe(sys.modules["cupy"].cuda.runtime.getDevice())


def launch(kernel: Kernel, blocks: int, shared_bytes: int, packed: bytes, together: bool) -> None:
    program.launch_alone(kernel, blocks, shared_bytes, packed, together)


@lru_cache(maxsize=1024)
def _layout(
    shape: tuple[int, int, int],
    strides: tuple[int, int, int],
    where_strides: tuple[int, int, int] | None,
    order: Order,
    ranks: Ranks,
    device: Device,
) -> RowAccess:
    limits = None if where_strides is None else Limits(where_strides=where_strides)
    common = RecipeBuilder(Problem(shape, strides, order, 1, limits=limits), device, TUNING)
    base, key_bytes, position_bytes = common.params, common.key_bytes, common.position_bytes
    entry_bytes = power_above(key_bytes + position_bytes) if ranks.indexed else max(key_bytes, 4)
    places = power_above(len(ranks.shares))
    macros = common.switches | {
        "KEY_BYTES": key_bytes,
        "ENTRY_BYTES": entry_bytes,
        "POSITION_BYTES": position_bytes,
        "VECTOR_BYTES": 16,
        "INDEXED": ranks.indexed,
        "SKIPS_NAN": ranks.least_key(order) > 0,
        "PLACES": places,
    }

    terms = list(chain(*zip(ranks.shares, ranks.offsets, strict=True)))
    packed = bytearray(8 * (len(_FIELDS) + 2 * places))
    packed[_OFFSETS["rows"] : _OFFSETS["least_key"]] = params.pack(base)
    own = ranks.least_key(order), ranks.length, 1 + ranks.paired, ranks.less, ranks.back
    struct.pack_into("3Q2dq", packed, _OFFSETS["least_key"], *own, -1)
    struct.pack_into(f"{len(terms)}d", packed, 8 * len(_FIELDS), *terms)
    side_by_side = common.strided and base.inner > 1 and abs(base.inner_stride) < abs(base.stride)
    sizes = base.rows, base.inner, base.n, key_bytes, entry_bytes, position_bytes
    return RowAccess(
        *sizes, common.strided, side_by_side, device, tuple(macros.items()), bytes(packed)
    )
