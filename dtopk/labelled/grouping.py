"""The groups that a label divides a dimension into."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dtopk.arrays import Array


class Groups(NamedTuple):
    dim: Hashable
    labels: xr.Variable  # ascending, as xarray's `groupby` has them
    numbers: Array  # the group of each position, or -1 where its label is missing


def groups_along(
    dataset: xr.Dataset, row: Mapping[Hashable, int], groupby: Any, taken: Collection[Hashable]
) -> Groups:
    """The groups that `groupby` names or holds. They may not have one of the names `taken`."""
    label = groupby if isinstance(groupby, xr.DataArray) else _named(dataset, groupby)
    name = "group" if label.name is None else label.name
    if len(row) != 1:
        raise ValueError(f"groups divide one dimension, but dim names {list(row)}")
    if label.sizes != row:
        raise ValueError(
            f"the groups {name!r} must lie along {row} alone, but have sizes {dict(label.sizes)}"
        )
    (dim,) = row
    indexes = [holder.indexes[dim] for holder in (label, dataset) if dim in holder.indexes]
    if len(indexes) == 2 and not indexes[0].equals(indexes[1]):
        raise ValueError(f"the groups {name!r} have other labels along {dim!r} than the data")
    namesake = dataset.variables.get(name)
    if name != dim and (name in dataset.dims or (namesake is not None and namesake.dims != (dim,))):
        taken = [name]
    if name in taken:
        raise ValueError(f"the groups' name {name!r} is already in use; rename them")
    numbers, labels = pd.factorize(label.to_numpy(), sort=True)
    return Groups(
        name, xr.Variable([name], np.asarray(labels, label.to_numpy().dtype), label.attrs), numbers
    )


def _named(dataset: xr.Dataset, name: Any) -> xr.DataArray:
    if not isinstance(name, Hashable):
        raise TypeError(f"groupby must be a name or a DataArray, got {type(name).__name__}")
    try:
        return dataset[name]
    except (KeyError, AttributeError):  # the second where a coordinate lacks such a part of a date
        raise ValueError(
            f"groupby={name!r} is neither one of {list(dataset.variables)}, "
            "nor a part of a date such as 'time.year'"
        ) from None
