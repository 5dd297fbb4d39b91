"""Top-k of arrays in memory, on whichever back end holds them.

Everything here passes *candidates*: a pair of arrays `(bits, indices)` of shape `(*batch, m)`.
They are plain tuples of unsigned bits and integers, which survive any trip between workers.
"""

from dtopk.local.approximate import select_in_stretch
from dtopk.local.candidates import from_part, has_masked, pad, padding, shift, to_result
from dtopk.local.merging import merge
from dtopk.local.selection import select, select_in_groups

__all__ = [
    "from_part",
    "has_masked",
    "merge",
    "pad",
    "padding",
    "select",
    "select_in_groups",
    "select_in_stretch",
    "shift",
    "to_result",
]
