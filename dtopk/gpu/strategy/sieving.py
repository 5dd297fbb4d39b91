"""A k of hundreds or thousands: one read into a list in shared memory, and a distribution sort."""

from dtopk.gpu import sampling
from dtopk.gpu.recipe import MOST_THREADS, RecipeBuilder, ceil_div, clamp
from dtopk.gpu.strategy.radix import radix_shared_bytes

CROWD = 32  # as in `kernels/distribute.cuh`


def try_sieve(builder: RecipeBuilder, least_listed: int) -> bool:
    """Adds the sieve, unless no block's list is long enough for so many of a row's best."""
    tuning, rows, n = builder.tuning, builder.rows, builder.n
    if builder.strided:
        return False
    builder.set(least_listed=least_listed)
    # With few rows only latency counts, and a long list makes a misleading sample rare.
    few_rows = rows <= builder.device.multiprocessors
    if not (threads := least_threads(builder, n, tuning.sieve_threads)):
        return False
    while few_rows and capacity_of(builder, threads) < n and fits(builder, 2 * threads):
        threads *= 2

    capacity = capacity_of(builder, threads)
    parts = min(
        builder.device.multiprocessors // rows, ceil_div(n, threads * tuning.sieve_elements)
    )
    in_parts = parts > 1 and n * builder.key_bytes > tuning.whole_row_bytes
    use_list(builder, n, threads)
    if in_parts:
        builder.set(parts=parts)
        builder.reserve(
            tallies=parts * builder.position_bytes, partials=parts * capacity * builder.entry_bytes
        )
        launch(builder, "sift_parts", rows * parts, threads)
    thinned = builder.params.windows > 0
    starts_early = in_parts and builder.device.capability >= 90
    launch(builder, "sieve", rows, threads, starts_early, PARTS=in_parts, THINNED=thinned)
    return True


def least_threads(builder: RecipeBuilder, n: int, threads: int) -> int | None:
    """The smallest block, from `threads` on, whose list holds the candidates of a row of `n`."""
    while fits(builder, threads):
        if _margin(builder, n, threads):
            return threads
        threads *= 2
    return None


def use_list(builder: RecipeBuilder, n: int, threads: int) -> None:
    builder.entry_bytes = _entry_bytes(builder)
    builder.set(sigmas=_margin(builder, n, threads))


def launch(
    builder: RecipeBuilder,
    name: str,
    blocks: int,
    threads: int,
    starts_early: bool = False,
    **macros: int,
) -> None:
    """Adds a kernel that includes `kernels/sieve.cuh`."""
    tuning = builder.tuning
    builder.launch(
        name,
        blocks,
        threads,
        _shared_bytes(builder, threads),
        cooperative=False,
        starts_early=starts_early,
        HELD=capacity_of(builder, 1),
        LOADS=clamp(tuning.sieve_elements // builder.vector, 1, 4),
        AHEAD=tuning.sieve_ahead,
        BLOCKS=builder.blocks_for(tuning.sieve_residents, threads),
        **macros,
    )


def capacity_of(builder: RecipeBuilder, threads: int) -> int:
    """A thread holds its share of the list in 16 registers."""
    return threads * 64 // _entry_bytes(builder)


def fits(builder: RecipeBuilder, threads: int) -> bool:
    needed = _shared_bytes(builder, threads) + radix_shared_bytes(builder, threads)
    return threads <= MOST_THREADS and needed <= builder.device.shared_bytes


def _margin(builder: RecipeBuilder, n: int, threads: int) -> int:
    """The widest margin for which the list has room, or 0."""
    capacity, k = capacity_of(builder, threads), builder.params.least_listed
    margins = builder.tuning.sieve_sigmas if k <= capacity else ()
    return next((s for s in margins if sampling.most_candidates(n, k, capacity, s) <= capacity), 0)


def _entry_bytes(builder: RecipeBuilder) -> int:
    """An entry takes the place of a hit, which is a key and a slot in a word each."""
    return max(builder.entry_bytes, 8, 2 * builder.key_bytes)


def _shared_bytes(builder: RecipeBuilder, threads: int) -> int:
    capacity = capacity_of(builder, threads)
    return capacity * (_entry_bytes(builder) + 8) + 4 * capacity // CROWD
