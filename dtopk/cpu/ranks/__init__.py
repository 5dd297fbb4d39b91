"""Order statistics on the CPU. `dtopk.local.backends.RankBackend` describes the interface."""

from typing import Any

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array
from dtopk.core.order import Order
from dtopk.core.quantiles import interpolate
from dtopk.core.ranks import Intervals, Picked, Ranks, Tally
from dtopk.cpu.loading import load
from dtopk.cpu.ranks import sorting

__all__ = ["interpolate", "mark", "mask", "pick", "tally"]

SORTED_N = 192  # NumPy sorts rows up to this long in vector registers, if no position is wanted


def pick(rows: Array, where: Array | None, order: Order, ranks: Ranks) -> Picked:
    is_short = rows.shape[-1] <= SORTED_N and rows.itemsize >= 4 and not ranks.indexed
    module = sorting if is_short or cpu.prefers_numpy(rows) else _compiled("picking")
    picked: Picked = module.pick(rows, where, order, ranks)
    return picked


def mask(rows: Array, where: Array | None, order: Order, ranks: Ranks, out: Array) -> None:
    mark(rows, where, order, pick(rows, where, order, ranks), out)


def mark(rows: Array, where: Array | None, order: Order, cut: Picked, out: Array) -> None:
    keys, (bits, positions, _) = order.keys, cut
    if not cpu.prefers_numpy(rows):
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


def _compiled(name: str) -> Any:
    return load(f"{__name__}.{name}")
