"""A small k of short rows, whose winners are pulled out one after another."""

import math

from dtopk.gpu.recipe import (
    MOST_THREADS,
    WARP,
    RecipeBuilder,
    ceil_div,
    power_above,
    power_below,
    round_up,
)

QUAD = 4  # as in `kernels/tournaments/quads.cuh`


def try_lanes(builder: RecipeBuilder) -> bool:
    """Adds a tournament in a few lanes for each row, unless the rows or k are too long for that."""
    tuning = builder.tuning
    if builder.n > tuning.short_n or builder.k > tuning.short_k:
        return False
    quads = ceil_div(builder.n, QUAD)
    lanes = power_above(math.isqrt(quads - 1) + 1)
    spans = power_above(ceil_div(quads, lanes))
    threads = tuning.short_threads
    blocks = ceil_div(builder.rows * lanes, threads)
    shared_bytes = threads * spans * QUAD * max(builder.key_bytes, 4)
    builder.launch("tournaments/lanes", blocks, threads, shared_bytes, LANES=lanes, SPANS=spans)
    return True


def try_trees(builder: RecipeBuilder) -> bool:
    """Adds a tournament tree for each row, where that pays and enough of them fit in a block."""
    if not _suits_trees(builder):
        return False
    tuning, n, k = builder.tuning, builder.n, builder.k
    # Rounding keeps the kernels few that rows of many lengths need.
    leaves = round_up(ceil_div(n, QUAD), power_below(n / QUAD / 8))
    levels = ceil_div((leaves - 1).bit_length(), 2) + 1
    nodes = sum(ceil_div(leaves, QUAD**level) for level in range(levels))
    # Few batches of one size leave few sectors of the result half written.
    batch = (k if k <= 2 * tuning.tree_batch else ceil_div(k, ceil_div(k, tuning.tree_batch))) | 1
    row_bytes = (QUAD * nodes + 2 * batch) * max(builder.key_bytes, 4)
    sharers = power_above(ceil_div(leaves * QUAD, tuning.tree_elements))
    room = min(tuning.tree_block_bytes, builder.device.shared_bytes)
    is_light = builder.strided and k <= tuning.tree_batch
    least_threads = tuning.column_tree_threads if is_light else tuning.tree_threads
    rows = min(max(least_threads // sharers, WARP), power_below(room / row_bytes))
    threads = rows * sharers
    if rows < tuning.least_tree_rows or not WARP <= threads <= MOST_THREADS:
        return False
    builder.set(capacity=batch)
    builder.launch(
        *("tournaments/trees", ceil_div(builder.rows, rows), threads, rows * row_bytes),
        ROWS=rows,
        LEAVES=leaves,
        LEVELS=levels,
        INTERLEAVED=builder.interleave(),
        PADDED=not builder.strided and n % 4 == 0,
        PACKED=not builder.strided and builder.params.inner_stride == n,
        BLOCKS=min(
            builder.blocks_for(tuning.tree_residents, threads),
            builder.device.shared_bytes // (rows * row_bytes),
        ),
    )
    return True


def _suits_trees(builder: RecipeBuilder) -> bool:
    tuning, n, k = builder.tuning, builder.n, builder.k
    # One thread pulls all of a row's winners, which takes long unless there is much else to do.
    is_busy = builder.rows >= tuning.tree_rows * builder.device.multiprocessors
    if builder.may_fall_short or not is_busy:
        return False
    if builder.strided:
        return builder.side_by_side and n <= tuning.column_tree_n and k <= tuning.column_tree_k
    # Lanes are quicker at a few winners of a row that they can load in whole quads.
    suits_lanes = n >= tuning.lanes_n and k <= (1 if n % QUAD else tuning.lanes_k)
    fits = builder.params.outer == 1 and n <= tuning.tree_n and k <= tuning.tree_k
    return fits and not suits_lanes
