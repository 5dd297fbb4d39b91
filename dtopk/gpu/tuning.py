"""What the choice of strategy knows about a device, and its one table of constants."""

from typing import NamedTuple


class Device(NamedTuple):
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes: int  # the most that one block can have


class Tuning(NamedTuple):
    """Measured on an H200. `benchmarks/tune.py` reports what this should hold on another card."""

    vector_bytes: int = 16  # the width of a load

    # A tournament in a few lanes takes rows up to this n and k.
    short_n: int = 1024
    short_k: int = 32
    short_threads: int = 64

    # A block takes a row up to this k, if it need not go through more entries than this.
    block_k: int = 2048
    block_entries: int = 24576
    window_scale: float = 0.5  # a window is about this times sqrt(n / k) elements long

    # The block finds the maxima itself, given this many rows a multiprocessor or so short a row.
    fused_rows: float = 3.0
    fused_row_bytes: int = 65536
    fused_maxima_bytes: int = 32768
    fused_loads: int = 8  # in flight in each thread
    fused_bytes_per_thread: int = 2048
    winners_per_thread: int = 4
    prune_residents: int = 1024  # threads a multiprocessor, which caps their registers

    maxima_threads: int = 256
    maxima_loads: int = 4

    # Longer rows are sampled and filtered before the radix select.
    unsampled_n: int = 32768
    draws: int = 131072
    sample_groups: int = 4096
    sigmas: float = 4.5  # the margin of the bracket, which a row in 300,000 misses
    filter_threads: int = 1024
    filter_loads: int = 4
    filter_residents: int = 1024

    alone_up_to: int = 32768  # one block selects among this many entries without its team
    sort_run_bytes: int = 16384

    deal_threads: int = 256
    deal_residents: int = 1024


TUNING = Tuning()
