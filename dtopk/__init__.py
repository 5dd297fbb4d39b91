"""Batched top-k for the price of reading the data once, with one answer on any device."""

from dtopk import xla as xla
from dtopk.api import approx_topk, merge, topk
from dtopk.arrays import TopK
from dtopk.neighbors import knn
from dtopk.patch import patch_dask
from dtopk.take import take_along_axis

__all__ = ["TopK", "approx_topk", "knn", "merge", "patch_dask", "take_along_axis", "topk"]
