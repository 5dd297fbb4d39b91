"""What a reduction is. `dtopk.dispatch` runs one on arrays, and `dtopk.jobs` on files."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array
from dtopk.core.boxes import Box, whole
from dtopk.local.positions import ravel

# What is known of some rows after part of them has been read. A plain tuple with an array first
# lets Dask and dask-cuda see its size and its device, and send it without pickling.
State: TypeAlias = tuple[Any, ...]
# For each axis of an operand, the axis of the input that it runs along. None keeps it in one piece.
Axes: TypeAlias = Sequence[int | None]
UNKNOWN_LENGTH = 1 << 56  # of a row that `rereads`, with the gaps between its chunks


class Output(NamedTuple):
    """One array of a result."""

    name: str
    dtype: np.dtype[Any]
    fill: Any = None  # what it holds where nothing was found, if one value always says so
    is_position: bool = False  # it holds positions in the row, and -1 for padding
    is_masked: bool = False


class Region(NamedTuple):
    """Where a chunk lies in the input."""

    rows: Box  # along the axes of the batch
    origin: Sequence[int]  # along the axes of the row
    row_shape: Sequence[int]  # of the whole row; its first entry is -1 where that is not known

    @property
    def start(self) -> int:
        """The position of its first entry in the flattened row."""
        return int(ravel(self.origin, self.row_shape))


Chunk: TypeAlias = tuple[Sequence[Any], Region]  # the piece of each operand, and where it lies


class Reduction(ABC):
    """An operation that reads each row in chunks, in any grouping, and gives one answer for it.

    The *row* is the input's `axes`, flattened in C order, and the *batch* is its other axes. A
    reduction is a frozen dataclass of checked options, and holds no data. Its methods never change
    their arguments, since Dask may run a task twice.
    """

    axes: tuple[int, ...]

    @property
    @abstractmethod
    def outputs(self) -> tuple[Output, ...]:
        """The arrays that `finalize` returns, each of shape `(*batch, *answer)`."""

    @property
    def answer(self) -> tuple[int, ...]:
        """The shape of what each row gets."""
        return ()

    @abstractmethod
    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        """The state after reading one chunk. `arrays` has its piece of each operand."""

    @abstractmethod
    def combine(self, states: Sequence[State], in_order: bool) -> State:
        """One state for several of the same rows.

        `in_order` promises that all entries behind each state lie before those behind the next.
        """

    @abstractmethod
    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        """The outputs for `rows`, from the state that has read all of them."""

    def state_bytes(self, rows: int) -> int:
        """How large the state of so many rows can get. The shape of the tree follows from it."""
        return self.result_bytes(rows)

    def result_bytes(self, rows: int) -> int:
        return rows * math.prod(self.answer) * sum(out.dtype.itemsize for out in self.outputs)

    def layout(self, ndim: int) -> Mapping[str, Axes]:
        """The name and the axes of each operand, where the first one has `ndim` axes.

        An operand broadcasts to its axes. One that is no array goes to every chunk as it is.
        """
        return {"x": range(ndim)}

    def run(self, arrays: Sequence[Any], shape: Sequence[int]) -> tuple[Array, ...]:
        """The outputs for an input of `shape` that is in memory, and so is one chunk."""
        rows = whole([size for axis, size in enumerate(shape) if axis not in self.axes])
        at = Region(rows, [0] * len(self.axes), [shape[axis] for axis in self.axes])
        return self.finalize(self.chunk(arrays, at), rows)

    def fold(
        self, chunks: Iterable[Chunk], earlier: Sequence[State], in_order: bool, room: int
    ) -> State:
        """One state for `earlier` and then `chunks`, holding about `room` bytes of states."""
        held: list[State] = []
        size = 0
        for state in self.scan(chunks, earlier, in_order):
            held.append(state)
            # Waiting until the states have doubled keeps the cost of all merges linear.
            if (size := size + _bytes_of(state)) > max(room, 2 * _bytes_of(held[0]) - 1):
                held = [self.combine(held, in_order)] if held[1:] else held
                size = _bytes_of(held[0])
            del state
        return self.combine(held, in_order) if held[1:] else held[0]

    def scan(
        self, chunks: Iterable[Chunk], earlier: Sequence[State], in_order: bool
    ) -> Iterator[State]:
        """States that together cover `earlier` and then `chunks`, which one task reads in turn.

        A reduction overrides this where what it has seen lets it do less with the next chunk.
        `chunks` is a sequence if they are all in memory, and so can be read twice.
        """
        yield from earlier
        for arrays, at in chunks:
            yield self.chunk(arrays, at)

    @property
    def rereads(self) -> bool:
        """Whether rows that come in several chunks take several `passes`.

        Then no chunk waits for its origin: along an axis of unknown length, the origins are only
        in the right order, and far apart.
        """
        return False

    def passes(self, rows: Box) -> tuple["Reduction", int]:
        """What runs the first pass over `rows`, and how many there are. The last is finalized."""
        raise NotImplementedError

    def following(self, state: State) -> "Reduction":
        """What runs the next pass, once this one has ended in `state`. It holds what was found."""
        raise NotImplementedError

    def reads(self, at: Region) -> bool:
        """Whether a later pass needs this chunk. If not, it is not computed again."""
        return True

    @property
    def needs_contiguous_chunks(self) -> bool:
        """Whether each chunk must be one stretch of the flattened row."""
        return False

    @property
    def needs_order(self) -> bool:
        """Whether `combine` must get its states in the order of the row."""
        return False

    @property
    def is_shiftable(self) -> bool:
        """Whether a chunk's origin only shifts the positions that come second in a state."""
        return False

    @property
    def reach(self) -> range | None:
        """The positions in the row that can matter, if not all do. Other chunks are not read."""
        return None

    def check_length(self, state: State, n: int) -> None:
        """Checks what the call could not, as it did not know the row's length `n`."""
        return


def _bytes_of(state: State) -> int:
    return sum(getattr(item, "nbytes", 0) for item in state)
