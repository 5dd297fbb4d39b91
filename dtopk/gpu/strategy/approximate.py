"""Approximate top-k: the best entry of each window, and the best k of those."""

from dtopk.gpu.recipe import WARP, RecipeBuilder, ceil_div, clamp
from dtopk.gpu.strategy.radix import radix_select, reserve_for_radix_select
from dtopk.windows import Windows

OWNED_WINDOWS = 4  # as in `kernels/deal.cu`


def deal(builder: RecipeBuilder, dealt: Windows, start: int, aggregate: bool) -> None:
    rows, windows, threads = builder.rows, dealt.count, builder.tuning.deal_threads
    first_lap, lead = divmod(start, windows)
    laps = ceil_div(lead + builder.n, windows)
    builder.set(windows=windows, seed=dealt.seed, first_lap=first_lap, lead=lead, laps=laps)
    across_rows = builder.strided and builder.params.inner >= WARP // 4
    slabs = ceil_div(windows, OWNED_WINDOWS * (1 if across_rows else WARP))
    warps = slabs * ceil_div(rows, WARP if across_rows else 1)
    resident = builder.blocks_for(builder.tuning.deal_residents, threads)
    at_once = resident * builder.device.multiprocessors * threads // WARP
    parts = clamp(at_once // warps, 1, ceil_div(laps, 16))

    builder.set(parts=parts, aggregate=aggregate)
    if parts > 1:
        builder.reserve(partials=parts * windows * builder.entry_bytes)
    if aggregate:
        builder.set(capacity=windows)
        builder.reserve(candidates=windows * builder.entry_bytes)
        reserve_for_radix_select(builder)
    blocks = ceil_div(warps * parts * WARP, threads)
    builder.launch("deal", blocks, threads, ACROSS_ROWS=across_rows, BLOCKS=resident)
    if parts > 1:
        builder.launch("join_parts", ceil_div(rows * windows, 128), 128)
    if aggregate:
        radix_select(builder)
