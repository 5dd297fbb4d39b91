"""A k of hundreds or thousands: one read into a list in shared memory, and a distribution sort."""

from typing import NamedTuple

from dtopk.gpu import sampling
from dtopk.gpu.recipe import MOST_THREADS, WARP, RecipeBuilder, ceil_div, clamp, power_above
from dtopk.gpu.strategy.sizes import distribution_bytes, radix_shared_bytes

FEW_DRAWS = 64  # as in `kernels/sieving/sieve.cuh`
HELD_BYTES = 64  # a thread holds its share of the list in 16 registers


class Block(NamedTuple):
    """The shape of a block that includes `kernels/sieving/sieve.cuh`."""

    threads: int
    held: int  # entries of the list in each thread
    draws: int
    loads: int
    sigmas: int

    @property
    def capacity(self) -> int:
        return self.threads * self.held


def try_sieve(builder: RecipeBuilder, least_listed: int) -> bool:
    """Adds the sieve, unless no block's list is long enough for so many of a row's best."""
    tuning, rows, n = builder.tuning, builder.rows, builder.n
    thinned = builder.params.windows > 0
    # In one row with keys of another width, the sieve gains only what a sort would take.
    gains = rows > 1 or builder.key_bytes == 4 or builder.params.sorted or thinned
    if builder.strided or not gains:
        return False
    builder.set(least_listed=least_listed)
    block = least_block(builder, n, tuning.sieve_threads)
    if not block:
        return False
    if rows <= builder.device.multiprocessors:  # then only latency counts
        threads = clamp(power_above(n // 4), block.threads, tuning.few_rows_threads)
        block = block_for(builder, n, threads) or block

    most_parts = builder.device.multiprocessors // rows
    turns = ceil_div(n, block.threads * builder.vector)
    spared_bytes = (n - n // clamp(most_parts, 1, turns)) * builder.key_bytes
    in_parts = spared_bytes > tuning.second_launch_bytes
    use_list(builder, block)
    if in_parts:
        # A warp of the second launch collects a part, so it takes as many as it has warps at once.
        loads = power_above(ceil_div(turns, min(most_parts, block.threads // WARP)))
        block = block._replace(loads=min(loads, block.loads))
        builder.set(parts=(parts := min(most_parts, ceil_div(turns, block.loads))))
        builder.reserve(
            tallies=parts * builder.position_bytes,
            partials=parts * block.capacity * builder.entry_bytes,
        )
        launch(builder, "sieving/sift_parts", rows * parts, block)
    starts_early = in_parts and builder.may_start_early
    launch(builder, "sieving/sieve", rows, block, starts_early, PARTS=in_parts, THINNED=thinned)
    return True


def least_block(builder: RecipeBuilder, n: int, threads: int) -> Block | None:
    """The smallest block, from `threads` on, whose list holds the candidates of a row of `n`."""
    sizes = (threads << power for power in range((MOST_THREADS // threads).bit_length()))
    return next(filter(None, (block_for(builder, n, size) for size in sizes)), None)


def block_for(builder: RecipeBuilder, n: int, threads: int) -> Block | None:
    """With the widest margin for which the list has room, if there is one and the block fits."""
    tuning, k = builder.tuning, builder.params.least_listed
    held = HELD_BYTES // _entry_bytes(builder)
    draws = sampling.draws_for(n, k, threads, tuning.sieve_draws)
    block = Block(threads, held, draws, min(tuning.sieve_loads, 32 // builder.vector), 0)
    static = radix_shared_bytes(builder, threads) + FEW_DRAWS * _entry_bytes(builder)
    needed = _shared_bytes(builder, block) + static
    if k > block.capacity or needed > builder.device.shared_bytes:
        return None
    for sigmas in tuning.sieve_sigmas:
        if min(sampling.most_candidates(n, k, threads, draws, sigmas), n) <= block.capacity:
            return block._replace(sigmas=sigmas)
    return None


def use_list(builder: RecipeBuilder, block: Block) -> None:
    builder.entry_bytes = _entry_bytes(builder)
    builder.set(sigmas=block.sigmas)


def launch(
    builder: RecipeBuilder,
    name: str,
    blocks: int,
    block: Block,
    starts_early: bool = False,
    **macros: int,
) -> None:
    builder.launch(
        name,
        blocks,
        block.threads,
        _shared_bytes(builder, block),
        cooperative=False,
        starts_early=starts_early,
        # The list holds up to twice k.
        EQUALISED=2 * builder.k > builder.n * builder.tuning.equalised_share,
        HELD=block.held,
        DRAWS=block.draws,
        LOADS=block.loads,
        BLOCKS=builder.blocks_for(builder.tuning.sieve_residents, block.threads),
        **macros,
    )


def _entry_bytes(builder: RecipeBuilder) -> int:
    """An entry takes the place of a hit, which is a key and a slot in a word each."""
    return max(builder.entry_bytes, 8, 2 * builder.key_bytes)


def _shared_bytes(builder: RecipeBuilder, block: Block) -> int:
    """The list, and beside it either the tiles of the read or the buckets of the sort."""
    tiles = block.threads * block.loads * builder.tuning.vector_bytes
    entry = _entry_bytes(builder)
    return max(block.capacity * entry + tiles, distribution_bytes(block.capacity, entry))
