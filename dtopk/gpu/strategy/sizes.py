"""The shared memory that the kernels' common parts take. The constants repeat theirs."""

from dtopk.gpu.recipe import WARP, RecipeBuilder

BINS_PER_THREAD = 4
CROWD = 32
RIVALS = 4


def radix_shared_bytes(builder: RecipeBuilder, threads: int) -> int:
    """Static shared memory: the histogram, and less than 2 KiB for the block's reductions."""
    return BINS_PER_THREAD * threads * builder.position_bytes + 2048


def distribution_bytes(capacity: int, entry_bytes: int) -> int:
    """The size of `Distribution` in `kernels/sorting/distribute.cuh`."""
    return (capacity + RIVALS) * entry_bytes + 8 * (capacity + WARP) + 4 * capacity // CROWD
