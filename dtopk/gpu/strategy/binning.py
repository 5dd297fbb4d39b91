"""A row that fits in the registers of a block or a cluster: one read, and an exact histogram."""

from typing import NamedTuple

from dtopk.gpu.recipe import WARP, RecipeBuilder, ceil_div, clamp, power_above
from dtopk.gpu.strategy.sizes import distribution_bytes

MOST_ITEMS = 32  # of a thread, as in `kernels/binning/share.cuh`
MOST_MEMBERS = 8  # that a cluster may have on every card with clusters
STATIC_BYTES = 4608  # a bound on the kernels' shared variables, other than the bins


class Blocks(NamedTuple):
    """Those that take one row. Several make a thread block cluster, as CUDA calls it."""

    members: int
    threads: int  # of each


def try_bins(builder: RecipeBuilder) -> bool:
    """Adds the kernel, if the row fits and no other strategy is quicker."""
    tuning, n, k = builder.tuning, builder.n, builder.k
    blocks = _is_worthwhile(builder) and (_cluster_for(builder) or _block_for(builder))
    if not blocks:
        return False

    members, threads = blocks
    loads = ceil_div(n, members * threads * builder.vector)
    items, is_dense = loads * builder.vector, k >= n * tuning.dense_share
    is_sorted = bool(builder.params.sorted)
    # Every block of a cluster reads the bins of all.
    bins_per_thread = tuning.bins_per_thread if members == 1 else 1
    if is_sorted:
        held = ceil_div(int(k * tuning.binned_room) + builder.vector, threads)
        name, shared_bytes = "sort_binned", distribution_bytes(held * threads, builder.entry_bytes)
        macros = {"HELD": held, "EQUALISED": False}
    else:
        name, shared_bytes = "write_binned", 4 * min(k, items * threads)
        macros = {"WRITES": clamp(power_above(ceil_div(k, members * threads)), 2, 8)}
    if shared_bytes + 4 * bins_per_thread * threads + STATIC_BYTES > builder.device.shared_bytes:
        return False

    if members == 1 and not (is_sorted and is_dense):  # a long sort leaves memory idle anyway
        builder.set(lookahead=ceil_div(tuning.lookahead_bytes, n * builder.key_bytes))
    builder.launch(
        f"binning/{name}",
        builder.rows * members,
        threads,
        shared_bytes,
        cooperative=False,
        starts_early=False,
        CLUSTER=members,
        LOADS=loads,
        BEST_OF=_best_of(builder, items),
        BINS_PER_THREAD=bins_per_thread,
        BIN_BITS=(bins_per_thread * threads).bit_length() - 1,
        DENSE=is_dense,
        BLOCKS=builder.blocks_for(tuning.binning_residents, threads),
        **macros,
    )
    return True


def _is_worthwhile(builder: RecipeBuilder) -> bool:
    tuning, n = builder.tuning, builder.n
    if builder.strided or builder.switches["MASKED"] or n < tuning.binned_n:
        return False
    if n <= tuning.whole_n and builder.rows < tuning.binned_rows * builder.device.multiprocessors:
        return False
    least = tuning.binned_k if builder.key_bytes >= 4 else tuning.narrow_binned_k
    return least <= builder.k <= n * (tuning.sorted_binned_share if builder.params.sorted else 1)


def _most_items(builder: RecipeBuilder) -> int:
    return min(builder.tuning.binned_bytes // max(builder.key_bytes, 4), MOST_ITEMS)


def _cluster_for(builder: RecipeBuilder) -> Blocks | None:
    """Several blocks for each row, which pays only while the device has room to spare."""
    tuning, device, n = builder.tuning, builder.device, builder.n
    is_small = builder.rows * n <= tuning.cluster_elements * device.multiprocessors
    if device.capability < 90 or builder.params.sorted or not is_small or n < tuning.cluster_n:
        return None
    items = _most_items(builder)
    for threads in tuning.cluster_threads:
        if n <= MOST_MEMBERS * threads * items:
            half_full = power_above(ceil_div(2 * n, threads * items))
            return Blocks(min(half_full, MOST_MEMBERS), threads)
    return None


def _block_for(builder: RecipeBuilder) -> Blocks | None:
    tuning, n, k = builder.tuning, builder.n, builder.k
    fitting = [threads for threads in tuning.binning_threads if n <= threads * _most_items(builder)]
    if not fitting:
        return None
    if builder.rows <= builder.device.multiprocessors:  # then only latency counts
        return Blocks(1, clamp(power_above(n // tuning.few_rows_items), fitting[0], fitting[-1]))
    return Blocks(1, fitting[0]) if k >= n * fitting[0] * tuning.binned_share_per_thread else None


def _best_of(builder: RecipeBuilder, items: int) -> int:
    """The largest group of keys for which, in random data, a few groups still have no winner."""
    n, losing = builder.n, 1 - builder.k / builder.n
    within_a_thread = [size for size in range(1, items) if items % size == 0]
    sizes = [*within_a_thread, *(items << doublings for doublings in range(WARP.bit_length()))]
    expected = builder.tuning.losing_groups
    return max((size for size in sizes if n / size * losing**size >= expected), default=1)
