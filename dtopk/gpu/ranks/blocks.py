"""Launches `kernels/ranks/pick.cu`, with a block or a team of blocks for each group of rows."""

from typing import NamedTuple

import numpy as np

from dtopk.gpu.neighbors.params import address_of
from dtopk.gpu.ranks import tuning
from dtopk.gpu.ranks.launching import Call, RowAccess
from dtopk.gpu.recipe import MOST_THREADS, WARP, ceil_div, clamp, power_above, power_below, round_up

MOST_STATIC_BYTES = 48 << 10  # of shared memory, on any card
PART_BYTES = 24  # of that record of `params.cuh`
SPARE_BINS = 4  # of each row


class Shape(NamedTuple):
    """That of a block."""

    layout: RowAccess
    side: int  # how many rows it takes
    crew: int  # the threads for each
    bins_per_thread: int
    places: int  # a power of two

    @property
    def threads(self) -> int:
        return self.side * self.crew

    @property
    def bin_bytes(self) -> int:
        bins = self.crew * self.bins_per_thread + SPARE_BINS
        return self.side * bins * self.layout.position_bytes

    @property
    def static_bytes(self) -> int:
        return self.side * _row_bytes(self.layout, self.places) + self.threads // WARP * 72

    def resident(self, dynamic_bytes: int) -> int:
        shared_bytes = dynamic_bytes + self.static_bytes
        return self.layout.resident(tuning.TUNING.residents, self.threads, shared_bytes)

    def macros(self, n: int, dynamic_bytes: int) -> dict[str, int]:
        layout = self.layout
        return {
            "THREADS": self.threads,
            "BLOCKS": self.resident(dynamic_bytes),
            "ROWS": self.side,
            "BINS_PER_THREAD": self.bins_per_thread,
            "DRAWS": clamp(power_below(n / self.crew / 16), 1, 4),
            "LOADS": 8
            if layout.strided
            else 2
            if layout.key_bytes < 4 or n <= 8 * self.crew
            else 4,
        }


def in_blocks(call: Call, n: int, filtered: bool) -> None:
    """Selects among about `n` entries of each row. If it is `filtered`, those are in a list."""
    layout, tuned = call.layout, tuning.TUNING
    shape = _shape_for(layout, n, len(call.ranks.shares))
    groups = ceil_div(layout.rows, shape.side)
    group_bytes = n * shape.side * (layout.entry_bytes if filtered else layout.key_bytes)
    at_once = shape.resident(2 * shape.bin_bytes) * layout.device.multiprocessors
    team = max(min(at_once // groups, group_bytes // tuned.share_bytes), 1)
    if team < 4 and n * shape.side <= tuned.block_n:
        _alone(call, shape, n, groups, FILTERED=filtered, RESUMED=False)
        return

    slots, room = groups * shape.side, round_up(min(n // 32 + 65536, 2 * n), 16)
    targets, sums = slots * call.ranks.length, 2 * groups * shape.bin_bytes
    counters = call.xp.zeros(sums + groups * layout.position_bytes, np.uint8)
    call.set(team=team, list_room=room, sums=counters, arrivals=address_of(counters) + sums)
    call.reserve(lists=slots * room * layout.entry_bytes)
    call.reserve(extremes=16 * targets * team, parts=targets * PART_BYTES)
    macros = shape.macros(n, 2 * shape.bin_bytes) | {"FILTERED": filtered, "RESUMED": False}
    call.launch("pick", groups * team, 2 * shape.bin_bytes, team > 1, TEAMED=True, **macros)
    shape = Shape(layout, 1, tuned.threads, 8, 1)
    parts = layout.rows * call.ranks.length
    _alone(call, shape, 64 * shape.threads, parts, FILTERED=False, RESUMED=True)


def _shape_for(layout: RowAccess, n: int, places: int) -> Shape:
    tuned, device = tuning.TUNING, layout.device
    side, most_threads, items = 1, tuned.threads, tuned.items
    if layout.side_by_side:
        side = min(tuned.across_bytes // layout.key_bytes, power_above(layout.inner), 16)
        room = min(device.shared_bytes // 5, MOST_STATIC_BYTES - 4096)
        side = min(side, power_below(room / _row_bytes(layout, power_above(places))))
        most_threads, items = tuned.across_threads, tuned.across_items
    if layout.rows < device.multiprocessors and n * layout.rows <= tuned.small_elements:
        most_threads, items = MOST_THREADS, items // 8
    elif places > 2:
        items //= 2
    # A team's two sets of bins may take three quarters of shared memory.
    most_bins = power_below(device.shared_bytes * 3 / 8 / layout.position_bytes)
    most_threads = min(most_threads, most_bins // 8)
    side = min(side, max(most_threads // WARP, 1))
    crew = clamp(power_below(n / items), WARP, max(most_threads // side, WARP))
    # The more bins, the fewer entries each place has to list.
    is_fine = places > 2 or n > tuned.fine_n * crew // WARP
    per_thread = 16 if is_fine and 16 * side * crew <= most_bins else 8
    return Shape(layout, side, crew, per_thread, power_above(places))


def _row_bytes(layout: RowAccess, places: int) -> int:
    """A bound on a `RowState` of the kernel, but for what that has for each warp."""
    fields = 2 * layout.entry_bytes + 5 * layout.position_bytes + 2 * max(layout.key_bytes, 4)
    return 2 * places * round_up(fields + 20, layout.entry_bytes) + 8 * layout.entry_bytes + 48


def _alone(call: Call, shape: Shape, n: int, groups: int, **switches: int) -> None:
    """A block takes each group, and lists as much as it can without crowding out other blocks."""
    layout, entry_bytes = call.layout, shape.side * call.layout.entry_bytes
    allowed = layout.device.shared_bytes * shape.threads // tuning.TUNING.residents
    if shape.places > 2 and shape.threads <= 128:  # an overflow costs more than idle threads do
        allowed = min(allowed * 3 // 2, layout.device.shared_bytes)
    allowed -= shape.bin_bytes + shape.static_bytes + 1024
    room = max(min(n // (2 if shape.places > 1 else 8), allowed // entry_bytes) // 16 * 16, 64)
    call.set(list_room=room)
    shared_bytes = shape.bin_bytes + room * entry_bytes
    macros = shape.macros(n, shared_bytes) | switches
    call.launch("pick", min(groups, 1 << 20), shared_bytes, TEAMED=False, **macros)
