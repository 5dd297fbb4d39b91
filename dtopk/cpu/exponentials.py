"""The sums of `dtopk.core.softmax` for logits of up to 32 bits, in single precision."""

import math
from typing import Any

import numpy as np

from dtopk.arrays import Array
from dtopk.core.order import Order
from dtopk.cpu import tiles
from dtopk.cpu.compiling import Pointer, inlined, kernel
from dtopk.cpu.floats import floats, minus, plus, power_of_two, stored, times, total, widen
from dtopk.cpu.rows import AHEAD
from dtopk.cpu.vectors import LANES, count_from, if_greater, prefetch, repeat, row_at

RUN = 8 * LANES  # so many weights are added in single precision, which loses next to nothing


def sums(rows: Array, peaks: Array, order: Order, temperature: float) -> Array:
    logits = stored(tiles.packed(rows).view(order.dtype.newbyteorder("=")))[0]
    with np.errstate(invalid="ignore"):
        finite = np.maximum(peaks[..., 0], np.finfo(np.float32).min).astype(np.float32, order="C")
    found = np.empty(rows.shape[:2])
    _sum(logits, finite, np.float32(1 / (temperature * math.log(2))), found)
    return found


@inlined
def _weights(row: Pointer, at: int, stop: int, peak: Any, rate: Any) -> Any:
    """Subtracting first keeps large logits accurate."""
    return power_of_two(times(minus(floats(row, at, stop), peak), rate))


@kernel
def _sum(rows: Array, peaks: Array, rate: Any, found: Array) -> None:
    outers, inners, n = rows.shape
    nothing = repeat(np.float32(0))
    for outer in range(outers):
        for inner in range(inners):
            row, peak = row_at(rows, outer, inner), repeat(peaks[outer, inner])
            whole = widen(nothing)
            for start in range(0, n - RUN + 1, RUN):
                run = nothing
                for at in range(start, start + RUN, LANES):
                    prefetch(row, at + AHEAD)
                    run = plus(run, _weights(row, at, at + LANES, peak, rate))
                whole = plus(whole, widen(run))
            run = nothing
            for at in range(n - n % RUN, n, LANES):
                weights = _weights(row, at, n, peak, rate)
                run = plus(run, if_greater(count_from(0), n - at - 1, nothing, weights))
            found[outer, inner] = total(plus(whole, widen(run)))
