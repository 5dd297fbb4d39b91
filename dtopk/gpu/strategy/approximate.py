"""Approximate top-k: the best entry of each window, and the best k of those."""

import math

from dtopk.core.windows import Windows
from dtopk.gpu.recipe import WARP, RecipeBuilder, ceil_div, clamp
from dtopk.gpu.strategy.radix import radix_select, reserve_for_radix_select
from dtopk.gpu.strategy.sieving import try_sieve

OWNED_WINDOWS = 4  # as in `kernels/approximate/deal.cu`
MOST_THINNED_WINDOWS = (
    1 << 23
)  # that the links of `kernels/sieving/thin.cuh` tell apart, in any list


def select(builder: RecipeBuilder, dealt: Windows, start: int, aggregate: bool) -> None:
    first_lap, lead = divmod(start, dealt.count)
    laps = ceil_div(lead + builder.n, dealt.count)
    builder.set(windows=dealt.count, seed=dealt.seed, first_lap=first_lap, lead=lead, laps=laps)
    if not (aggregate and _try_thinning(builder)):
        _deal(builder, aggregate)


def _try_thinning(builder: RecipeBuilder) -> bool:
    """Adds an exact selection of so many that k windows are very likely among them, if it pays."""
    n, k, windows = builder.n, builder.k, builder.params.windows
    if not k < windows <= min(n, MOST_THINNED_WINDOWS) or n > builder.tuning.thinned_laps * windows:
        return False
    repeats = -windows * math.log1p(-k / windows) - k
    listed = k + math.ceil((math.sqrt(repeats) + builder.tuning.sigmas / 2) ** 2)
    return try_sieve(builder, min(listed, n))


def _deal(builder: RecipeBuilder, aggregate: bool) -> None:
    rows, threads = builder.rows, builder.tuning.deal_threads
    windows, laps = builder.params.windows, builder.params.laps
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
    builder.launch("approximate/deal", blocks, threads, ACROSS_ROWS=across_rows, BLOCKS=resident)
    if parts > 1:
        builder.launch("approximate/join_parts", ceil_div(rows * windows, 128), 128)
    if aggregate:
        radix_select(builder)
