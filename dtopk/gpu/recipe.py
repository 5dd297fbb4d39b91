"""A problem for the GPU, and the recipe that solves it: kernel launches and their workspace."""

import math
import struct
from typing import NamedTuple

from dtopk.core.order import MANTISSA_BITS, Order
from dtopk.core.windows import Windows
from dtopk.gpu.nvrtc import Kernel
from dtopk.gpu.params import FIELDS, KernelParams, Params
from dtopk.gpu.tuning import Device, Tuning

ALIGNMENT = 16  # that the workspace needs
WARP = 32
MOST_THREADS = 1024
MOST_DRAWS = 1 << 19
LARGE_INPUT_BYTES = 1 << 29
_STRIDES = "outer_stride", "inner_stride", "stride"


class Limits(NamedTuple):
    """Which entries of each row compete. A width is 4 or 8, or 0 where there is no such array."""

    starts_bytes: int = 0  # of signed integers, one for each row, contiguous
    lengths_bytes: int = 0
    where_strides: tuple[int, int, int] | None = None  # of bools in the shape of the rows


class Segments(NamedTuple):
    """Cuts every row alike into parts, each of which gets its own row of the result."""

    per_row: int
    bound_bytes: int  # the width of the `per_row + 1` offsets, or of the group of each position
    shuffled: bool  # whether they are given by groups
    label_bytes: int = 0  # of the integers that the result holds in place of positions


class Problem(NamedTuple):
    shape: tuple[int, int, int]  # (outer, inner, n)
    strides: tuple[int, int, int]  # in bytes
    order: Order
    k: int | None  # None asks for every window's best
    sorted: bool = True
    index_bytes: int = 8
    windows: Windows | None = None
    start: int = 0
    limits: Limits | None = None  # with either of these, k may exceed n
    segments: Segments | None = None
    temperature: float = 0  # of a softmax over whole rows, if not 0; the winners must be sorted
    # The caller would rather have a result of shape (rows / interleaved, k, interleaved).
    interleaved: int = 1


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: bool  # all its blocks run at once
    starts_early: bool  # beside the launch before it, for which the kernel itself waits
    params: Params


class Recipe(NamedTuple):
    launches: tuple[Launch, ...]
    workspace_bytes: int
    is_interleaved: bool  # whether the result is laid out as the problem would rather have it


class RecipeBuilder:
    """A recipe being written. Strategies set its params, reserve regions and add launches."""

    def __init__(self, problem: Problem, device: Device, tuning: Tuning) -> None:
        self.device, self.tuning = device, tuning
        order, (outer, inner, n) = problem.order, problem.shape
        limits, segments = problem.limits or Limits(), problem.segments
        self.rows = outer * inner * (segments.per_row if segments else 1)
        self.n, self.key_bytes = n, order.unsigned.itemsize
        self.vector = tuning.vector_bytes // self.key_bytes
        strides = [stride // self.key_bytes for stride in problem.strides]
        where_strides = list(limits.where_strides or (0, 0, 0))
        if inner == 1:
            outer, inner, strides[1], where_strides[1] = 1, outer, strides[0], where_strides[0]
        shuffled = bool(segments and segments.shuffled)
        self.strided = (strides[2] != 1 and n > 1) or shuffled
        # Neighbouring rows are then closer in memory than neighbouring elements of one.
        self.side_by_side = self.strided and inner > 1 and abs(strides[1]) < abs(strides[2])
        self.switches = {
            "STRIDED": self.strided,  # a row cannot be read in vectors
            "RAGGED": problem.limits is not None,
            "MASKED": limits.where_strides is not None,
            "SEGMENTED": segments is not None,
            "SHUFFLED": shuffled,
            "WINDOWED": problem.windows is not None,
            "BY_MAGNITUDE": order.magnitude_mask != 0,
        }

        windows = problem.windows.count if problem.windows else 0
        self.k = problem.k or windows
        self.may_fall_short = problem.limits is not None or segments is not None
        # Slots start up to a vector before the row. Padding takes slots after it: one for each
        # empty window, or else for each rank and each draw that a short row may leave unfilled.
        padding = self.k + min(n // 16, MOST_DRAWS) + 256 if self.may_fall_short else windows
        self.slot_bits = (n + self.vector + padding).bit_length()
        self.position_bytes = 4 if self.slot_bits < 32 and not tuning.wide_positions else 8
        self.entry_bytes = next(b for b in (4, 8, 16) if 8 * (b - self.key_bytes) >= self.slot_bits)
        self._fields = dict.fromkeys(FIELDS, 0)
        self.set(rows=self.rows, outer=outer, inner=inner, n=n, k=self.k, slot_bits=self.slot_bits)
        self.set(sorted=problem.sorted, index_bytes=problem.index_bytes, **_order_fields(order))
        self.set(starts_bytes=limits.starts_bytes, lengths_bytes=limits.lengths_bytes)
        for name, stride, where_stride in zip(_STRIDES, strides, where_strides, strict=True):
            self.set(**{name: stride, f"where_{name}": where_stride})
        self.set(segment_count=segments.per_row if segments else 1, blocks_per_row=1, parts=1)
        if segments:
            self.set(bound_bytes=segments.bound_bytes, label_bytes=segments.label_bytes)
        self.mantissa_bits = 0  # of the logits, if there is a softmax
        if problem.temperature:
            self.mantissa_bits = MANTISSA_BITS[order.dtype.name]
            rate = struct.pack("d", 1 / (problem.temperature * math.log(2)))
            self.set(rate=struct.unpack("Q", rate)[0])
        self._launches: list[Launch] = []
        self._next_region = 0
        self._interleaved = problem.interleaved

    @property
    def params(self) -> Params:
        return KernelParams._make(self._fields.values())

    @property
    def may_start_early(self) -> bool:
        """Whether the next launch can, if its kernel waits for the one before it."""
        return bool(self._launches) and self.device.capability >= 90

    @property
    def has_large_input(self) -> bool:
        """Whether a sample saves more time than its launches take."""
        tuning = self.tuning
        return self.n > tuning.unsampled_n and self.rows * self.n > tuning.unsampled_elements

    def set(self, **fields: int) -> None:
        """Sets fields of the params for all later launches."""
        self._fields |= fields

    def reserve(self, **bytes_per_row: int) -> None:
        self.reserve_once(**{region: self.rows * size for region, size in bytes_per_row.items()})

    def reserve_once(self, **sizes: int) -> None:
        for region, size in sizes.items():
            self.set(**{region: self._next_region})
            self._next_region += round_up(size, 256)

    def interleave(self) -> bool:
        """For a kernel with `common/winners.cuh`. Says whether it is to interleave the result."""
        if self._interleaved > 1 and not self.mantissa_bits and self.rows < 1 << 31:
            self.set(interleaved=self._interleaved)
        return bool(self.params.interleaved)

    def has_room_for(self, bytes_per_row: int) -> bool:
        """Whether the workspace stays within a twentieth of a large input, and 7 k entries."""
        input_bytes = max(self.rows * self.n * self.key_bytes, LARGE_INPUT_BYTES)
        allowed = input_bytes // 20 + 7 * self.rows * self.k * max(self.entry_bytes, 8)
        return self._next_region + self.rows * bytes_per_row + 1024 <= allowed  # with alignment

    def columns_across(self, most: int) -> int:
        """How many neighbouring rows a block should read together, up to `most`."""
        return min(power_above(self._fields["inner"]), most) if self.side_by_side else 1

    def blocks_for(self, resident_threads: int, threads: int) -> int:
        """The blocks that make `resident_threads` on a multiprocessor, within any card's limit."""
        resident_threads = min(resident_threads, self.device.threads_per_multiprocessor)
        most = self.device.threads_per_multiprocessor // 64
        return clamp(resident_threads // threads, 1, most if most >= 32 else 16)

    def launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        cooperative: bool = False,
        starts_early: bool = False,
        **macros: int,
    ) -> None:
        macros |= {
            "KEY_BYTES": self.key_bytes,
            "ENTRY_BYTES": self.entry_bytes,
            "POSITION_BYTES": self.position_bytes,
            "VECTOR_BYTES": self.tuning.vector_bytes,
            "THREADS": threads,
            **self.switches,
        }
        kernel = Kernel(name, tuple(macros.items()))
        self._launches.append(
            Launch(kernel, blocks, threads, shared_bytes, cooperative, starts_early, self.params)
        )

    def launch_columns(
        self, name: str, across: int, slabs: int, threads: int, shared_bytes: int = 0, **macros: int
    ) -> None:
        """For a kernel that calls `join_chain`, and takes the tiles of `common/columns.cuh`."""
        self.set(blocks_per_row=slabs)
        band = max(self.tuning.band_rows // across, 1) if across > 1 else 1
        blocks = ceil_div(self.rows, across) * slabs
        macros |= {"ACROSS": across, "BAND": band}
        self.launch(name, blocks, threads, shared_bytes, False, self.may_start_early, **macros)

    def recipe(self) -> Recipe:
        return Recipe(tuple(self._launches), self._next_region, bool(self.params.interleaved))


def _order_fields(order: Order) -> dict[str, int]:
    spare = max(32 - 8 * order.unsigned.itemsize, 0)
    # Flipping the sign bit adds it, and flipping all bits subtracts from -1.
    reverses = order.flip & 1
    flip = (order.flip + reverses << spare) - reverses
    return {
        "magnitude_mask": order.magnitude_mask << spare,
        "negative_flip": order.negative_flip << spare,
        "scale": -1 if reverses else 1,
        "offset": flip + (order.rotation << spare),
        **{name: getattr(order, name) for name in ("floor", "ceiling", "worst", "padding")},
    }


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def clamp(a: int, low: int, high: int) -> int:
    return max(low, min(a, high))


def power_below(a: float) -> int:
    """The greatest power of two up to `a`, and at least 1."""
    return 1 << max(int(a).bit_length() - 1, 0)


def power_above(a: int) -> int:
    """The least power of two from `a` on."""
    return 1 << max(a - 1, 0).bit_length()
