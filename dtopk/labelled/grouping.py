"""The groups that a label, or one of xarray's groupers, divides a dimension into."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import Grouper

from dtopk.arrays import Array

GroupBy: TypeAlias = Hashable | xr.DataArray | Grouper | Mapping[Any, Grouper] | None


class Groups(NamedTuple):
    dim: Hashable
    labels: xr.Variable  # in the order of xarray's `groupby`
    numbers: Array  # the group of each position, or -1 where it is in none
    is_coarser: bool = False  # whether a group may hold several labels of the coordinate `dim`

    def any_shorter_than(self, k: int) -> bool:
        sizes = np.bincount(self.numbers[self.numbers >= 0], minlength=self.labels.size)
        return bool((sizes < k).any())


def groups_along(
    dataset: xr.Dataset, row: Mapping[Hashable, int], groupby: Any, taken: Collection[Hashable]
) -> Groups:
    """The groups that `groupby` names or holds. They may not have one of the names `taken`."""
    if len(row) != 1:
        raise ValueError(f"groups divide one dimension, but dim names {list(row)}")
    (dim,), grouper = row, None
    if isinstance(groupby, Grouper):
        groupby, grouper = dim, groupby
    elif isinstance(groupby, Mapping) and len(groupby) == 1:
        ((groupby, grouper),) = groupby.items()
    label = groupby if isinstance(groupby, xr.DataArray) else _named(dataset, groupby)
    name = "group" if label.name is None else label.name
    if label.sizes != row:
        raise ValueError(
            f"the groups {name!r} must lie along {row} alone, but have sizes {dict(label.sizes)}"
        )
    indexes = [holder.indexes[dim] for holder in (label, dataset) if dim in holder.indexes]
    if len(indexes) == 2 and not indexes[0].equals(indexes[1]):
        raise ValueError(f"the groups {name!r} have other labels along {dim!r} than the data")
    groups = _by_values(name, label) if grouper is None else _by_grouper(name, label, grouper)
    name, namesake = groups.dim, dataset.variables.get(groups.dim)
    if name != dim and (name in dataset.dims or (namesake is not None and namesake.dims != (dim,))):
        taken = [name]
    if name in taken:
        raise ValueError(f"the groups' name {name!r} is already in use; rename them")
    return groups


def _by_values(name: Hashable, label: xr.DataArray) -> Groups:
    values = label.to_numpy() if isinstance(label.dtype, np.dtype) else label.to_pandas().array
    numbers, labels = pd.factorize(values, sort=True)
    labels = np.asarray(labels, values.dtype if isinstance(values, np.ndarray) else None)
    return Groups(name, xr.Variable([name], labels, label.attrs), numbers)


def _by_grouper(name: Hashable, label: xr.DataArray, grouper: Grouper) -> Groups:
    """Has xarray group the positions, so that the groups are exactly its own."""
    positions = xr.DataArray(np.arange(label.size), {name: label.variable.compute()}, label.dims)
    grouped = positions.groupby({name: grouper})
    counts = grouped.count()  # which has the empty groups too
    (dim,), numbers = counts.dims, np.full(label.size, -1)
    for key, members in grouped:
        if (numbers[members.values] >= 0).any():
            raise ValueError(f"the groups of {grouper} overlap; rank them one at a time")
        numbers[members.values] = counts.indexes[dim].get_loc(key)
    return Groups(dim, counts[dim].variable, numbers, is_coarser=dim == name)


def _named(dataset: xr.Dataset, name: Any) -> xr.DataArray:
    if not isinstance(name, Hashable):
        raise TypeError(
            "groupby must be a name, a DataArray or one of xarray's groupers, "
            f"got {type(name).__name__}"
        )
    try:
        return dataset[name]
    except (KeyError, AttributeError):  # the second where a coordinate lacks such a part of a date
        names = ", ".join(name for name in dataset.variables if isinstance(name, str))
        raise ValueError(
            f"groupby={name!r} is neither a coordinate nor a part of a date such as 'time.year'; "
            + (f"the data has {names}" if names else "the data has no coordinates")
        ) from None
