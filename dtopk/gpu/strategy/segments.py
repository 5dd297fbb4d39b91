"""Rows cut into segments, whose lengths the host does not know and which may differ vastly."""

from dtopk.gpu.recipe import WARP, RecipeBuilder, Segments, ceil_div, clamp
from dtopk.gpu.strategy import radix, sieving

# These repeat constants of the kernels, and size the memory that goes with them.
QUEUE_WORDS = 3
PIECE_BYTES = 16
COUNT, RESERVE, PLACE = range(3)


def select(builder: RecipeBuilder, segments: Segments) -> None:
    tuning = builder.tuning
    if segments.shuffled:
        _list_members(builder, segments.per_row)
    builder.set(least_listed=builder.k)
    # Pieces are as long as a small block can take, but many times as long as their k winners.
    length = min(max(tuning.piece_n // 8, 16 * builder.k), tuning.piece_n, builder.n)
    if not (block := sieving.least_block(builder, length, tuning.piece_threads)):
        return radix.select(builder, may_sample=False)
    while 2 * length <= tuning.piece_n:
        if not (longer := sieving.block_for(builder, 2 * length, block.threads)):
            break
        block, length = longer, 2 * length
    sieving.use_list(builder, block)

    by_warps = builder.k <= WARP
    input_rows = builder.rows // segments.per_row
    queued = min(segments.per_row, builder.n // tuning.segment_n) if by_warps else segments.per_row
    pieces, partials = (
        input_rows * (others + builder.n // length) for others in (queued, builder.n // length)
    )
    builder.set(piece_length=length, most_pieces=pieces, most_partials=partials)
    builder.reserve_once(
        tallies=(QUEUE_WORDS + partials) * builder.position_bytes,
        pieces=pieces * PIECE_BYTES,
        partials=partials * builder.k * builder.entry_bytes,
    )
    if pieces:
        builder.set(cleared=builder.params.tallies, cleared_words=QUEUE_WORDS + partials)
        radix.clear(builder)
    if by_warps:
        _short_segments(builder)
    else:
        builder.launch("segments/queue_segments", ceil_div(builder.rows, 256), 256)
    if pieces:
        resident = builder.blocks_for(tuning.sieve_residents, block.threads)
        at_once = resident * builder.device.multiprocessors
        sieving.launch(builder, "segments/long_segments", min(pieces, at_once), block)
    return None


def _short_segments(builder: RecipeBuilder) -> None:
    tuning, device = builder.tuning, builder.device
    threads, resident = tuning.segment_threads, device.threads_per_multiprocessor
    run = clamp(
        builder.rows * WARP // (4 * resident * device.multiprocessors), 1, tuning.segments_per_warp
    )
    builder.set(short_length=tuning.segment_n, run=run)
    blocks = ceil_div(ceil_div(builder.rows, run) * WARP, threads)
    builder.launch(
        "segments/short_segments",
        blocks,
        threads,
        BLOCKS=builder.blocks_for(resident * 3 // 4, threads),
    )


def _list_members(builder: RecipeBuilder, groups: int) -> None:
    words = 2 * (groups + 1)  # an extent for each group, and one for them all
    builder.reserve_once(
        groups_found=words * builder.position_bytes, members=builder.n * builder.position_bytes
    )
    builder.set(cleared=builder.params.groups_found, cleared_words=words)
    radix.clear(builder)
    for step, count in (COUNT, builder.n), (RESERVE, groups), (PLACE, builder.n):
        builder.launch("segments/list_members", ceil_div(count, 256), 256, STEP=step)
