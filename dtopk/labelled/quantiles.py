"""Quantiles along named dimensions, with the variables, coordinates and attributes of xarray's."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import xarray as xr

from dtopk.arrays import chunk_of, is_masked
from dtopk.core import quantiles
from dtopk.core.order import is_supported
from dtopk.labelled.blanks import blanked, unmasked, without_mask
from dtopk.labelled.selection import names_in
from dtopk.statistics import quantile

DIM = "quantile"


def quantiles_of(dataset: xr.Dataset, q: Any, dim: Any, method: str, skipna: bool) -> xr.Dataset:
    """Reduces every data variable that has one of the dimensions `dim`."""
    dims, skipna = dims_of(dim, dataset.dims), skipna is None or skipna  # None is xarray's default
    if np.ndim(q := np.asarray(q, np.float64)) > 1:
        raise ValueError(f"q must be a number or a list of numbers, but has shape {q.shape}")
    quantiles.shares(q.reshape(-1).tolist(), method, skipna)
    reduced = {
        name: _reduced(name, variable, q, dims, method, skipna)
        for name, variable in dataset.variables.items()
        if name not in dataset.coords and is_reduced(variable, dims)
    }
    result = frame_of(dataset, q, dims).assign(reduced)
    return result[[*dataset.data_vars]].assign_coords(result.coords)  # in their first order


def dims_of(dim: Any, known: Collection[Hashable]) -> list[Hashable]:
    if dim is None or dim is ...:
        return list(known)
    if not set(names := names_in(dim)) <= set(known):
        raise ValueError(f"dim={dim!r} must name some of the dimensions {tuple(known)}")
    return names


def frame_of(dataset: xr.Dataset, q: Any, dims: Collection[Hashable]) -> xr.Dataset:
    """The part of the result that does not depend on the data."""
    gone = [name for name, variable in dataset.variables.items() if is_reduced(variable, dims)]
    frame = dataset.drop_vars(gone)
    if DIM in frame.dims or DIM in frame.data_vars:
        raise ValueError(f"the result needs the name {DIM!r}, which is in use; rename that")
    return frame.assign_coords({DIM: q})


def is_reduced(variable: xr.Variable, dims: Collection[Hashable]) -> bool:
    """xarray also counts a scalar as a row of its own."""
    return not variable.dims or not set(variable.dims).isdisjoint(dims)


def _reduced(
    name: Hashable,
    variable: xr.Variable,
    q: Any,
    dims: Collection[Hashable],
    method: Any,
    skipna: bool,
) -> xr.Variable:
    if variable.dtype.kind in "STU":
        which = f"the variable {name!r}" if isinstance(name, str) else "the array"
        raise TypeError(f"{which} holds text, which has no quantiles")
    along = [dim for dim in variable.dims if dim in dims]
    if not isinstance(variable.dtype, np.dtype) or not is_supported(variable.dtype):
        # Such as the bounds of a calendar that NumPy lacks, which are objects.
        return variable.quantile(q, along, method=method, skipna=skipna)
    axes = tuple(map(variable.dims.index, along))
    values = quantile(variable.data, q, axes, method=method, skipna=skipna)
    left = [*[DIM] * q.ndim, *(dim for dim in variable.dims if dim not in dims)]
    attributes = None if xr.get_options()["keep_attrs"] is False else variable.attrs
    if not is_masked(chunk_of(values)):
        return xr.Variable(left, values, attributes)
    data = xr.Variable(left, without_mask(values), attributes)
    return blanked(data, xr.Variable(left, unmasked(values)), variable)
