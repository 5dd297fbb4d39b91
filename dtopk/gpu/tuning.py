"""What the choice of strategy knows about a device, and its one table of constants."""

from typing import NamedTuple


class Device(NamedTuple):
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes: int  # the most that one block can have
    capability: int  # 90 for sm_90
    warp_groups: bool = False  # whether kernels can have Hopper's own matrix instructions


class Tuning(NamedTuple):
    """Measured on an H100 and an H200. `benchmarks/tune.py` says what suits another card."""

    vector_bytes: int = 16  # the width of a load
    wide_positions: bool = False  # whether short rows too count in 64 bits, as very long ones do

    # A tournament in a few lanes takes rows up to this n and k.
    short_n: int = 1024
    short_k: int = 32
    short_threads: int = 64

    # Columns are streamed if their best k fit in so many bytes, and they are this times k long.
    stream_kept_bytes: int = 256
    stream_n_per_k: int = 18
    stream_fill: int = 448  # threads a multiprocessor, up to which they share the columns
    least_stream_fill: float = 0.7  # as a share of that
    stream_threads: int = 128  # at least
    stream_loads: int = 16  # in flight in each thread, or twice that from this k and n on
    deep_stream_k: int = 16
    deep_stream_n: int = 1000
    stream_merged: int = 8  # entries that a sorting network takes at once

    # Tournament trees take rows up to this n and k, given so many rows a multiprocessor.
    tree_n: int = 256
    tree_k: int = 96
    column_tree_n: int = 1024
    column_tree_k: int = 130
    tree_rows: int = 32
    lanes_n: int = 64  # but from this n on, they leave a k up to this to the lanes
    lanes_k: int = 12
    tree_elements: int = 36  # that a thread loads, at most
    tree_threads: int = 64  # at least
    column_tree_threads: int = 256  # the same for columns with one batch of winners
    tree_batch: int = 24  # winners of a row that are written together, unless twice that is all
    tree_block_bytes: int = 112 * 1024
    tree_residents: int = 1024
    least_tree_rows: int = 8  # in a block

    # A block bins a contiguous row in its registers from this n and k on. In many rows, k must also
    # be this share of n for each thread, as large blocks wait longer at their barriers.
    binned_n: int = 257
    binned_k: int = 20
    narrow_binned_k: int = 33  # for keys of one or two bytes, which others read more quickly
    binned_rows: int = 8  # for each multiprocessor, at least, where n is up to `whole_n`
    binned_share_per_thread: float = 1 / 6000
    sorted_binned_share: float = 1 / 3  # at most, beyond which sorting the whole row is quicker
    binned_bytes: int = 128  # of keys in each thread, at most
    few_rows_items: int = 8  # keys in each thread, where rows are too few to fill the device
    binning_threads: tuple[int, ...] = (32, 64, 96, 128, 192, 256, 384, 512)
    binning_residents: int = 1024
    bins_per_thread: int = 4  # more would share banks of shared memory
    losing_groups: float = 4  # that are expected; with none, a row takes another round
    binned_room: float = 1.04  # of a sort's list, as a multiple of k
    dense_share: float = 0.1  # of winners, from which on a thread lists them without a loop
    lookahead_bytes: int = 2**23  # from the row that a block reads to the one that it prefetches

    # A cluster of blocks takes an unsorted row from this n on, if the input is small.
    cluster_n: int = 8193
    cluster_elements: int = 8192  # for each multiprocessor, at most
    cluster_threads: tuple[int, ...] = (256, 512)

    # The sieve takes contiguous rows from this k on, up to so long that a few blocks read one.
    sieve_k: int = 384
    least_sieve_k: int = 64  # in many rows it starts at k = n / sieve_n_per_k, but not below this
    sieve_n_per_k: int = 150
    sieve_threads: int = 32  # at least
    sieve_residents: int = 1024
    sieve_loads: int = 4  # in flight in each thread, at most
    sieve_draws: int = 8  # of each thread, at most
    few_rows_threads: int = 512  # at least, where rows are too few to fill the device
    sieve_sigmas: tuple[int, ...] = (5, 4, 3)  # margins: the first that the list has room for
    second_launch_bytes: int = 65536  # a block reads this much while a second launch takes over

    # A warp takes a segment up to this long, and a few in turn. A block takes a piece of others.
    segment_n: int = 2048
    segments_per_warp: int = 8
    segment_threads: int = 64
    piece_threads: int = 256  # at least
    piece_n: int = 131072  # at most

    # Otherwise a block takes a row up to this k. Where a team of this many blocks could take it
    # instead, it does so only if it need not go through more entries than this.
    block_k: int = 2048
    worthwhile_team: int = 4
    block_entries: int = 28672
    span_scale: float = 1  # a span is about this times sqrt(n / k) elements long
    column_span_scale: float = 0.4  # in a column, where reading it again costs more
    least_column_span: int = 16

    # The block finds the maxima itself, given this many rows a multiprocessor or so short a row.
    fused_rows: float = 0.4
    fused_row_bytes: int = 65536
    fused_maxima_bytes: int = 32768
    fused_loads: int = 8  # in flight in each thread
    fused_bytes_per_thread: int = 384
    winners_per_thread: int = 2
    prune_threads: int = 512  # at most, where other blocks can overlap with a block's selection
    softmax_k: int = 1025  # below this k pruning is used, as it reads only once for a softmax
    softmax_threads: int = 256  # the same with a softmax, unless that leaves the card idle
    prune_residents: int = 1024  # threads a multiprocessor, which caps their registers

    maxima_threads: int = 256
    maxima_loads: int = 4
    maxima_across: int = 128  # columns in a block
    maxima_elements: int = 64  # of a column in each thread, where the spans are shorter

    # The radix select reads short rows and small inputs itself. Others are sampled and filtered.
    unsampled_n: int = 32768
    unsampled_elements: int = 2**21
    free_draws: int = 32768  # so few take no longer than the launch itself
    sample_groups: int = 1024
    sigmas: float = 4.5  # the margin of the bracket, which about one row in 100,000 misses
    filter_threads: int = 256  # at least, and more where there are more groups to sort
    filter_loads: int = 8
    filter_block_bytes: int = 131072  # a block reads at least so much for each sort of its own
    filter_residents: int = 1024

    team_threads: int = 512
    radix_threads: int = 1024  # at most
    few_entries: int = 4096  # one block selects among this many without its team

    # A sorted share of a row is listed from this much on, and from this much on sorted directly.
    listed_share: float = 0.005
    unlisted_share: float = 0.4
    # Columns are listed from k = sqrt(n / column_n) on, within these limits.
    column_n: int = 120
    column_ks: tuple[int, int] = (16, 128)
    most_listed_share: float = 0.85  # beyond which the whole row is listed, without a sample
    row_draws: float = 1.5  # the draws are about this times cbrt(k * n), or in columns this
    column_draws: float = 10
    group_cost: float = 8  # in draws
    groups_per_winner: float = 2.5  # among the draws
    least_groups: int = 128
    short_sigmas: float = 3.5  # the margin of the bound in rows up to this long
    short_list_n: int = 4096
    list_threads: int = 256
    list_residents: int = 768
    list_turns: int = 4  # of a block, at most
    list_waves: int = 8  # of blocks, at least
    list_across: int = 64  # columns in a block, or half as many from `listed_share` on
    band_rows: int = 2048  # columns that blocks go through together

    # One block sorts a whole row up to this long, or if it is to keep this share of it.
    whole_n: int = 1024
    whole_share: float = 0.25
    sort_threads: int = 1024  # at most
    sort_held: int = 10  # entries of eight bytes in each thread, at most
    sort_residents: int = 1024
    equalised_share: float = 0.5  # of a row, from which on its keys are taken to be uneven

    # A sample sort takes over from there. A list longer than this times k is cut to k first.
    most_surplus: int = 6
    bucket_threads: int = 256  # or twice that, where there are more buckets than this
    few_buckets: int = 128
    bucket_held: int = 10
    bucket_filling: float = 0.75  # the mean size of a bucket, as a share of what its block holds
    draws_per_bucket: int = 64
    sort_sigmas: float = 6.6  # the margin of a bucket's room, which one in 10^10 exceeds
    most_fanout: int = 512
    partition_threads: tuple[int, int] = (256, 512)
    partition_held: int = 12
    partition_residents: int = 1024

    # An aggregated approximation thins out the sieve's list in rows of up to so many laps.
    thinned_laps: int = 32
    deal_threads: int = 256
    deal_residents: int = 1024


TUNING = Tuning()
