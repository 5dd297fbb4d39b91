"""Chooses and launches the kernels that find the entries at given ranks."""

import math

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.order import Order
from dtopk.core.ranks import Picked, Ranks
from dtopk.gpu.ranks import tuning
from dtopk.gpu.ranks.blocks import in_blocks
from dtopk.gpu.ranks.launching import MOST_PLACES, Call, is_aligned_alike
from dtopk.gpu.ranks.registers import in_registers
from dtopk.gpu.recipe import ceil_div, clamp, power_below

FILTERED_BYTES = 80  # a bound on that record of `params.cuh`


def pick(rows: Array, where: Array | None, order: Order, ranks: Ranks) -> Picked:
    xp = namespace(rows)
    if len(ranks.shares) <= MOST_PLACES:
        call, shape = Call(rows, where, order, ranks), (*rows.shape[:2], ranks.length)
        positions = xp.empty(shape, np.int64) if ranks.indexed else None
        picked = Picked(xp.empty(shape, order.unsigned), positions, xp.empty(shape[:2], np.int64))
        call.set(values=picked.bits, indices=positions, counts=picked.counts)
        if not in_registers(call, rows):
            _in_passes(call, rows, where, order)
        return picked
    parts = [pick(rows, where, order, some) for some in batches(ranks)]
    bits, positions, counts = zip(*parts, strict=True)
    joined = xp.concatenate(positions, -1) if ranks.indexed else None
    return Picked(xp.concatenate(bits, -1), joined, counts[0])


def batches(ranks: Ranks) -> list[Ranks]:
    cuts = (slice(at, at + MOST_PLACES) for at in range(0, len(ranks.shares), MOST_PLACES))
    return [ranks._replace(shares=ranks.shares[cut], offsets=ranks.offsets[cut]) for cut in cuts]


def mark_while_picking(
    rows: Array, where: Array | None, order: Order, ranks: Ranks, marks: Array
) -> bool:
    """Writes the marks of a single rank, and says whether it could.

    Passes over strided rows cannot, because their scattered stores cost more than another read.
    """
    call = Call(rows, where, order, ranks)
    call.set_marks(marks)
    if in_registers(call, rows):
        return True
    if can_mark := not call.layout.strided and is_aligned_alike(rows, marks):
        _in_passes(call, rows, where, order)
    return can_mark


def _in_passes(call: Call, rows: Array, where: Array | None, order: Order) -> None:
    layout, tuned = call.layout, tuning.TUNING
    least_n = tuned.indexed_filtered_n if call.ranks.indexed else tuned.filtered_n
    is_long = layout.n >= least_n and rows.nbytes >= tuned.filtered_bytes
    if not is_long or len(call.ranks.shares) > 1 or layout.strided:
        in_blocks(call, layout.n, filtered=False)
        return
    listed = _bracket(call, order, where is not None)
    _filter(call)
    in_blocks(call, listed, filtered=True)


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
    sigmas = math.sqrt(tuned.sigmas**2 + math.log(layout.rows))  # all rows wait for a miss
    margin = sigmas * math.sqrt(draws * share * (1 - share)) + sigmas**2 / 2
    offsets = fixed * draws - margin, fixed * draws + margin
    ends = ranks._replace(shares=ranks.shares * 2, offsets=offsets, paired=False)
    bits, positions, counts = pick(sample, sample_where, order, ends)
    call.set(sample_bits=bits, sample_positions=positions, sample_counts=counts)
    call.set(high_offset=offsets[0], low_offset=offsets[1])

    between = 2 * margin + 2
    room = min(int((between + 5 * math.sqrt(between)) / draws * n), n) + 2  # and its ends
    call.set(bracket_room=room)
    call.reserve(bracketed=layout.rows * room * layout.entry_bytes)
    return max(int(between / draws * n), 1)


def _filter(call: Call) -> None:
    """Lists what lies in the brackets."""
    layout, tuned = call.layout, tuning.TUNING
    column_bytes = tuned.filter_slots * layout.entry_bytes
    threads = min(tuned.filter_threads, power_below(layout.device.shared_bytes / 2 / column_bytes))
    blocks = layout.resident(1536, threads, threads * column_bytes)
    # One wave of blocks is quickest, unless the rows divide it unevenly.
    wave = blocks * layout.device.multiprocessors
    wanted = (1 if wave % layout.rows <= wave // 16 else tuned.filter_waves) * wave // layout.rows
    team = clamp(wanted, 1, ceil_div(layout.n * layout.key_bytes, tuned.share_bytes))
    call.set(team=team)
    macros = {"THREADS": threads, "BLOCKS": blocks, "SLOTS": tuned.filter_slots}
    macros["MARKS"] = call.marks is not None
    loads = min(layout.key_bytes, 4)
    call.launch("filter", layout.rows * team, threads * column_bytes, LOADS=loads, **macros)
