"""The constants of the kernels for order statistics."""

from typing import NamedTuple


class RankTuning(NamedTuple):
    # Some lanes of a warp hold a row up to this size in their registers.
    short_bytes: int = 8192
    lane_bytes: int = 128  # of keys in each, unless the row has a whole warp
    sorted_lane_bytes: int = 192  # beyond which a block's passes are quicker than sorting
    most_searches: int = 3  # with pivots, in a row that is too long to sort
    short_threads: int = 128  # of a block, unless it takes rows side by side
    short_across: int = 32  # how many of those, if its threads suffice
    short_registers: int = 32  # of each thread, besides those for its keys

    # A block takes a row, or several that lie side by side.
    threads: int = 512  # at most, for one row
    items: int = 64  # that a thread reads, at least
    residents: int = 1024  # threads a multiprocessor, which caps their registers
    across_bytes: int = 64  # of the rows that a block reads side by side
    across_threads: int = 1024  # at most
    small_elements: int = 1 << 20  # few rows of so many in all get more threads, to finish sooner
    fine_n: int = 8192  # for each warp of a row, beyond which a thread has twice the bins
    spare_share: float = 0.55  # of shared memory, up to which lists grow; the rest serves as cache

    # A team of blocks takes a longer row than this, or a share of a few rows of at least this size.
    block_n: int = 1 << 21
    share_bytes: int = 65536

    # One place of long rows is bracketed by a sample, and a filter lists what lies between.
    filtered_n: int = 1 << 17
    indexed_filtered_n: int = 1 << 19  # with positions, whose lists cost more
    filtered_bytes: int = 1 << 24
    draws_scale: float = 1.0  # the sample has about this times n ** (2 / 3) entries
    most_draws: int = 32768
    sigmas: float = 3.0  # of the margin for a single row
    filter_threads: int = 256
    filter_slots: int = 28  # for each thread
    filter_waves: int = 4


TUNING = RankTuning()
