"""The interface of the two back ends, and the choice between them."""

from typing import Protocol

from dtopk import cpu, gpu
from dtopk.arrays import Array, Pair, is_cupy
from dtopk.order import Order
from dtopk.windows import Windows


class Backend(Protocol):
    """Selects along the last axis of `rows`, whose device is the current one.

    `rows` holds `order.bits` of the data. It has shape `(outer, inner, n)`, none of them 0, and any
    strides. Where the user's axis is not the contiguous one, `inner` usually is. Results are new,
    contiguous arrays of the winners' bits and their int64 positions, row after row.
    """

    def select(self, rows: Array, k: int, order: Order, sorted: bool) -> Pair:
        """The best `k` of each row, for `1 <= k <= n`. Ties go to the lower position."""

    def select_windows(
        self, rows: Array, k: int | None, order: Order, windows: Windows, start: int
    ) -> Pair:
        """The best entry of each window, for rows that begin at `start` of the whole row.

        With `k` None these come in window order. Otherwise `1 <= k <= windows.count`, and the best
        `k` of them come sorted. A window that `rows` has no part in holds padding.
        """


def backend_for(x: Array) -> Backend:
    return gpu if is_cupy(x) else cpu
