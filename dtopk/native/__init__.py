"""The public functions for NumPy, CuPy, sparse and Dask arrays, on which the frameworks stand.

Each checks its arguments, and then selects now or builds a graph. Only `take_along_axis`, and
`group_topk` where it has to count the groups, make the host wait for a GPU.
"""

from dtopk.native.groups import group_topk
from dtopk.native.merging import as_parts, merge, starts_of
from dtopk.native.operands import check_one_device
from dtopk.native.selection import approx_topk, approximation, check_within, select, topk
from dtopk.native.take import check_take, take_along_axis

__all__ = [
    "approx_topk",
    "approximation",
    "as_parts",
    "check_one_device",
    "check_take",
    "check_within",
    "group_topk",
    "merge",
    "select",
    "starts_of",
    "take_along_axis",
    "topk",
]
