"""A matrix product in 16-bit integers, of which x86 multiplies twice as many at once as floats.

Every vector is scaled to a length of at most `UNIT` and rounded. Its products then fit 32 bits, by
Cauchy and Schwarz, so the sums are exact. The instruction takes neighbouring columns together: a
*pair* is two of them in an int32. A *panel* holds the first pair of `ROWS` rows, then the second.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dtopk.arrays import Array
from dtopk.cpu.compiling import Pointer, inlined, kernel
from dtopk.cpu.vectors import advance, aligned, like, operation, pointer_to, processor_has, row_at

UNIT = 32_000  # leaves room below 2^15 for rounding
# Six queries' sums with a panel take 12 registers, which is enough to keep the multipliers busy.
QUERIES, ROWS = 6, 32 if processor_has("avx512bw") else 16
_QUERIES_IN_CACHE = 8 * QUERIES  # a core prefetches only so many rows of products
_SHORTEST = 2.0**-90  # a shorter point is scaled as if it had this length

_INT32 = ir.IntType(32)
_SUMS, _FLOATS = ir.VectorType(_INT32, ROWS), ir.VectorType(ir.FloatType(), ROWS)


def pairs_of(directions: Array) -> Array:
    """Rounds `directions`, which it overwrites, and adds zeros up to a multiple of `QUERIES`."""
    count, width = directions.shape
    rounded = np.zeros((count + -count % QUERIES, width), np.int16)
    directions *= UNIT
    rounded[:count] = np.rint(directions, out=directions)
    return rounded.view(np.int32)


@kernel
def multiply(
    points: Array,
    squares: Array,
    width: int,
    directions: Array,
    panel_array: Array,
    step_array: Array,
    products: Array,
    first: int,
) -> None:
    """Writes `products[:, first:]`, in whole panels, from the `pairs_of` the directions.

    `squares` are no less than those of the points' lengths, or else the point is zero. The panels
    and steps from row `first` on are working memory.
    """
    pairs, pitch = (width + 1) // 2, products.shape[1]
    panels = advance(aligned(panel_array), first * pairs)
    steps = advance(aligned(step_array), first)
    for row in range(len(squares)):
        lane = advance(panels, (row - row % ROWS) * pairs + row % ROWS)
        steps[row] = _pack(row_at(points, 0, row), squares[row], pairs, lane)
    for group in range(0, len(directions), _QUERIES_IN_CACHE):
        for top in range(0, len(squares), ROWS):
            for query in range(group, min(group + _QUERIES_IN_CACHE, len(directions)), QUERIES):
                some = advance(pointer_to(directions), query * directions.shape[1])
                out = advance(pointer_to(products), query * pitch + first + top)
                panel, own_steps = advance(panels, top * pairs), advance(steps, top)
                _multiply_panel(panel, own_steps, pairs, some, directions.shape[1], out, pitch)


@inlined
def _pack(point: Pointer, square: float, pairs: int, lane: Pointer) -> float:
    """Rounds a point into its lane of a panel. Returns what 1 in its products stands for."""
    length = np.sqrt(square) if _SHORTEST**2 < square < _SHORTEST**-2 else _SHORTEST
    factor = np.float32(UNIT / length)
    for pair in range(pairs):
        even = np.int32(np.rint(point[2 * pair] * factor))
        odd = np.int32(np.rint(point[2 * pair + 1] * factor))
        lane[pair * ROWS] = even & 0xFFFF | odd << 16
    return length / UNIT**2


@operation(lambda *_: types.none)
def _multiply_panel(
    builder: Any, panel: Any, steps: Any, pairs: Any, queries: Any, gap: Any, out: Any, pitch: Any
) -> None:
    """The products with `QUERIES` directions that lie `gap` apart, to rows `pitch` apart."""

    def nth(first: Any, number: int, distance: Any) -> Any:
        return builder.gep(first, [builder.mul(distance, distance.type(number))])

    sums = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(QUERIES)]
    panel = builder.bitcast(panel, _SUMS.as_pointer())
    with cgutils.for_range(builder, pairs) as pair:
        points = builder.load(builder.gep(panel, [pair.index]), align=1)
        for query, total in enumerate(sums):
            direction = builder.load(builder.gep(nth(queries, query, gap), [pair.index]))
            products = _products_of_pairs(builder, points, like(builder, direction, _SUMS))
            builder.store(builder.add(builder.load(total), products), total)
    scales = builder.load(builder.bitcast(steps, _FLOATS.as_pointer()), align=1)
    for query, total in enumerate(sums):
        products = builder.fmul(builder.sitofp(builder.load(total), _FLOATS), scales)
        builder.store(products, builder.bitcast(nth(out, query, pitch), _FLOATS.as_pointer()), 1)


def _products_of_pairs(builder: Any, left: Any, right: Any) -> Any:
    """`pmaddwd` on each register. It is named, as older LLVMs do not find it in portable code."""
    half = ROWS // 2
    shorts, sums = ir.VectorType(ir.IntType(16), ROWS), ir.VectorType(_INT32, half)
    name = "llvm.x86.avx512.pmaddw.d.512" if half == 16 else "llvm.x86.avx2.pmadd.wd"
    kind = ir.FunctionType(sums, [shorts, shorts])
    pmaddwd, halves = cgutils.get_or_insert_function(builder.module, kind, name), []
    for first in 0, half:
        pick = sums(list(range(first, first + half)))
        registers = (builder.shuffle_vector(x, x, pick) for x in (left, right))
        halves.append(builder.call(pmaddwd, [builder.bitcast(x, shorts) for x in registers]))
    return builder.shuffle_vector(*halves, _SUMS(list(range(ROWS))))
