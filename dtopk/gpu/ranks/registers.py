"""Launches `kernels/ranks/pick_short.cu`, with some lanes of a warp for each row."""

from dtopk.arrays import Array
from dtopk.gpu.ranks import tuning
from dtopk.gpu.ranks.launching import RESERVED_BYTES, Call, moves_in_vectors
from dtopk.gpu.recipe import WARP, ceil_div, clamp, power_above, power_below, round_up

PIVOTING_LANES = 8  # at least, since they share a sample of 32 keys
PIVOTING_ROOM = 72  # a bound on the keys that they keep in shared memory
MOST_THREADS = 512  # so that each may have 128 registers


def in_registers(call: Call, rows: Array) -> bool:
    """Launches nothing and says so if a block's passes suit the rows better."""
    layout, ranks, tuned = call.layout, call.ranks, tuning.TUNING
    key_bytes = max(layout.key_bytes, 4)
    row_bytes = layout.n * key_bytes
    across = layout.side_by_side and layout.inner >= tuned.short_across // 2
    # A block of such rows is large, and fewer lanes for each let more blocks run at once.
    is_packed = across and row_bytes <= PIVOTING_LANES * tuned.sorted_lane_bytes
    lane_bytes = tuned.sorted_lane_bytes if is_packed else tuned.lane_bytes
    lanes = min(power_above(ceil_div(row_bytes, lane_bytes)), WARP)
    needed = ceil_div(layout.n, lanes)
    items = round_up(needed, max(power_below(needed) // 4, 4))  # few lengths need their own kernel

    searches = ranks.length if ranks.indexed else len(ranks.shares)
    can_sort = items * key_bytes <= tuned.sorted_lane_bytes
    if row_bytes > tuned.short_bytes or (not can_sort and searches > tuned.most_searches):
        return False
    sorts = can_sort and (lanes < PIVOTING_LANES or searches > 1 + (lanes > PIVOTING_LANES))

    threads = clamp(across * lanes * tuned.short_across, tuned.short_threads, MOST_THREADS)
    quads = lanes * (items // 4 | 1) | 1  # of a row in shared memory, as in `crew.cuh`
    dynamic_bytes = (across or sorts) * threads // lanes * quads * 4 * key_bytes
    shared_bytes = dynamic_bytes + (not sorts) * threads // lanes * PIVOTING_ROOM * key_bytes
    if shared_bytes + RESERVED_BYTES > layout.device.shared_bytes:
        return False
    moved = (rows,) if call.marks is None else (rows, call.marks)
    registers = items * key_bytes // 4 * (1 + (sorts and ranks.indexed)) + tuned.short_registers
    call.launch(
        "pick_short",
        ceil_div(layout.rows * lanes, threads),
        dynamic_bytes,
        THREADS=threads,
        BLOCKS=layout.resident(65536 // round_up(registers, 8), threads, shared_bytes),
        LANES=lanes,
        ITEMS=items,
        WHOLE=layout.n // (4 * lanes) * 4,
        WIDTH=4 if not across and all(moves_in_vectors(a, 2, 4) for a in moved) else 1,
        ACROSS=across,
        SORTS=sorts,
        MARKS=call.marks is not None,
    )
    return True
