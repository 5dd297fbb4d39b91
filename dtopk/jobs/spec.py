"""What a job computes, in terms that let it be planned without knowing which it is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, Grid
from dtopk.io.inputs import Input
from dtopk.reductions.base import Output

Candidates: TypeAlias = tuple[Array, ...]  # a plain tuple, which survives any trip between workers
Result: TypeAlias = tuple[Array, ...]  # an array for each output, of shape `(*batch, *answer)`
INDICES = Output("indices", np.dtype(np.int64), -1, is_position=True)


class Division(NamedTuple):
    """A question cut into tasks. They travel to workers, and so hold only what they need."""

    bands: Grid  # of the batch
    parts: Callable[[Box], Iterable[Callable[[], Candidates]]]  # of a band, in order along the row
    merge: Callable[[Sequence[Candidates]], Candidates]
    finish: Callable[[Box, Candidates], Result]  # a band, on the host


class Question(ABC):
    """Until it is written out, a result has the shape `(*batch, *answer)`."""

    options: dict[str, Any]  # all that the result depends on, besides the inputs
    inputs: Sequence[Input]
    batch: tuple[int, ...]
    answer: tuple[int, ...]  # what each row gets: `(k,)`, or `(groups, k)`
    axis: int  # where `answer` stands in an output
    outputs: tuple[Output, ...]

    @property
    @abstractmethod
    def operations(self) -> float:
        """The arithmetic that reading the input does not hide, in multiplications and additions."""

    @abstractmethod
    def division(self, size: int, device: str) -> Division:
        """Tasks that read about `size` bytes each."""

    @property
    def operands(self) -> Sequence[Input]:
        """The inputs that go to the device."""
        return self.inputs

    @property
    def input_bytes(self) -> int:
        return sum(data.nbytes for data in self.inputs)

    @property
    def size(self) -> int:
        return math.prod((*self.batch, *self.answer))

    def result_bytes(self, batch: Iterable[int]) -> int:
        return math.prod((*batch, *self.answer)) * sum(o.dtype.itemsize for o in self.outputs)

    def empty(self, batch: Sequence[int]) -> Result:
        """A result without entries."""
        return tuple(np.empty((*batch, *self.answer), output.dtype) for output in self.outputs)

    def spliced(self, batch: Sequence[Any], answer: Sequence[Any]) -> tuple[Any, ...]:
        """Something for each axis of an output, from the same for `batch` and for `answer`."""
        return (*batch[: self.axis], *answer, *batch[self.axis :])

    @property
    def output_axes(self) -> tuple[int, ...]:
        """Transposes a result into an output."""
        ndim = len(self.batch)
        return self.spliced(range(ndim), range(ndim, ndim + len(self.answer)))
