"""Order statistics on the CPU. `dtopk.local.backends.RankBackend` describes the interface."""

from typing import Any

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array
from dtopk.core.order import Order
from dtopk.core.quantiles import interpolate
from dtopk.core.ranks import Intervals, Picked, Ranks, Tally
from dtopk.cpu.loading import load

__all__ = ["interpolate", "mark", "pick", "tally"]


def pick(rows: Array, where: Array | None, order: Order, ranks: Ranks) -> Picked:
    if not _is_small(rows):
        picked: Picked = _compiled("picking").pick(rows, where, order, ranks)
        return picked
    keys = order.keys(rows)
    counted = keys >= ranks.least_key(order)
    if where is not None:
        counted &= where
    counts = counted.sum(-1, dtype=np.int64)
    positions = np.take_along_axis(np.lexsort((~keys, ~counted)), ranks.of(counts), -1)
    bits = np.take_along_axis(rows, positions, -1)
    bits[counts == 0], positions[counts == 0] = order.padding, -1
    return Picked(bits, positions if ranks.indexed else None, counts)


def mark(rows: Array, where: Array | None, order: Order, cut: Picked, out: Array) -> None:
    keys, (bits, positions, _) = order.keys, cut
    if not _is_small(rows):
        _compiled("marking").mark(rows, order, bits, positions, out)
    else:
        comes_in_time = np.arange(rows.shape[-1]) <= positions
        out[...] = np.where(comes_in_time, keys(rows) >= keys(bits), keys(rows) > keys(bits))
    if where is not None:
        out &= where


def tally(
    rows: Array,
    where: Array | None,
    order: Order,
    intervals: Intervals,
    positions: Array | int,
    into: Tally,
) -> None:
    _compiled("counting").tally(rows, where, order, intervals, positions, into)


def _is_small(rows: Array) -> bool:
    return bool(rows.size <= cpu.SMALL)


def _compiled(name: str) -> Any:
    return load(f"{__name__}.{name}")
