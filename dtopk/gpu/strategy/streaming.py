"""A small k of many rows that lie side by side, each of which a few threads go through once."""

import math
from itertools import count

from dtopk.gpu.recipe import WARP, RecipeBuilder, ceil_div, power_above, power_below, round_up

GOLDEN_SHARE = 0.618  # steps of this share of a circle leave the most even gaps
MOST_THREADS = 512  # so that each may have 128 registers
OTHER_REGISTERS = 32


def try_streams(builder: RecipeBuilder) -> bool:
    """Adds the streams, unless the rows are too few to fill the device with them."""
    tuning, rows, n, k = builder.tuning, builder.rows, builder.n, builder.k
    key_bytes, loads = max(builder.key_bytes, 4), tuning.stream_loads
    # Rounding keeps the kernels few.
    kept = k if k <= 2 else round_up(k, 2 if k <= 12 else 4)
    suits = builder.side_by_side and not builder.may_fall_short and builder.slot_bits < 32
    if not suits or kept * max(builder.entry_bytes, 8) > tuning.stream_kept_bytes:
        return False
    to_fill = builder.device.multiprocessors * tuning.stream_fill
    # Each part has to find a k-th best of its own.
    most_parts = min(MOST_THREADS // WARP, n // max(tuning.stream_n_per_k * k, loads))
    parts = min(power_above(ceil_div(to_fill, rows)), power_below(most_parts))
    if most_parts == 0 or rows * parts < to_fill * tuning.least_stream_fill:
        return False
    if kept >= tuning.deep_stream_k and n // parts >= tuning.deep_stream_n and key_bytes == 4:
        loads *= 2  # since its registers leave room for few threads

    merged = min(power_above(kept), tuning.stream_merged)
    threads = max(tuning.stream_threads, parts * WARP)
    shared_bytes = threads * max(merged + loads - 1, kept | 1) * 2 * key_bytes
    if shared_bytes > builder.device.shared_bytes:
        return False
    registers = ((kept + merged) * builder.entry_bytes + loads * key_bytes) // 4 + OTHER_REGISTERS
    batches = n // loads
    leaps = count(round(batches * GOLDEN_SHARE))
    builder.set(leap=next(leap for leap in leaps if math.gcd(leap, batches) == 1))
    builder.launch(
        *("streaming/stream_columns", ceil_div(rows * parts, threads), threads, shared_bytes),
        ROWS=threads // parts,
        KEPT=kept,
        MERGED=merged,
        LOADS=loads,
        INTERLEAVED=builder.interleave(),
        BLOCKS=min(
            builder.blocks_for(65536 // registers, threads),
            builder.device.shared_bytes // shared_bytes,
        ),
    )
    return True
