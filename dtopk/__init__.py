"""Batched top-k for the price of reading the data once, with one answer on any device."""

from dtopk.api import approx_topk, merge, topk
from dtopk.arrays import TopK
from dtopk.take import take_along_axis

__all__ = ["TopK", "approx_topk", "merge", "take_along_axis", "topk"]
