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

    # The sieve takes contiguous rows from this k on, up to so long that a few blocks read one.
    sieve_k: int = 384
    softmax_sieve_k: int = 1025  # where it needs a second read for the exponentials
    sieve_threads: int = 128  # at least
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

    # The block finds the maxima itself, given this many rows a multiprocessor or so short a row.
    fused_rows: float = 0.4
    fused_row_bytes: int = 65536
    fused_maxima_bytes: int = 32768
    fused_loads: int = 8  # in flight in each thread
    fused_bytes_per_thread: int = 384
    winners_per_thread: int = 2
    prune_threads: int = 512  # at most, where other blocks can overlap with a block's selection
    softmax_threads: int = 256  # the same with a softmax, unless that leaves the card idle
    prune_residents: int = 1024  # threads a multiprocessor, which caps their registers

    maxima_threads: int = 256
    maxima_loads: int = 4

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
    sort_run_bytes: int = 16384

    # An aggregated approximation thins out the sieve's list in rows of up to so many laps.
    thinned_laps: int = 32
    deal_threads: int = 256
    deal_residents: int = 1024


TUNING = Tuning()
