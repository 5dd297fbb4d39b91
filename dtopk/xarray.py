"""Importing this module adds the accessor `.dtopk` to xarray's `DataArray` and `Dataset`."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import xarray as xr

from dtopk.api import topk
from dtopk.groups import group_topk
from dtopk.labelled import dates
from dtopk.labelled.grouping import GroupBy
from dtopk.labelled.quantiles import quantiles_of
from dtopk.labelled.selection import Selection

__all__ = ["DataArrayAccessor", "DatasetAccessor", "encode_dates"]

Result = TypeVar("Result", xr.DataArray, xr.Dataset)


@xr.register_dataarray_accessor("dtopk")
class DataArrayAccessor:
    """What `.dtopk` of a `DataArray` is.

    Args:
        array: The array to rank.

    Example:
        >>> import xarray as xr, dtopk.xarray
        >>> xr.DataArray([4, 9, 6], dims="day").dtopk.topk(1, "day").values
        array([9])
    """

    def __init__(self, array: xr.DataArray) -> None:
        self._array = array

    def topk(
        self,
        k: int,
        dim: Hashable | Iterable[Hashable],
        *,
        groupby: GroupBy = None,
        rank_dim: Hashable = "nth",
        largest: bool = True,
        sorted: bool = True,
        nan: str = "last",
        split_every: int | None = None,
    ) -> xr.DataArray:
        """The `k` best entries along `dim`, with the coordinates at which they were found.

        Args:
            k: How many entries to keep.
            dim: One dimension or several. They become `rank_dim`, which runs from the best entry.
            groupby: Ranks each group by itself: a coordinate's name, a part of a date such as
                "time.year", a 1-D array along `dim`, or one of xarray's groupers, alone or as
                `{name: grouper}`. The groups become a dimension before `rank_dim`, and one with
                fewer than `k` entries ends in missing values.
            rank_dim: The name of the new dimension.
            largest, sorted, nan, split_every: As in `dtopk.topk`.

        Returns:
            The winners, whose coordinates along `dim` are NaN or NaT where a winner is missing.
            Integers that float64 would round then become objects. Dask data stays lazy.

        Raises:
            ValueError: If a name is unknown or in use, or `k` is out of range.

        Example:
            >>> import xarray as xr, dtopk.xarray
            >>> heat = xr.DataArray([20.0, 31.0, 25.0], {"day": [7, 8, 9]})
            >>> heat.dtopk.topk(2, "day").day.values
            array([8., 9.])
        """
        options = {"largest": largest, "sorted": sorted, "nan": nan, "split_every": split_every}
        dataset = self._array.to_dataset(name=_UNNAMED)
        result = _select(dataset, k, dim, _UNNAMED, rank_dim, groupby, options)
        return _array_of(result, self._array.name)

    def quantile(
        self,
        q: Any,
        dim: Hashable | Iterable[Hashable] | None,
        *,
        method: str = "linear",
        skipna: bool = True,
    ) -> xr.DataArray:
        """What xarray's own `quantile` gives, but on any chunking and without sorting.

        Args:
            q: A number from 0 to 1, or a list of them.
            dim: One dimension or several, or None for all.
            method, skipna: As in `dtopk.quantile`, which also sets the result's dtype.

        Returns:
            The quantiles, with the coordinate "quantile". Dask data stays lazy.

        Raises:
            ValueError: If a name is unknown or in use, or `q` is out of range.

        Example:
            >>> import xarray as xr, dtopk.xarray
            >>> xr.DataArray([20.0, 31.0, 25.0], dims="day").dtopk.quantile([0.5, 1], "day").values
            array([25., 31.])
        """
        result = quantiles_of(self._array.to_dataset(name=_UNNAMED), q, dim, method, skipna)
        return _array_of(result, self._array.name)


@xr.register_dataset_accessor("dtopk")
class DatasetAccessor:
    """What `.dtopk` of a `Dataset` is.

    Args:
        dataset: The dataset, of which one variable is ranked.

    Example:
        >>> import xarray as xr, dtopk.xarray
        >>> xr.Dataset({"heat": ("day", [4, 9, 6])}).dtopk.topk(1, "day", "heat").day.values
        array([1])
    """

    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    def topk(
        self,
        k: int,
        dim: Hashable | Iterable[Hashable],
        by: Hashable,
        *,
        groupby: GroupBy = None,
        rank_dim: Hashable = "nth",
        largest: bool = True,
        sorted: bool = True,
        nan: str = "last",
        split_every: int | None = None,
    ) -> xr.Dataset:
        """The `k` best entries of the variable `by`, and all else that lies along `dim` at those.

        Args:
            by: The variable to rank.
            k, dim, groupby, rank_dim, largest, sorted, nan, split_every: As for a `DataArray`.

        Returns:
            The dataset at the winners. What does not lie along `dim` is kept as it is.

        Raises:
            ValueError: If a name is unknown or in use, or `k` is out of range.

        Example:
            >>> import xarray as xr, dtopk.xarray
            >>> days = xr.Dataset({"heat": ("day", [20, 31, 25]), "wind": ("day", [3, 1, 6])})
            >>> days.dtopk.topk(2, "day", by="heat").wind.values
            array([1, 6])
        """
        if by not in self._dataset.variables:
            raise ValueError(
                f"by={by!r} is not among the variables {list(self._dataset.variables)}"
            )
        options = {"largest": largest, "sorted": sorted, "nan": nan, "split_every": split_every}
        return _select(self._dataset, k, dim, by, rank_dim, groupby, options)

    def quantile(
        self,
        q: Any,
        dim: Hashable | Iterable[Hashable] | None,
        *,
        method: str = "linear",
        skipna: bool = True,
    ) -> xr.Dataset:
        """The quantiles of every variable that lies along `dim`. The others are kept as they are.

        Args:
            q, dim, method, skipna: As for a `DataArray`.

        Example:
            >>> import xarray as xr, dtopk.xarray
            >>> xr.Dataset({"heat": ("day", [20, 31, 25])}).dtopk.quantile(0.5, "day").heat.item()
            25.0
        """
        return quantiles_of(self._dataset, q, dim, method, skipna)


def encode_dates(result: Result) -> Result:
    """Prepares a result for saving, where it has dates of a calendar such as `noleap`.

    xarray cannot save such dates if one is missing, as it is beside a missing winner.

    Args:
        result: What `.dtopk.topk` gave. If it is lazy and may hold such dates, it is computed.

    Returns:
        A copy with those dates as numbers, with `units` and `calendar`. A missing date becomes the
        year -99999, below the attribute `valid_min`. The netCDF4 library masks it, and xarray
        shows that year.

    Example:
        >>> import numpy as np, xarray as xr, dtopk.xarray
        >>> days = xr.date_range("2000-01-01", periods=2, calendar="noleap")
        >>> best = xr.DataArray([1.0, np.nan], {"time": days}).dtopk.topk(2, "time")
        >>> saved = xr.decode_cf(dtopk.xarray.encode_dates(best).to_dataset(name="best"))
        >>> saved.time.dt.year.values.tolist()
        [2000, -99999]
    """
    if isinstance(result, xr.DataArray):
        return _array_of(encode_dates(result.to_dataset(name=_UNNAMED)), result.name)
    if any(variable.dtype == object and variable.chunks for variable in result.variables.values()):
        result = result.compute()  # all at once, or the data would be ranked twice
    encoded = {}
    for name, variable in result.variables.items():
        if name not in result.xindexes and dates.holds_calendar_dates(variable):
            encoded[name] = dates.with_blanks(dates.as_numbers(variable))
        elif variable.dtype == object and variable.isnull().all():  # no date tells the calendar
            encoded[name] = variable.astype(float)
    coords = {name: encoded.pop(name) for name in result.coords if name in encoded}
    return result.assign_coords(coords).assign(encoded)


_UNNAMED = object()  # a name that no coordinate has


def _array_of(dataset: xr.Dataset, name: Hashable) -> xr.DataArray:
    array = dataset[_UNNAMED]
    array.name = name
    return array


def _select(
    dataset: xr.Dataset,
    k: int,
    dim: Any,
    by: Hashable,
    rank_dim: Hashable,
    groupby: Any,
    options: dict[str, Any],
) -> xr.Dataset:
    ranked = dataset.variables[by]
    selection = Selection.of(dataset, by, ranked.sizes, dim, rank_dim, groupby)
    axes = selection.axes
    if groups := selection.groups:
        (axis,), count = axes, groups.labels.size
        result = group_topk(ranked.data, k, groups.numbers, axis, num_groups=count, **options)
    else:
        result = topk(ranked.data, k, axes[0] if len(axes) == 1 else axes, **options)
    return selection.label(dataset, result)
