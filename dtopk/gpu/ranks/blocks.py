"""Launches `kernels/ranks/pick.cu`, with a block or a team of blocks for each group of rows."""

from typing import NamedTuple

import numpy as np

from dtopk.gpu.neighbors.params import address_of
from dtopk.gpu.ranks import tuning
from dtopk.gpu.ranks.launching import RESERVED_BYTES, Call, RowAccess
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
    places: int

    @property
    def threads(self) -> int:
        return self.side * self.crew

    @property
    def bins(self) -> int:
        return self.crew * self.bins_per_thread

    @property
    def bin_bytes(self) -> int:
        return self.side * (self.bins + SPARE_BINS) * self.layout.position_bytes

    @property
    def static_bytes(self) -> int:
        warp_bytes = (WARP + 1) * self.layout.position_bytes
        return self.side * _row_bytes(self.layout, self.places) + self.threads // WARP * warp_bytes

    def resident(self, dynamic_bytes: int) -> int:
        shared_bytes = dynamic_bytes + self.static_bytes
        return self.layout.resident(tuning.TUNING.residents, self.threads, shared_bytes)

    def macros(self, n: int, dynamic_bytes: int) -> dict[str, int]:
        layout = self.layout
        vector_loads = 2 if layout.key_bytes == 1 or n <= 8 * self.crew else 4
        return {
            "THREADS": self.threads,
            "BLOCKS": self.resident(dynamic_bytes),
            "ROWS": self.side,
            "BINS_PER_THREAD": self.bins_per_thread,
            "DRAWS": clamp(power_below(n / self.crew / 16), 1, 4),
            "LOADS": 8 if layout.strided else vector_loads,
        }


def in_blocks(call: Call, n: int, filtered: bool) -> None:
    """Selects among about `n` entries of each row. If it is `filtered`, those are in a list."""
    layout, tuned, places = call.layout, tuning.TUNING, len(call.ranks.shares)
    switches = {"FILTERED": filtered, "RESUMED": False, "MARKS": call.marks is not None}
    shape = _shape_for(layout, n, places)
    if filtered:  # a list is short, and a team spends its time on adding up bins
        shape = shape._replace(bins_per_thread=8)
    groups = ceil_div(layout.rows, shape.side)
    group_bytes = n * shape.side * (layout.entry_bytes if filtered else layout.key_bytes)
    at_once = shape.resident(2 * shape.bin_bytes) * layout.device.multiprocessors
    team = max(min(at_once // groups, group_bytes // tuned.share_bytes), 1)
    if team < 4 and n * shape.side <= tuned.block_n:
        _alone(call, shape, n, layout.rows, **switches)
        return

    slots, room = groups * shape.side, round_up(min(n // 32 + 65536, 2 * n), 16)
    targets, sums = slots * call.ranks.length, 2 * groups * shape.bin_bytes
    counters = call.xp.zeros(sums + groups * layout.position_bytes, np.uint8)
    call.set(team=team, list_room=room, sums=counters, arrivals=address_of(counters) + sums)
    call.reserve(lists=slots * room * layout.entry_bytes)
    call.reserve(extremes=16 * targets * team, parts=targets * PART_BYTES)
    macros = shape.macros(n, 2 * shape.bin_bytes) | switches
    call.launch("pick", groups * team, 2 * shape.bin_bytes, team > 1, TEAMED=True, **macros)
    shape, parts = Shape(layout, 1, tuned.threads, 8, 1), layout.rows * call.ranks.length
    switches |= {"FILTERED": False, "RESUMED": True}
    _alone(call, shape, 64 * shape.threads, parts, **switches)


def _shape_for(layout: RowAccess, n: int, places: int) -> Shape:
    tuned, device = tuning.TUNING, layout.device
    side, most_threads, items = 1, tuned.threads, tuned.items
    if layout.side_by_side:
        side = min(tuned.across_bytes // layout.key_bytes, power_above(layout.inner), 16)
        room = min(device.shared_bytes // 5, MOST_STATIC_BYTES - 12288)
        side = min(side, power_below(room / _row_bytes(layout, places)))
        most_threads = tuned.across_threads
    if layout.rows < device.multiprocessors and n * layout.rows <= tuned.small_elements:
        most_threads, items = MOST_THREADS, items // 8
    # A team's two sets of bins may take three quarters of shared memory.
    most_bins = power_below(device.shared_bytes * 3 / 8 / layout.position_bytes)
    most_threads = min(most_threads, most_bins // 8)
    side = min(side, max(most_threads // WARP, 1))
    crew = clamp(power_below(n / items), WARP, max(most_threads // side, WARP))
    # The more bins, the fewer entries each place has to list.
    is_fine = places > 2 or n > tuned.fine_n * crew // WARP
    per_thread = 16 if is_fine and 16 * side * crew <= most_bins else 8
    return Shape(layout, side, crew, per_thread, places)


def _row_bytes(layout: RowAccess, places: int) -> int:
    """A bound on a `RowState` of the kernel, but for what that has for each warp."""
    fields = 2 * layout.entry_bytes + 4 * layout.position_bytes + 2 * max(layout.key_bytes, 4)
    target_bytes = round_up(fields + 16, max(layout.entry_bytes, 8))
    return 2 * power_above(places) * target_bytes + 2 * layout.entry_bytes + 128


def _alone(call: Call, shape: Shape, n: int, rows: int, **switches: int) -> None:
    """A block takes each group, and lists as much as it can without crowding out other blocks."""
    layout, entry_bytes = call.layout, shape.side * call.layout.entry_bytes
    # In most data, the bins of the ranks are less than eight times as full as the mean.
    needed = min(8 * (shape.places + 1) * n // shape.bins + 128, n // 4)
    blocks = shape.resident(shape.bin_bytes + needed * entry_bytes)
    share = layout.device.shared_bytes // blocks
    taken = shape.bin_bytes + shape.static_bytes + RESERVED_BYTES
    spare = (int(share * tuning.TUNING.spare_share) - taken) // entry_bytes
    wanted = max(needed, min(spare, n // (2 if shape.places > 1 else 8)))
    if shape.places > 1 and shape.side == 1:  # each place that finds no room costs another round
        wanted = max(wanted, 2 * needed)
    if call.ranks.indexed and shape.places == 1:  # a fuller bin has ties, to be counted
        wanted = min(wanted, 3 * needed)
    room = max(min(wanted, (share - taken) // entry_bytes) // 16 * 16, 64)
    call.set(list_room=room)
    shared_bytes = shape.bin_bytes + room * entry_bytes
    macros = shape.macros(n, shared_bytes) | switches
    groups = ceil_div(rows, shape.side)
    call.launch("pick", min(groups, 1 << 20), shared_bytes, TEAMED=False, **macros)
