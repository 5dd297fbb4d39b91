"""Chooses and launches the kernels that find the entries at given ranks."""

import math

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.order import Order
from dtopk.core.ranks import Picked, Ranks
from dtopk.gpu.ranks import tuning
from dtopk.gpu.ranks.blocks import in_blocks
from dtopk.gpu.ranks.launching import MOST_PLACES, Call, moves_in_vectors
from dtopk.gpu.recipe import WARP, ceil_div, clamp, power_above, power_below, round_up

FILTERED_BYTES = 64  # a bound on that record of `params.cuh`
MOST_SORTED_BYTES = 128  # of a lane's keys, beyond which the sorting network runs out of registers


def pick(rows: Array, where: Array | None, order: Order, ranks: Ranks) -> Picked:
    if len(ranks.shares) <= MOST_PLACES:
        return pick_and_mark(rows, where, order, ranks, None)[0]
    xp, parts = namespace(rows), [pick(rows, where, order, some) for some in batches(ranks)]
    bits, positions, counts = zip(*parts, strict=True)
    joined = xp.concatenate(positions, -1) if ranks.indexed else None
    return Picked(xp.concatenate(bits, -1), joined, counts[0])


def batches(ranks: Ranks) -> list[Ranks]:
    cuts = (slice(at, at + MOST_PLACES) for at in range(0, len(ranks.shares), MOST_PLACES))
    return [ranks._replace(shares=ranks.shares[cut], offsets=ranks.offsets[cut]) for cut in cuts]


def pick_and_mark(
    rows: Array, where: Array | None, order: Order, ranks: Ranks, marks: Array | None
) -> tuple[Picked, bool]:
    """Also says whether the kernels could write the `marks` of a single rank on their way."""
    call, tuned = Call(rows, where, order, ranks), tuning.TUNING
    xp, layout, shape = call.xp, call.layout, (*rows.shape[:2], ranks.length)
    positions = xp.empty(shape, np.int64) if ranks.indexed else None
    picked = Picked(xp.empty(shape, order.unsigned), positions, xp.empty(shape[:2], np.int64))
    call.set(values=picked.bits, indices=positions, counts=picked.counts)
    marking = marks is not None and marks.strides[2] == 1 and where is None and not layout.strided
    if marking:
        call.set_marks(marks)

    if layout.n <= tuned.tiny_n:
        items = power_above(layout.n)
        call.launch("pick_tiny", ceil_div(layout.rows, 128), THREADS=128, ITEMS=items)
        return picked, False
    if layout.n <= tuned.short_bytes // max(layout.key_bytes, 4) and _in_warps(call, marking):
        return picked, marking
    is_long = layout.n >= tuned.filtered_n and rows.nbytes >= tuned.filtered_bytes
    if not is_long or len(ranks.shares) > 1 or layout.strided:
        in_blocks(call, layout.n, filtered=False)
        return picked, False

    marking = marking and all(moves_in_vectors(a, 2, 16 // layout.key_bytes) for a in (rows, marks))
    listed = _bracket(call, order, where is not None)
    team = _filter(call, marking)
    in_blocks(call, listed, filtered=True)
    if marking:
        call.set(team=team)
        switches = {"FILTERED": True, "RESUMED": False}
        call.launch("mend_marks", layout.rows * team, THREADS=256, LOADS=4, **switches)
    return picked, marking


def _in_warps(call: Call, marking: bool) -> bool:
    """Launches a warp for each row, unless its block would need too much shared memory."""
    layout, tuned = call.layout, tuning.TUNING
    needed, key_bytes = ceil_div(layout.n, WARP), max(layout.key_bytes, 4)
    sorts = len(call.ranks.shares) >= tuned.sorted_places + power_above(needed) // 16
    sorts &= not call.ranks.indexed and needed * key_bytes <= MOST_SORTED_BYTES
    if len(call.ranks.shares) > 2 * tuned.sorted_places and not (sorts or call.ranks.indexed):
        return False  # a block's passes serve all places at once
    # Few lengths need a kernel of their own.
    step = power_above(needed) // 2 if sorts else max(power_below(needed) // 4, 2)
    items = round_up(needed, step)
    across = layout.side_by_side and layout.inner >= tuned.short_across // 2
    threads = WARP * (tuned.short_across if across else tuned.short_along)
    shared_bytes = (across or sorts) * (threads * items + WARP) * key_bytes
    if shared_bytes + threads * key_bytes > layout.device.shared_bytes:
        return False
    registers = round_up(items * key_bytes // 4 * (1 + sorts) + tuned.short_registers, 8)
    macros = {"THREADS": threads, "ITEMS": items, "ACROSS": across, "SORTS": sorts}
    macros["BLOCKS"] = layout.resident(65536 // registers, threads, shared_bytes)
    macros["WHOLE"] = items if layout.n == items * WARP else items - step
    blocks = ceil_div(layout.rows * WARP, threads)
    call.launch("pick_short", blocks, shared_bytes, MARKS=marking, **macros)
    return True


def _bracket(call: Call, order: Order, masked: bool) -> int:
    """Picks two entries of a sample of each row, and returns about how many lie between them."""
    xp, layout, ranks, tuned = call.xp, call.layout, call.ranks, tuning.TUNING
    n, threads = layout.n, tuned.filter_threads
    draws = clamp(power_below(tuned.draws_scale * n ** (2 / 3)), threads, tuned.most_draws)
    sample = xp.empty((1, layout.rows, draws), order.unsigned)
    sample_where = xp.empty(sample.shape, bool) if masked else None
    call.set(draws=draws, sample=sample, sample_where=sample_where)
    call.reserve(filtered=layout.rows * FILTERED_BYTES)
    call.launch("draw", layout.rows * draws // threads, THREADS=threads)

    # How many draws rank before a place is binomial. The second term covers a rare place.
    fixed = ranks.offsets[0] / n
    share = min(max(ranks.shares[0] + fixed, 0), 1)
    margin = tuned.sigmas * math.sqrt(draws * share * (1 - share)) + tuned.sigmas**2 / 2
    offsets = fixed * draws - margin, fixed * draws + margin
    ends = ranks._replace(shares=ranks.shares * 2, offsets=offsets, paired=False)
    bits, positions, counts = pick(sample, sample_where, order, ends)
    call.set(sample_bits=bits, sample_positions=positions, sample_counts=counts)
    call.set(high_offset=offsets[0], low_offset=offsets[1])

    between = 2 * margin + 2
    room = min(int((between + 5 * math.sqrt(between)) / draws * n), n)
    call.set(bracket_room=room)
    call.reserve(bracketed=layout.rows * room * layout.entry_bytes)
    return max(int(between / draws * n), 1)


def _filter(call: Call, marking: bool) -> int:
    """Lists what lies in the brackets, and returns how many blocks shared each row."""
    layout, tuned = call.layout, tuning.TUNING
    column_bytes = tuned.filter_slots * layout.entry_bytes
    threads = min(tuned.filter_threads, power_below(layout.device.shared_bytes / 2 / column_bytes))
    blocks = layout.resident(1536, threads, threads * column_bytes)
    # One wave of blocks is quickest, unless the rows divide it unevenly.
    wave = blocks * layout.device.multiprocessors
    wanted = (1 if wave % layout.rows <= wave // 16 else tuned.filter_waves) * wave // layout.rows
    team = clamp(wanted, 1, ceil_div(layout.n * layout.key_bytes, tuned.share_bytes))
    call.set(team=team)
    macros = {"THREADS": threads, "BLOCKS": blocks, "SLOTS": tuned.filter_slots, "MARKS": marking}
    loads = min(layout.key_bytes, 4)
    call.launch("filter", layout.rows * team, threads * column_bytes, LOADS=loads, **macros)
    return team
