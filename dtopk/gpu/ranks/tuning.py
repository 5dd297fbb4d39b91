"""The constants of the kernels for order statistics."""

from typing import NamedTuple


class RankTuning(NamedTuple):
    tiny_n: int = 32  # a thread sorts a row up to this long

    # A warp holds a row up to this size. A block has so many, or so many side by side.
    short_bytes: int = 8192
    short_along: int = 4
    short_across: int = 16
    short_registers: int = 32  # of each thread, besides those for its keys
    sorted_places: int = 3  # it sorts its row for so many, and one more for each 16 items

    # A block takes a row, or several that lie side by side.
    threads: int = 512  # at most, for one row
    items: int = 64  # that a thread reads, at least
    residents: int = 1024  # threads a multiprocessor, which caps their registers
    across_bytes: int = 64  # of the rows that a block reads side by side
    across_threads: int = 1024  # at most
    across_items: int = 64
    small_elements: int = 1 << 20  # few rows of so many in all get more threads, to finish sooner
    fine_n: int = 8192  # for each warp of a row, beyond which a thread has twice the bins

    # A team of blocks takes a longer row than this, or a share of a few rows of at least this size.
    block_n: int = 1 << 21
    share_bytes: int = 65536

    # One place of long rows is bracketed by a sample, and a filter lists what lies between.
    filtered_n: int = 1 << 17
    filtered_bytes: int = 1 << 24
    draws_scale: float = 1.0  # the sample has about this times n ** (2 / 3) entries
    most_draws: int = 32768
    sigmas: float = 4.0
    filter_threads: int = 256
    filter_slots: int = 28  # for each thread
    filter_waves: int = 4


TUNING = RankTuning()
