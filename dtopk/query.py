"""What a call asks for, checked, in the form that every layer below the entry points takes."""

from typing import NamedTuple

from dtopk.order import Order
from dtopk.windows import Windows


class Query(NamedTuple):
    order: Order
    k: int | None  # None asks for the best entry of every window, in window order
    sorted: bool = True
    windows: Windows | None = None  # None asks for the exact answer
    clamped: bool = False  # lets a row of unknown length turn out shorter than k

    @property
    def length(self) -> int:
        """How many entries a row of the answer has."""
        if self.k is not None:
            return self.k
        assert self.windows is not None
        return self.windows.count
