"""Order statistics on a GPU. `dtopk.local.backends.RankBackend` describes the interface."""

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.order import Order
from dtopk.core.quantiles import METHODS, Quantiles
from dtopk.core.ranks import Intervals, Picked, Ranks, Tally
from dtopk.gpu.neighbors.params import address_of
from dtopk.gpu.ranks.launching import MOST_PLACES, Call, moves_in_vectors
from dtopk.gpu.ranks.picking import batches, mark_while_picking, pick
from dtopk.gpu.recipe import WARP, ceil_div, clamp, power_above

__all__ = ["interpolate", "mark", "mask", "pick", "tally"]

THREADS = 256
TALLY_THREADS = 512
TALLY_SHARE = 1 << 16  # elements that are worth the set-up of a block's table
_ONE_ENTRY = Ranks.kth(1)  # for the kernels that take no ranks


def interpolate(
    picked: Picked, competing: Array | int, quantiles: Quantiles, weighted: bool
) -> tuple[Array, Array | None]:
    xp, order, batch = namespace(picked.bits), quantiles.order, picked.counts.shape
    shape, rows = (len(quantiles.q), *batch), picked.counts.size
    values = xp.empty(shape, f"u{quantiles.dtype.itemsize}")
    weights = xp.empty(shape, np.float64) if weighted else None
    kind = "B" if order.dtype.name == "bfloat16" else order.dtype.kind
    for number, ranks in enumerate(batches(quantiles.ranks()) if rows else ()):
        first = number * MOST_PLACES
        bits = picked.bits.reshape(1, rows, -1)
        if bits.shape[-1] > ranks.length:
            bits = bits[..., 2 * first : 2 * first + ranks.length]
        call = Call(xp.ascontiguousarray(bits), None, order, ranks)
        call.set(counts=picked.counts, skipna=quantiles.skipna)
        call.set(**{"everything" if isinstance(competing, int) else "competing": competing})
        call.set(quantiles=address_of(values) + first * rows * values.itemsize)
        if weights is not None:
            call.set(weights=address_of(weights) + first * rows * 8)
        if step := METHODS[quantiles.method].step:
            call.set(stepped=1, **{f"step_{k}": float(v) for k, v in step._asdict().items()})
        macros = {"THREADS": THREADS, "KIND": ord(kind), "PICKS": quantiles.only_picks}
        call.launch("interpolate", ceil_div(rows, THREADS), **macros)
    return values.view(quantiles.dtype), weights


def mask(rows: Array, where: Array | None, order: Order, ranks: Ranks, out: Array) -> None:
    if not mark_while_picking(rows, where, order, ranks, out):
        mark(rows, where, order, pick(rows, where, order, ranks), out)


def mark(rows: Array, where: Array | None, order: Order, cut: Picked, out: Array) -> None:
    xp, call = namespace(rows), Call(rows, where, order, _ONE_ENTRY)
    layout = call.layout
    call.set(values=xp.ascontiguousarray(cut.bits), indices=xp.ascontiguousarray(cut.positions))
    call.set_marks(out)
    across = layout.side_by_side
    axis, width = 1 if across else 2, 16 // layout.key_bytes
    if not all(moves_in_vectors(array, axis, width) for array in (rows, out)):
        width = 1
    loads = (4 if width > 1 else 8) * (1 + across)
    needed = ceil_div(layout.rows, width) if across else ceil_div(layout.n, width * loads)
    lanes = min(power_above(needed), THREADS)
    rows_taken = lanes * width if across else THREADS // lanes
    stretches = ceil_div(layout.n, loads * (THREADS // lanes if across else lanes * width))
    groups = ceil_div(layout.rows, rows_taken)
    call.set(team=groups if across else stretches)
    macros = {"THREADS": THREADS, "ACROSS": across, "WIDTH": width, "LANES": lanes, "LOADS": loads}
    call.launch("mark", groups * stretches, **macros)


def tally(
    rows: Array,
    where: Array | None,
    order: Order,
    intervals: Intervals,
    positions: Array | int,
    into: Tally,
) -> None:
    if not into.counts.size:  # no rank is wanted, as for an empty q
        return
    xp, call = namespace(rows), Call(rows, where, order, _ONE_ENTRY)
    layout, (_, count, bins) = call.layout, into.counts.shape
    side = min(power_above(layout.inner), 16) if layout.side_by_side else 1
    threads = clamp(power_above(layout.n * side // 16), max(WARP, 8 * side), TALLY_THREADS)
    most_bits = 13 if layout.device.shared_bytes > 1 << 17 else 12
    slot_bits = clamp((min(bins, layout.n) * side).bit_length(), 6, most_bits)
    groups = ceil_div(layout.rows, side) * count
    team = clamp(
        2 * layout.device.multiprocessors // groups, 1, ceil_div(layout.n * side, TALLY_SHARE)
    )
    call.set(**{name: xp.ascontiguousarray(a) for name, a in intervals._asdict().items()})
    call.set(**{"origin" if isinstance(positions, int) else "labels": positions})
    call.set(intervals=count, bins=bins, team=team)
    call.set(bin_counts=into.counts, ends=into.ends, totals=into.totals)
    macros = {"THREADS": threads, "BLOCKS": 2, "ROWS": side, "SLOT_BITS": slot_bits}
    loads = 8 if layout.strided else min(layout.key_bytes, 4)
    call.launch("tally", groups * team, 8 << slot_bits, LOADS=loads, **macros)
