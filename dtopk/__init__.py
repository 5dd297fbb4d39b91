"""Batched top-k for the price of reading the data once, with one answer on any device."""

from importlib import import_module
from typing import TYPE_CHECKING

from dtopk import xla as xla
from dtopk.api import approx_topk, merge, topk
from dtopk.arrays import TopK
from dtopk.neighbors import knn
from dtopk.patch import patch_dask
from dtopk.plan import SelectK
from dtopk.take import take_along_axis

if TYPE_CHECKING:
    from dtopk.io.inputs import read_array
    from dtopk.launch.clients import connect

__version__ = "0.2.0"
__all__ = [
    "SelectK",
    "TopK",
    "approx_topk",
    "connect",
    "knn",
    "merge",
    "patch_dask",
    "read_array",
    "take_along_axis",
    "topk",
]

# These need `dask.array` or `distributed`, which take longer to load than all the rest.
_ON_FIRST_USE = {"connect": "dtopk.launch.clients", "read_array": "dtopk.io.inputs"}

if not TYPE_CHECKING:  # a checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'dtopk' has no attribute {name!r}")
        return getattr(import_module(_ON_FIRST_USE[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_ON_FIRST_USE]
