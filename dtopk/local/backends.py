"""The interface of the two back ends, and the choice between them."""

from functools import cache
from importlib import import_module
from typing import Protocol

from dtopk import cpu
from dtopk.arrays import Array, Candidates, is_cupy
from dtopk.core.order import Order
from dtopk.core.quantiles import Quantiles
from dtopk.core.ranks import Intervals, Picked, Ranks, Tally
from dtopk.core.windows import Windows
from dtopk.cpu import ragged as cpu_ragged


class Backend(Protocol):
    """Selects along the last axis of `rows`, whose device is the current one.

    `rows` holds `order.bits` of the data. It has shape `(outer, inner, n)`, none of them 0, and any
    strides. Where the user's axis is not the contiguous one, `inner` usually is. Results are new,
    contiguous arrays of the winners' bits and their int64 positions, row after row.
    """

    def select(self, rows: Array, k: int, order: Order, sorted: bool) -> Candidates:
        """The best `k` of each row, for `1 <= k <= n`. Ties go to the lower position."""

    def select_windows(
        self, rows: Array, k: int | None, order: Order, windows: Windows, start: int
    ) -> Candidates:
        """The best entry of each window, for rows that begin at `start` of the whole row.

        With `k` None these come in window order. Otherwise `1 <= k <= windows.count`, and the best
        `k` of them come sorted. A window that `rows` has no part in holds padding.
        """


class RaggedBackend(Protocol):
    """Selects among some of the entries of `rows`, which are as for `Backend`.

    `k` is at least 1 and may exceed `n`. Results end in padding, even if they are not `sorted`.
    Arrays of integers are contiguous, int32 or int64, and on the device of `rows`. Whatever they
    hold, no kernel leaves its arrays, and the host never waits for a GPU. `labels` has one entry
    for each position, and stands for it in the result, though ties still go by position.
    """

    def select_within(
        self,
        rows: Array,
        k: int,
        order: Order,
        sorted: bool,
        starts: Array | None,
        lengths: Array | None,
        where: Array | None,
    ) -> Candidates:
        """The best of each row's range, which is clipped to it. Shape `(outer * inner, k)`.

        `starts` and `lengths` have one entry for each row. `where` is bools of the shape of `rows`,
        with any strides.
        """

    def select_segments(
        self,
        rows: Array,
        k: int,
        order: Order,
        sorted: bool,
        offsets: Array,
        labels: Array | None = None,
    ) -> Candidates:
        """The best between ascending `offsets`. Shape `(outer * inner, len(offsets) - 1, k)`."""

    def select_groups(
        self,
        rows: Array,
        k: int,
        order: Order,
        sorted: bool,
        groups: Array,
        num_groups: int,
        labels: Array | None = None,
    ) -> Candidates:
        """The best of each group. Shape `(outer * inner, num_groups, k)`.

        `groups` has one entry for each position. One outside `[0, num_groups)` is in no group.
        """


class RankBackend(Protocol):
    """Order statistics of `rows`, which are as for `Backend`. The host never waits for a GPU.

    `where` is bools of the shape of `rows`, with any strides. Only its true entries count.
    """

    def pick(self, rows: Array, where: Array | None, order: Order, ranks: Ranks) -> Picked:
        """The entries at `ranks` of each row. Ties go to the lower position."""

    def mark(self, rows: Array, where: Array | None, order: Order, cut: Picked, out: Array) -> None:
        """Sets the bools `out` where an entry ranks at or before the one that its row has in `cut`.

        The position of that entry may lie outside the row, as it does for a chunk.
        """

    def mask(
        self, rows: Array, where: Array | None, order: Order, ranks: Ranks, out: Array
    ) -> None:
        """Does `mark` with what `pick` finds at one rank, and may save a read."""

    def tally(
        self,
        rows: Array,
        where: Array | None,
        order: Order,
        intervals: Intervals,
        positions: Array | int,
        into: Tally,
    ) -> None:
        """Adds a chunk to a tally. `positions` is that of its first entry, or int64 for each."""

    def interpolate(
        self, picked: Picked, competing: Array | int, quantiles: Quantiles, weighted: bool
    ) -> tuple[Array, Array | None]:
        """The quantiles along a new first axis, and if `weighted` the weights of the upper entries.

        `competing` is how many entries of each row would count if NaN did.
        """


def rank_backend_for(x: Array) -> RankBackend:
    return import_module("dtopk.gpu.ranks" if is_cupy(x) else "dtopk.cpu.ranks")


def ragged_backend_for(x: Array) -> RaggedBackend:
    return import_module("dtopk.gpu.ragged") if is_cupy(x) else cpu_ragged


def backend_for(x: Array) -> Backend:
    return _gpu() if is_cupy(x) else cpu


@cache
def _gpu() -> Backend:
    from dtopk import gpu  # which a program without a GPU should not wait for

    return gpu
