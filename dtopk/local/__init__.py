"""Top-k of arrays in memory, on whichever back end holds them.

Everything here passes *candidates*: a pair of arrays `(bits, indices)` of shape `(*batch, m)`.
They are plain tuples of unsigned bits and int64, which survive any trip between workers.
"""

from dtopk.local.approximate import select_in_stretch
from dtopk.local.candidates import (
    from_part,
    has_masked,
    pad,
    padding,
    shift,
    to_indices,
    to_result,
    to_values,
)
from dtopk.local.groups import check_groups, check_offsets, move_groups
from dtopk.local.merging import merge
from dtopk.local.selection import select, select_in_groups

__all__ = [
    "check_groups",
    "check_offsets",
    "from_part",
    "has_masked",
    "merge",
    "move_groups",
    "pad",
    "padding",
    "select",
    "select_in_groups",
    "select_in_stretch",
    "shift",
    "to_indices",
    "to_result",
    "to_values",
]
