"""The argument that every kernel takes, field for field as in `kernels/params.cuh`."""

import struct
from typing import NamedTuple

_POINTERS = struct.Struct("9Q")
_WORD = (1 << 64) - 1


class KernelParams(NamedTuple):
    """All but the pointers that come first, which are the arguments of `Program.run`."""

    # The rows, with strides in elements.
    rows: int  # of the result
    outer: int
    inner: int
    n: int
    k: int  # the length of a row of the result
    outer_stride: int
    inner_stride: int
    stride: int

    sorted: int
    index_bytes: int
    slot_bits: int  # the low bits of an entry, which hold its place in the row

    # The order. The first three act on an element that is shifted to the top of a register.
    negative_flip: int
    scale: int
    offset: int
    floor: int
    ceiling: int
    worst: int
    padding: int

    # Which entries compete. A width is 0 where there is no such array.
    starts_bytes: int = 0
    lengths_bytes: int = 0
    where_outer_stride: int = 0
    where_inner_stride: int = 0
    where_stride: int = 0

    # The segments that each row of the input is cut into, each of which is a row of the result.
    segment_count: int = 1
    bound_bytes: int = 0  # the width of an offset, or of a group's number
    label_bytes: int = 0
    short_length: int = 0  # a warp takes a segment up to this long
    piece_length: int = 0  # and a block so much of a longer one
    most_pieces: int = 0
    most_partials: int = 0  # pieces that are not a whole segment

    blocks_per_row: int = 1
    capacity: int = 0  # of the kernel's list of entries
    spans: int = 0  # that pruning cuts a row into

    # The sample, and the ranks in it that bracket the k-th entry; 0 leaves an end open.
    groups: int = 0
    group_size: int = 0
    low_rank: int = 0
    high_rank: int = 0
    sigmas: int = 0  # the margin, where the kernel finds the rank itself
    least_listed: int = 0  # of the row's best entries, that the sieve must find
    tally_words: int = 0  # the counters that a row's blocks share
    cleared_words: int = 0  # all the counters that must start from zero

    run: int = 0  # the length of the sorted runs of winners, or a warp's share of the segments

    # Approximate top-k.
    windows: int = 0
    seed: int = 0
    first_lap: int = 0  # of the whole row, in which this part of it starts
    lead: int = 0  # the places of that lap before the start
    laps: int = 0
    parts: int = 1
    aggregate: int = 0

    # Offsets into the workspace.
    maxima: int = 0
    samples: int = 0
    tallies: int = 0
    brackets: int = 0
    partials: int = 0
    candidates: int = 0
    doubtful: int = 0
    winners: int = 0
    merged: int = 0
    groups_found: int = 0
    members: int = 0
    pieces: int = 0

    def pack(self) -> bytes:
        return struct.pack(f"{len(self)}Q", *[field & _WORD for field in self])


pack_pointers = _POINTERS.pack
