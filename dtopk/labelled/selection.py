"""Turns names of dimensions into axes, and a bare result into a dataset with its labels."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from dtopk.arrays import Array, TopK, chunk_of, is_masked
from dtopk.labelled.blanks import as_numpy, blanked, may_be_masked, unmasked, without_mask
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
        names = names_in(dim)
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
    def answer_dims(self) -> list[Hashable]:
        return [self.groups.dim, self.rank_dim] if self.groups else [self.rank_dim]

    @property
    def result_dims(self) -> list[Hashable]:
        return self._ranked(self.dims)

    def with_positions(self, dataset: xr.Dataset) -> xr.Dataset:
        """A dimension without labels gets its positions, or nothing would say where a winner was.

        What the groups are named after gives its name up to their own labels.
        """
        bare = {d: np.arange(size) for d, size in self.row.items() if d not in dataset.variables}
        dataset = dataset.assign_coords(bare)
        if self.groups and self.groups.dim in dataset.variables:
            if self.groups.is_coarser:
                own = dataset.variables[self.groups.dim].to_base_variable()
                dataset = dataset.assign_coords({f"{self.rank_dim}_{self.groups.dim}": own})
            return dataset.drop_vars([self.groups.dim])
        return dataset

    def kept(self, dataset: xr.Dataset) -> xr.Dataset:
        """The part of the result that does not depend on who wins."""
        kept = dataset.drop_dims(self.row, errors="ignore")
        return kept.assign_coords({self.groups.dim: self.groups.labels}) if self.groups else kept

    def label(self, dataset: xr.Dataset, result: TopK) -> xr.Dataset:
        """The `result` of ranking `dataset[by]`, with all else of `dataset` at its winners."""
        dims, attributes = self.result_dims, dataset.variables[self.by].attrs
        winners, present = xr.Variable(dims, result.indices), self._present(result)
        values = without_mask(result.values) if is_masked(result.values) else result.values
        found = {self.by: xr.Variable(dims, values, attributes)}
        is_padded = self.groups and self.groups.any_shorter_than(winners.sizes[self.rank_dim])
        if is_masked(result.values) or (is_padded and values.dtype.kind in "biu"):
            found[self.by] = blanked(found[self.by], present, dataset.variables[self.by])
        dataset = self.with_positions(dataset)
        for name, variable in dataset.variables.items():
            if name != self.by and self.row.keys() & set(variable.dims):
                found[name] = blanked(self._take(variable, winners), present, variable)
        coords = {name: found.pop(name) for name in dataset.coords if name in found}
        return self.kept(dataset).assign_coords(coords).assign(found)

    def _ranked(self, dims: Iterable[Hashable]) -> list[Hashable]:
        """As in `topk`, one dimension keeps its place, and several become the last."""
        new = self.answer_dims
        if len(self.row) == 1:
            return [one for name in dims for one in (new if name in self.row else [name])]
        return [*(name for name in dims if name not in self.row), *new]

    def _present(self, result: TopK) -> xr.Variable | None:
        """Which winners are real entries, or None if all must be."""
        values, indices = result
        has_masks = is_masked(chunk_of(values))
        if values.dtype.kind in "biu" and not (self.groups or has_masks):
            return None
        present = indices >= 0
        if has_masks or may_be_masked(values):
            present = present & unmasked(values)
        if values.dtype.kind not in "biu":  # xarray's `notnull` does not know bfloat16
            data = without_mask(values) if has_masks else values
            present = present & (data == data)
        return xr.Variable(self.result_dims, present)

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
            variable = variable.copy(data=as_numpy(variable.data))
        # The groups may be named after the very dimension that they divide.
        apart = {name: object() for name in along}
        variable = xr.Variable(
            [apart.get(d, d) for d in variable.dims], variable.data, variable.attrs
        )
        data = variable.set_dims([*batch, *apart.values()]).data
        indices = winners.set_dims([*batch, self.rank_dim]).data
        taken = take_along_axis(data, indices, tuple(range(len(batch), data.ndim)))
        return xr.Variable([*batch, self.rank_dim], taken, variable.attrs).transpose(*dims)


def names_in(dim: Any) -> list[Hashable]:
    return [dim] if isinstance(dim, str) or not isinstance(dim, Iterable) else list(dim)


def _project(indices: Array, row: Mapping[Hashable, int], along: list[Hashable]) -> Array:
    """Turns positions that count through all of `row` into ones that count through `along`."""
    projected, sizes = 0, list(row.values())
    for number, (name, size) in enumerate(row.items()):
        if name in along:
            projected = projected * size + indices // math.prod(sizes[number + 1 :]) % size
    return projected
