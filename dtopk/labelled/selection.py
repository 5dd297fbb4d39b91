"""Turns names of dimensions into axes, and a bare result into a dataset with its labels."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from dtopk.arrays import Array, TopK, is_dask, is_masked, is_on_gpu
from dtopk.labelled.grouping import Groups, groups_along
from dtopk.take import take_along_axis


@dataclass(frozen=True)
class Selection:
    """Which dimensions of a variable make up its rows, and what takes their place."""

    by: Hashable  # the variable's name
    dims: tuple[Hashable, ...]
    row: dict[Hashable, int]  # the sizes of the dimensions to select along, in the order of `dims`
    rank_dim: Hashable
    groups: Groups | None

    @classmethod
    def of(
        cls,
        dataset: xr.Dataset,
        by: Hashable,
        sizes: Mapping[Hashable, int],
        dim: Any,
        rank_dim: Hashable = "nth",
        groupby: Any = None,
    ) -> "Selection":
        """Checks the arguments. The variable has `sizes`, and need not be in `dataset` itself."""
        names = [dim] if isinstance(dim, str) or not isinstance(dim, Iterable) else list(dim)
        row = {name: size for name, size in sizes.items() if name in names}
        if not names or len(row) != len(names):
            raise ValueError(f"dim={dim!r} must name one or more of the dimensions {tuple(sizes)}")
        in_use = {by, *dataset.variables, *({*dataset.dims, *sizes} - row.keys())}
        if rank_dim in in_use:
            raise ValueError(f"rank_dim={rank_dim!r} is already in use; pass another name")
        groups = None if groupby is None else groups_along(dataset, row, groupby, {by, rank_dim})
        return cls(by, tuple(sizes), row, rank_dim, groups)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(map(self.dims.index, self.row))

    @property
    def result_dims(self) -> list[Hashable]:
        return self._ranked(self.dims)

    def with_positions(self, dataset: xr.Dataset) -> xr.Dataset:
        """A dimension without labels gets its positions, or nothing would say where a winner was.

        What the groups are named after is left out, as their own labels take its name.
        """
        bare = {d: np.arange(size) for d, size in self.row.items() if d not in dataset.variables}
        dataset = dataset.assign_coords(bare)
        if self.groups and self.groups.dim in dataset.variables:
            return dataset.drop_vars([self.groups.dim])
        return dataset

    def kept(self, dataset: xr.Dataset) -> xr.Dataset:
        """The part of the result that does not depend on who wins."""
        kept = dataset.drop_dims(self.row, errors="ignore")
        return kept.assign_coords({self.groups.dim: self.groups.labels}) if self.groups else kept

    def found(
        self, variables: Mapping[Hashable, xr.Variable], result: TopK, blank: Any = None
    ) -> dict[Hashable, xr.Variable]:
        """Those of `variables` that lie along the row, at the winners.

        Where a winner is missing they hold `blank`, by default NaN or NaT.
        """
        winners, present = xr.Variable(self.result_dims, result.indices), self._present(result)
        return {
            name: _where(self._take(variable, winners), present, winners.dims, blank)
            for name, variable in variables.items()
            if name != self.by and self.row.keys() & set(variable.dims)
        }

    def label(self, dataset: xr.Dataset, result: TopK) -> xr.Dataset:
        """The `result` of ranking `dataset[by]`, with all else of `dataset` at its winners."""
        values = xr.Variable(self.result_dims, result.values, dataset.variables[self.by].attrs)
        dataset = self.with_positions(dataset)
        found = {self.by: values} | self.found(dataset.variables, result)
        coords = {name: found.pop(name) for name in dataset.coords if name in found}
        return self.kept(dataset).assign_coords(coords).assign(found)

    def _ranked(self, dims: Iterable[Hashable]) -> list[Hashable]:
        """As in `topk`, one dimension keeps its place, and several become the last."""
        new = [self.groups.dim, self.rank_dim] if self.groups else [self.rank_dim]
        if len(self.row) == 1:
            return [one for name in dims for one in (new if name in self.row else [name])]
        return [*(name for name in dims if name not in self.row), *new]

    def _present(self, result: TopK) -> Array | None:
        """Which winners are real entries, or None if all must be."""
        values, indices = result
        if is_masked(values):
            return np.ma.filled(values == values, False) & (indices >= 0)
        if values.dtype.kind not in "biu":
            return values == values  # xarray's `notnull` does not know bfloat16
        return indices >= 0 if self.groups else None

    def _take(self, variable: xr.Variable, winners: xr.Variable) -> xr.Variable:
        """`variable` at the `winners`. It may lack some of their dimensions, and have others."""
        along = [name for name in self.row if name in variable.dims]
        if len(along) < len(self.row):
            winners = winners.copy(data=_project(winners.data, self.row, along))
        own = self._ranked(variable.dims)
        dims = own if set(winners.dims) <= set(own) else list(dict.fromkeys([*winners.dims, *own]))
        batch = [name for name in dims if name != self.rank_dim]
        variable = variable.to_base_variable()
        if not isinstance(variable.dtype, np.dtype):  # pandas' own arrays have only one dimension
            variable = variable.copy(data=np.asarray(variable.data))
        # The groups may be named after the very dimension that they divide.
        apart = {name: object() for name in along}
        variable = xr.Variable(
            [apart.get(d, d) for d in variable.dims], variable.data, variable.attrs
        )
        data = variable.set_dims([*batch, *apart.values()]).data
        indices = winners.set_dims([*batch, self.rank_dim]).data
        taken = take_along_axis(data, indices, tuple(range(len(batch), data.ndim)))
        return xr.Variable([*batch, self.rank_dim], taken, variable.attrs).transpose(*dims)


def _project(indices: Array, row: Mapping[Hashable, int], along: list[Hashable]) -> Array:
    """Turns positions that count through all of `row` into ones that count through `along`."""
    projected, sizes = 0, list(row.values())
    for number, (name, size) in enumerate(row.items()):
        if name in along:
            projected = projected * size + indices // math.prod(sizes[number + 1 :]) % size
    return projected


def _where(
    taken: xr.Variable, present: Array | None, dims: tuple[Hashable, ...], blank: Any
) -> xr.Variable:
    if present is None:
        return taken
    if is_on_gpu(present) and not is_on_gpu(taken.data):  # as labels always are
        present = _to_host(present)
    if taken.dtype.name == "bfloat16":
        blank = np.array(np.nan, taken.dtype)
    other = {} if blank is None else {"other": blank}
    blanked: xr.Variable = taken.where(xr.Variable(dims, present), **other)
    blanked.attrs = taken.attrs
    return blanked


def _to_host(x: Array) -> Array:
    return x.map_blocks(_to_host, meta=np.empty(0, x.dtype)) if is_dask(x) else x.get()
