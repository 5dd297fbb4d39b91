"""Batched top-k for the price of reading the data once, with one answer on any device."""

from importlib import import_module
from typing import TYPE_CHECKING

from dtopk.api import approx_topk, merge, topk, topk_logprobs
from dtopk.arrays import TopK
from dtopk.groups import group_topk
from dtopk.take import take_along_axis

if TYPE_CHECKING:
    from dtopk import xla as xla
    from dtopk.io.inputs import read_array
    from dtopk.launch.clients import connect
    from dtopk.neighbors import Index, knn
    from dtopk.patch import patch_dask, patch_torch
    from dtopk.plan import SelectK
    from dtopk.running import RunningTopK
    from dtopk.statistics import kth, quantile, topk_mask
    from dtopk.tables.rows import top_rows

__version__ = "0.3.0"
__all__ = [
    "Index",
    "RunningTopK",
    "SelectK",
    "TopK",
    "approx_topk",
    "connect",
    "group_topk",
    "knn",
    "kth",
    "merge",
    "patch_dask",
    "patch_torch",
    "quantile",
    "read_array",
    "take_along_axis",
    "top_rows",
    "topk",
    "topk_logprobs",
    "topk_mask",
]

# A program that only selects waits for none of these modules, nor for what they import.
_ON_FIRST_USE = {
    "Index": "neighbors",
    "RunningTopK": "running",
    "SelectK": "plan",
    "connect": "launch.clients",
    "knn": "neighbors",
    "kth": "statistics",
    "patch_dask": "patch",
    "patch_torch": "patch",
    "quantile": "statistics",
    "read_array": "io.inputs",
    "top_rows": "tables.rows",
    "topk_mask": "statistics",
}

if not TYPE_CHECKING:  # a checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "xla":
            return import_module("dtopk.xla")
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'dtopk' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"dtopk.{_ON_FIRST_USE[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return list({*globals(), *_ON_FIRST_USE, "xla"})
