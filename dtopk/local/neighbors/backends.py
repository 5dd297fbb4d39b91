"""What a search for neighbours needs of a device, and the choice between the two."""

from typing import Protocol

from dtopk.arrays import Array, is_cupy
from dtopk.core.scoring import Prepared, Search
from dtopk.cpu import neighbors as cpu
from dtopk.gpu import neighbors as gpu


class Backend(Protocol):
    """Vectors are contiguous rows of one of `scoring.ELEMENTS`, and there is at least one.

    All arrays are on the current device. Beyond its results and a prepared copy, a call takes about
    `room` bytes.
    """

    def tile_bytes(self) -> int:
        """The `room` that there is now."""

    def most_rows(self, width: int, room: int) -> int:
        """How much of a base one call can take."""

    def prepare(self, base: Array, metric: str) -> Prepared | None:
        """A copy in half precision, and what goes with it, if that makes later searches quicker."""

    def nearest(
        self, queries: Array, base: Array, search: Search, prepared: Prepared | None, room: int
    ) -> tuple[Array, Array]:
        """The float64 scores and the rows of the nearest, in order, for `1 <= k <= len(base)`.

        Ties go to the lower row. Padding is NaN and -1.
        """

    def narrow(self, scores: Array) -> Array:
        """Contiguous scores, rounded to float32."""


def backend_for(x: Array) -> Backend:
    return gpu if is_cupy(x) else cpu
