"""A small k: the best k spans of a row hold all its winners."""

import math

from dtopk.gpu.recipe import (
    MOST_THREADS,
    WARP,
    RecipeBuilder,
    ceil_div,
    clamp,
    power_above,
    power_below,
    round_up,
)
from dtopk.gpu.strategy import softmax
from dtopk.gpu.strategy.sizes import radix_shared_bytes

SECTOR_BYTES = 32


def try_block_per_row(builder: RecipeBuilder) -> bool:
    """Adds span pruning in a block for each row, unless that would be too much for a block."""
    tuning, rows, n, k = builder.tuning, builder.rows, builder.n, builder.k
    if k > tuning.block_k:
        return False
    row_bytes = n * builder.key_bytes
    multiprocessors = builder.device.multiprocessors
    many_rows = rows >= tuning.fused_rows * multiprocessors
    fused = not builder.strided and (many_rows or row_bytes <= tuning.fused_row_bytes)
    span = _span_vectors(builder, fused)
    length = span * builder.vector
    spans = ceil_div(n + builder.vector - 1, length) if span else 0
    fused = fused and 0 < spans * builder.key_bytes <= tuning.fused_maxima_bytes + builder.key_bytes
    entries = spans + k * length if span else n
    # Teams are no help on strided rows, which they would read one element to a sector.
    team_is_free = rows * tuning.worthwhile_team <= multiprocessors and not builder.strided
    if entries + 4 * k > tuning.block_entries and (team_is_free or not span):
        return False

    # With few rows only latency counts. With many, small blocks spend less time at barriers.
    threads = max(row_bytes // 64 if fused else 0, entries // 8, k)
    if rows > multiprocessors:
        work = row_bytes // tuning.fused_bytes_per_thread if fused else entries // 16
        if builder.mantissa_bits:
            work = min(work, tuning.softmax_threads)
        to_fill = multiprocessors * tuning.prune_residents // rows
        enough = max(work, to_fill, k // tuning.winners_per_thread)
        threads = min(threads, enough, tuning.prune_threads)
    threads = clamp(power_below(threads), WARP, MOST_THREADS)
    capacity = round_up(k + k // 4 + 16, WARP)
    shared_bytes = 2 * capacity * builder.entry_bytes + fused * spans * builder.key_bytes
    if shared_bytes + radix_shared_bytes(builder, threads) > builder.device.shared_bytes:
        return False

    builder.set(spans=spans, capacity=capacity)
    if fused:
        softmax.reserve_parts(builder, threads // WARP)
    elif span:
        _span_maxima(builder, span)
    builder.launch(
        *("pruning/prune", rows, threads, shared_bytes),
        SPAN=span,
        FUSED=fused,
        MANTISSA_BITS=builder.mantissa_bits if fused else 0,
        LOADS=max(tuning.fused_loads, span // WARP) if fused else 0,
        BLOCKS=builder.blocks_for(tuning.prune_residents, threads),
    )
    return True


def _span_vectors(builder: RecipeBuilder, fused: bool) -> int:
    """The length of a span, in vectors, or 0 if no length would leave out much of the row."""
    tuning, n, k = builder.tuning, builder.n, builder.k
    scale = tuning.column_span_scale if builder.strided else tuning.span_scale
    length = power_below(math.sqrt(2 * n / k) * scale)
    if builder.strided:
        # Shorter spans pay only where reading k of these again would cost more than a read.
        length = max(length, min(tuning.least_column_span, power_below(n / (12 * k))))
    if fused:
        least = ceil_div(n * builder.key_bytes, tuning.fused_maxima_bytes)
        length = max(length, power_above(least))
    while not (fused or length > n or _has_room_for_maxima(builder, length)):
        length *= 2
    length = min(max(length, builder.vector), power_below(n / (3 * k)))
    # A contiguous span must fit in the loads that one warp has in flight.
    return min(length // builder.vector, n if builder.strided else 8 * WARP)


def _has_room_for_maxima(builder: RecipeBuilder, length: int) -> bool:
    return builder.has_room_for(builder.n // length * builder.key_bytes + 2 * SECTOR_BYTES)


def _span_maxima(builder: RecipeBuilder, span: int) -> None:
    threads, spans = builder.tuning.maxima_threads, builder.params.spans
    builder.set(spans=round_up(spans, SECTOR_BYTES // builder.key_bytes))
    builder.reserve(maxima=builder.params.spans * builder.key_bytes)
    if builder.strided:
        across = builder.columns_across(min(builder.tuning.maxima_across, threads))
        owned = clamp(builder.tuning.maxima_elements // (span * builder.vector), 1, 8)
        slabs = ceil_div(spans * across, threads * owned)
        builder.launch_columns(
            "pruning/column_maxima", across, slabs, threads, SPAN=span, OWNED=owned
        )
    else:
        loads = max(builder.tuning.maxima_loads, span // WARP)
        per_row = ceil_div(spans * span, threads * loads)
        builder.set(blocks_per_row=per_row)
        softmax.reserve_parts(builder, per_row * threads // WARP)
        builder.launch(
            *("pruning/row_maxima", builder.rows * per_row, threads),
            SPAN=span,
            LOADS=loads,
            MANTISSA_BITS=builder.mantissa_bits,
        )
