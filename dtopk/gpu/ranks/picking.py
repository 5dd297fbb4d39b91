"""Chooses and launches the kernels that find the entries at given ranks."""

import math

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.order import Order
from dtopk.core.ranks import Picked, Ranks
from dtopk.gpu.neighbors.params import address_of
from dtopk.gpu.ranks import tuning
from dtopk.gpu.ranks.launching import Call, Layout
from dtopk.gpu.recipe import MOST_THREADS, WARP, ceil_div, clamp, power_above, power_below, round_up

MOST_PLACES = 128  # that one launch takes
TARGET_BYTES = 128  # a bound on what `pick.cu` keeps for each rank in shared memory
SPARE_BYTES = 128  # and on its spare bins
PART_BYTES, FILTERED_BYTES = 24, 64  # bounds on the records of `params.cuh`


def pick(rows: Array, where: Array | None, order: Order, ranks: Ranks) -> Picked:
    xp, batch = namespace(rows), rows.shape[:2]
    if len(ranks.shares) > MOST_PLACES:
        bits, places, counts = zip(
            *(pick(rows, where, order, r) for r in batches(ranks)), strict=True
        )
        joined = xp.concatenate(places, -1) if ranks.indexed else None
        return Picked(xp.concatenate(bits, -1), joined, counts[0])

    shape = (*batch, ranks.length)
    positions = xp.empty(shape, np.int64) if ranks.indexed else None
    picked = Picked(xp.empty(shape, order.unsigned), positions, xp.empty(batch, np.int64))
    call, tuned = Call(rows, where, order, ranks), tuning.TUNING
    call.set(values=picked.bits, indices=positions, counts=picked.counts)
    n = call.layout.n
    if n <= tuned.tiny_n:
        call.launch("pick_tiny", ceil_div(call.layout.rows, 128), THREADS=128, ITEMS=power_above(n))
        return picked
    if n <= tuned.short_bytes // max(call.layout.key_bytes, 4) and _in_warps(call):
        return picked
    is_long = n >= tuned.filtered_n and rows.nbytes >= tuned.filtered_bytes
    filtered = is_long and len(ranks.shares) == 1 and not call.layout.strided
    if filtered:
        n = _filter(call, rows, where, order, ranks)
    _select(call, rows, n, ranks.length, filtered)
    return picked


def batches(ranks: Ranks) -> list[Ranks]:
    cuts = (slice(at, at + MOST_PLACES) for at in range(0, len(ranks.shares), MOST_PLACES))
    return [ranks._replace(shares=ranks.shares[cut], offsets=ranks.offsets[cut]) for cut in cuts]


def _in_warps(call: Call) -> bool:
    """Launches a warp for each row, unless rows that lie side by side have no room to be turned."""
    layout, tuned = call.layout, tuning.TUNING
    needed = ceil_div(layout.n, WARP)
    step = max(power_below(needed) // 4, 2)  # so that few lengths need a kernel of their own
    items, key_bytes = round_up(needed, step), max(layout.key_bytes, 4)
    across = layout.side_by_side and layout.inner >= tuned.short_across // 2
    threads = WARP * (tuned.short_across if across else tuned.short_along)
    shared_bytes = across * (threads * items + WARP) * key_bytes
    if shared_bytes + threads * key_bytes > layout.device.shared_bytes:
        return False
    registers = round_up(items * key_bytes // 4 + tuned.short_registers, 8)
    blocks = _resident(layout, 65536 // registers, threads, shared_bytes)
    whole = items if layout.n == items * WARP else items - step
    macros = {
        "THREADS": threads,
        "BLOCKS": blocks,
        "ITEMS": items,
        "WHOLE": whole,
        "ACROSS": across,
    }
    call.launch("pick_short", ceil_div(layout.rows * WARP, threads), shared_bytes, **macros)
    return True


def _filter(call: Call, rows: Array, where: Array | None, order: Order, ranks: Ranks) -> int:
    """Lists what lies between two entries of a sample, and returns about how much that is."""
    xp, layout, tuned = namespace(rows), call.layout, tuning.TUNING
    n, threads = layout.n, tuned.filter_threads
    draws = clamp(power_below(tuned.draws_scale * n ** (2 / 3)), threads, tuned.most_draws)
    sample = xp.empty((1, layout.rows, draws), order.unsigned)
    sample_where = None if where is None else xp.empty(sample.shape, bool)
    call.set(draws=draws, sample=sample, sample_where=sample_where)
    call.set(filtered=xp.empty(layout.rows * FILTERED_BYTES, np.uint8))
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
    call.set(
        bracket_room=room, bracketed=xp.empty(layout.rows * room * layout.entry_bytes, np.uint8)
    )
    slots = tuned.filter_slots
    threads = min(
        threads, power_below(layout.device.shared_bytes // 2 // slots // layout.entry_bytes)
    )
    shared_bytes = threads * slots * layout.entry_bytes
    blocks = _resident(layout, 1536, threads, shared_bytes)
    # One wave of blocks is quickest, unless the rows divide it unevenly.
    wave = blocks * layout.device.multiprocessors
    wanted = (1 if wave % layout.rows <= wave // 16 else tuned.filter_waves) * wave // layout.rows
    team = clamp(wanted, 1, ceil_div(n * layout.key_bytes, tuned.share_bytes))
    call.set(team=team)
    macros = {
        "THREADS": threads,
        "BLOCKS": blocks,
        "LOADS": min(layout.key_bytes, 4),
        "SLOTS": slots,
    }
    call.launch("filter", layout.rows * team, shared_bytes, **macros)
    return max(int(between / draws * n), 1)


def _select(call: Call, like: Array, n: int, length: int, filtered: bool) -> None:
    """Launches `pick` for about `n` entries a row."""
    xp, layout, tuned = namespace(like), call.layout, tuning.TUNING
    device, entry_bytes = layout.device, layout.entry_bytes
    side, most_threads, items = 1, tuned.threads, tuned.items
    if layout.side_by_side:
        side = min(tuned.across_bytes // layout.key_bytes, power_above(layout.inner), 16)
        side = min(side, MOST_PLACES // power_above(ceil_div(length, 2)))
        most_threads, items = max(tuned.across_threads, side * WARP), tuned.across_items
    groups = ceil_div(layout.rows, side)
    if groups < device.multiprocessors and n * side * groups <= tuned.small_elements:
        most_threads, items = MOST_THREADS, items // 8
    elif length > 2:
        items //= 2  # which gives more bins
    crew = clamp(power_below(n / items), WARP, max(most_threads // side, WARP))
    threads = crew * side
    static_bytes = (
        side * (2 * power_above(ceil_div(length, 2)) + 1) + threads // WARP
    ) * TARGET_BYTES
    per_thread = 16 if n > tuned.fine_n * crew // WARP and device.shared_bytes > 1 << 17 else 8
    bin_bytes = threads * per_thread * layout.position_bytes
    macros = {"THREADS": threads, "ROWS": side, "BINS_PER_THREAD": per_thread, "RESUMED": False}
    macros |= {"FILTERED": filtered, "DRAWS": clamp(power_below(n / crew / 16), 1, 4)}
    macros["LOADS"] = 8 if layout.strided else 2 if layout.key_bytes < 4 or n <= 8 * crew else 4

    blocks = _resident(layout, tuned.residents, threads, 2 * bin_bytes + static_bytes)
    shares = n * side * (entry_bytes if filtered else layout.key_bytes) // tuned.share_bytes
    team = max(min(blocks * device.multiprocessors // groups, shares), 1)
    if team < 4 and n * side <= tuned.block_n:
        room = _list_room(
            layout, n if length > 2 else n // 4, side, threads, bin_bytes + static_bytes
        )
        shared_bytes = bin_bytes + SPARE_BYTES + side * room * entry_bytes
        blocks = _resident(layout, tuned.residents, threads, shared_bytes + static_bytes)
        call.set(list_room=room)
        macros |= {"BLOCKS": blocks, "TEAMED": False}
        call.launch("pick", min(groups, 1 << 20), shared_bytes, **macros)
        return

    slots, room = groups * side, round_up(min(n // 32 + 65536, 2 * n), 16)
    sums = 2 * groups * bin_bytes
    counters = xp.zeros(sums + groups * layout.position_bytes, np.uint8)
    call.set(team=team, list_room=room, sums=counters, arrivals=address_of(counters) + sums)
    call.set(extremes=xp.empty(2 * slots * length * team, np.uint64))
    call.set(lists=xp.empty(slots * room * entry_bytes, np.uint8))
    call.set(parts=xp.empty(slots * length * PART_BYTES, np.uint8))
    macros |= {"BLOCKS": blocks, "TEAMED": True}
    call.launch("pick", groups * team, 2 * bin_bytes + SPARE_BYTES, together=team > 1, **macros)

    threads = tuned.threads
    bin_bytes = threads * 8 * layout.position_bytes
    room = _list_room(layout, 16 * threads, 1, threads, bin_bytes + 4096)
    call.set(list_room=room)
    macros |= {"THREADS": threads, "ROWS": 1, "BINS_PER_THREAD": 8, "DRAWS": 1, "BLOCKS": 1}
    macros |= {"TEAMED": False, "FILTERED": False, "RESUMED": True}
    shared_bytes = bin_bytes + SPARE_BYTES + room * entry_bytes
    call.launch("pick", layout.rows * length, shared_bytes, **macros)


def _list_room(layout: Layout, n: int, side: int, threads: int, other_bytes: int) -> int:
    """How many entries of a row a block can list, without crowding out other blocks."""
    allowed = layout.device.shared_bytes * threads // tuning.TUNING.residents - other_bytes - 2048
    return max(min(n // 2, allowed // side // layout.entry_bytes) // 16 * 16, 64)


def _resident(layout: Layout, resident_threads: int, threads: int, shared_bytes: int) -> int:
    """How many blocks a multiprocessor can surely hold at once, up to so many threads."""
    device = layout.device
    by_threads = min(resident_threads, device.threads_per_multiprocessor) // threads
    most = 32 if device.threads_per_multiprocessor >= 2048 else 16
    return clamp(min(by_threads, device.shared_bytes // (shared_bytes + 1024)), 1, most)
