"""Top-k of arrays in memory, on whichever back end holds them.

Everything here passes *candidates*: a pair of arrays `(bits, indices)` of shape `(*batch, m)`.
They are plain tuples of unsigned bits and int64, which survive any trip between workers.
"""

from dtopk.eager.candidates import from_part, has_masked, padding, shift, to_indices, to_values
from dtopk.eager.merging import merge
from dtopk.eager.selection import select

__all__ = [
    "from_part",
    "has_masked",
    "merge",
    "padding",
    "select",
    "shift",
    "to_indices",
    "to_values",
]
