"""Importing this module adds `.dtopk.topk` to xarray's `DataArray` and `Dataset`."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from dtopk.api import topk
from dtopk.arrays import Array, is_dask, is_on_gpu
from dtopk.take import take_along_axis

__all__ = ["DataArrayAccessor", "DatasetAccessor"]


@xr.register_dataarray_accessor("dtopk")
class DataArrayAccessor:
    def __init__(self, array: xr.DataArray) -> None:
        self._array = array

    def topk(
        self,
        k: int,
        dim: Hashable | Iterable[Hashable],
        *,
        rank_dim: Hashable = "nth",
        largest: bool = True,
        sorted: bool = True,
        nan: str = "last",
        split_every: int | None = None,
    ) -> xr.DataArray:
        """The `k` best entries along `dim`, with the coordinates at which they were found.

        Args:
            dim: One dimension or several. They become `rank_dim`, which runs from the best entry.
                Their coordinates are NaN or NaT where the entry is missing.

        The other arguments are those of `dtopk.topk`. Dask data stays lazy.
        """
        array, by = self._array, object()  # a name that no coordinate has
        options = {"largest": largest, "sorted": sorted, "nan": nan, "split_every": split_every}
        result = _select(array.to_dataset(name=by), k, dim, by, rank_dim, options)[by]
        result.name = array.name
        return result


@xr.register_dataset_accessor("dtopk")
class DatasetAccessor:
    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    def topk(
        self,
        k: int,
        dim: Hashable | Iterable[Hashable],
        by: Hashable,
        *,
        rank_dim: Hashable = "nth",
        largest: bool = True,
        sorted: bool = True,
        nan: str = "last",
        split_every: int | None = None,
    ) -> xr.Dataset:
        """The `k` best entries of the variable `by`, and all else that lies along `dim` at those.

        The other arguments are those of `DataArray.dtopk.topk`.
        """
        if by not in self._dataset.variables:
            raise ValueError(
                f"by={by!r} is not among the variables {list(self._dataset.variables)}"
            )
        options = {"largest": largest, "sorted": sorted, "nan": nan, "split_every": split_every}
        return _select(self._dataset, k, dim, by, rank_dim, options)


def _select(
    dataset: xr.Dataset, k: int, dim: Any, by: Hashable, rank_dim: Hashable, options: dict[str, Any]
) -> xr.Dataset:
    ranked = dataset.variables[by]
    row = _row(ranked, dim)
    if rank_dim in dataset.variables or (rank_dim in dataset.dims and rank_dim not in row):
        raise ValueError(f"rank_dim={rank_dim!r} is already in use; pass another name")
    axes = ranked.get_axis_num(list(row))
    values, indices = topk(ranked.data, k, axes[0] if len(axes) == 1 else axes, **options)
    dims = _ranked_dims(ranked.dims, row, rank_dim)
    winners = xr.Variable(dims, indices)

    # A dimension without labels gets its positions, or nothing would say where a winner was.
    dataset = dataset.assign_coords({d: dataset[d] for d in row if d not in dataset.variables})
    found = {by: xr.Variable(dims, values, ranked.attrs)}
    for name, variable in dataset.variables.items():
        if name != by and row.keys() & set(variable.dims):
            found[name] = _blank_missing(_take(variable, winners, row, rank_dim), found[by])
    coords = {name: found.pop(name) for name in dataset.coords if name in found}
    return dataset.drop_dims(row).assign_coords(coords).assign(found)


def _row(ranked: xr.Variable, dim: Any) -> dict[Hashable, int]:
    """The sizes of the dimensions to select along, in the variable's own order."""
    names = [dim] if isinstance(dim, str) or not isinstance(dim, Iterable) else list(dim)
    row = {name: size for name, size in ranked.sizes.items() if name in names}
    if not names or len(row) != len(names):
        raise ValueError(f"dim={dim!r} must name one or more of the dimensions {ranked.dims}")
    return row


def _ranked_dims(
    dims: Iterable[Hashable], row: Mapping[Hashable, int], rank_dim: Hashable
) -> list[Hashable]:
    """As in `topk`, one dimension keeps its place, and several become the last."""
    if len(row) == 1:
        return [rank_dim if name in row else name for name in dims]
    return [*(name for name in dims if name not in row), rank_dim]


def _take(
    variable: xr.Variable, winners: xr.Variable, row: Mapping[Hashable, int], rank_dim: Hashable
) -> xr.Variable:
    """`variable` at the `winners`. It may lack some of their dimensions, and have others."""
    along = [name for name in row if name in variable.dims]
    if len(along) < len(row):
        winners = winners.copy(data=_project(winners.data, row, along))
    own = _ranked_dims(variable.dims, row, rank_dim)
    dims = own if set(winners.dims) <= set(own) else list(dict.fromkeys([*winners.dims, *own]))
    batch = [name for name in dims if name != rank_dim]
    variable = variable.to_base_variable()
    if not isinstance(variable.dtype, np.dtype):  # pandas' own arrays have only one dimension
        variable = variable.copy(data=np.asarray(variable.data))
    data = variable.set_dims([*batch, *along]).data
    indices = winners.set_dims([*batch, rank_dim]).data
    taken = take_along_axis(data, indices, tuple(range(len(batch), data.ndim)))
    return xr.Variable([*batch, rank_dim], taken, variable.attrs).transpose(*dims)


def _project(indices: Array, row: Mapping[Hashable, int], along: list[Hashable]) -> Array:
    """Turns positions that count through all of `row` into ones that count through `along`."""
    projected, sizes = 0, list(row.values())
    for number, (name, size) in enumerate(row.items()):
        if name in along:
            projected = projected * size + indices // math.prod(sizes[number + 1 :]) % size
    return projected


def _blank_missing(taken: xr.Variable, values: xr.Variable) -> xr.Variable:
    if values.dtype.kind in "biu":
        return taken
    present = values.data == values.data  # xarray's `notnull` does not know bfloat16
    if is_on_gpu(present) and not is_on_gpu(taken.data):  # as labels always are
        present = _to_host(present)
    blank = [np.array(np.nan, taken.dtype)] if taken.dtype.name == "bfloat16" else []
    blanked: xr.Variable = taken.where(xr.Variable(values.dims, present), *blank)
    blanked.attrs = taken.attrs
    return blanked


def _to_host(x: Array) -> Array:
    return x.map_blocks(_to_host, meta=np.empty(0, x.dtype)) if is_dask(x) else x.get()
