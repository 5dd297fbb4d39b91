"""What a job computes: a reduction, and the files that it reads."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dtopk.arrays import Array
from dtopk.core import boxes
from dtopk.core.boxes import Box, Grid
from dtopk.io.inputs import Input
from dtopk.local.positions import unravel
from dtopk.reductions.base import Reduction

Result: TypeAlias = tuple[Array, ...]  # an array for each output, of shape `(*batch, *answer)`

# What a core could compute in the time that one entry takes to join the winners, or to leave them.
_OPERATIONS_PER_CANDIDATE = 500


class Spec:
    """Until it is written out, a result has the shape `(*batch, *answer)`.

    Each of the reduction's `arguments` is an input, an array in memory or None. `options` are all
    that the result depends on besides the inputs, for the record of a store. The `shape` of what
    is reduced is by default that of the first argument.
    """

    def __init__(
        self,
        reduction: Reduction,
        arguments: Sequence[Any],
        options: dict[str, Any],
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.reduction, self.arguments, self.options = reduction, arguments, options
        self.inputs = [x for x in arguments if isinstance(x, Input)]
        self.shape, axes = shape or self.inputs[0].shape, reduction.axes
        self.kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        self.batch, self.answer = tuple(self.shape[axis] for axis in self.kept), reduction.answer
        self.axis = axes[0] if len(axes) == 1 else len(self.batch)  # of `answer`, in an output
        self.outputs = reduction.outputs

    @property
    def operands(self) -> Sequence[Input]:
        """The inputs that go to the device."""
        return self.inputs

    @property
    def operations(self) -> float:
        """The arithmetic that reading the input does not hide, in multiplications and additions.

        Of a row in random order, about `k ln(n / k)` entries are among the best so far.
        """
        if not self.size or self.inputs[0].host_only:
            return 0
        passing = 1 + math.log(max(1, math.prod(self.shape) / self.size))
        return self.size * passing * _OPERATIONS_PER_CANDIDATE

    def shape_for(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """That of what would be reduced if the inputs had these `shapes`."""
        return shapes[0]

    def shard_counts(self, job: Mapping[str, Any]) -> list[int]:
        """How many of the shards in the record of a `job` belong to each of its inputs."""
        return [len(job["inputs"])]

    def grid(self, size: int, device: str) -> Grid:
        """Cuts what is reduced into chunks that take about `size` bytes to read."""
        axes = self.reduction.axes
        chunks = dict(enumerate(self.inputs[0].chunks(size, axes)))
        if self.reduction.needs_contiguous_chunks:
            chunks |= zip(axes, boxes.contiguous_chunks([chunks[a] for a in axes]), strict=True)
        return boxes.grid_of(chunks.values())

    def reader(self, box: Box, device: str) -> Callable[[], Sequence[Any]]:
        """What a task calls for each argument's piece of `box`. It holds only what it needs."""
        pieces = []
        layout = self.reduction.layout(len(self.shape)).values()
        for x, axes in zip(self.arguments, layout, strict=False):
            if x is not None:
                own = tuple(
                    slice(0, size) if axis is None else box[axis]
                    for axis, size in zip(axes, x.shape, strict=True)
                )
                where = device if any(x is operand for operand in self.operands) else "cpu"
                x = x.reader(own, where) if isinstance(x, Input) else x[own]
            pieces.append(x)
        return partial(_read, pieces)

    @property
    def input_bytes(self) -> int:
        return sum(data.nbytes for data in self.inputs)

    @property
    def size(self) -> int:
        return math.prod((*self.batch, *self.answer))

    def result_bytes(self, batch: Iterable[int]) -> int:
        return self.reduction.result_bytes(math.prod(batch))

    def empty(self, batch: Iterable[int]) -> Result:
        """A result without entries."""
        shape = *batch, *self.answer
        return tuple(np.empty(shape, output.dtype) for output in self.outputs)

    def spliced(self, batch: Sequence[Any], answer: Sequence[Any]) -> tuple[Any, ...]:
        """Something for each axis of an output, from the same for `batch` and for `answer`."""
        return boxes.spliced(batch, self.axis, answer)

    @property
    def output_axes(self) -> tuple[int, ...]:
        """Transposes a result into an output."""
        ndim = len(self.batch)
        return self.spliced(range(ndim), range(ndim, ndim + len(self.answer)))


def count_of(k: int | str, length: int) -> int:
    """`k` is a number, or a percentage of `length` such as "2.5%"."""
    return math.ceil(Fraction(k[:-1]) * length / 100) if isinstance(k, str) else k


def positions_along(axis: int, positions: Array, row: Mapping[int, int]) -> Array:
    """From `positions` in a flattened row, whose axes have the lengths `row`. Padding stays -1."""
    if len(row) == 1:
        return positions
    along = unravel(positions.clip(0), list(row.values()))[list(row).index(axis)]
    return np.where(positions < 0, -1, along)


def _read(pieces: Sequence[Any]) -> list[Any]:
    return [piece() if callable(piece) else piece for piece in pieces]
