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
        """Returns the `k` best entries along `dim`, with the coordinates where they were found.

        Args:
            dim: One dimension, which `rank_dim` replaces, or several, which become one last
                dimension.
            groupby: A coordinate's name, a part of a date such as "time.year", a 1-D array along
                `dim`, or an xarray grouper, alone or as `{name: grouper}`.
            rank_dim: The name of the new dimension.

        The other arguments are as in `dtopk.topk`.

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
        """Works like xarray's own `quantile`, but on any chunking and without sorting.

        `dim` is one dimension, several, or None for all. The other arguments and the result's dtype
        are as in `dtopk.quantile`.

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
        """Ranks the variable `by`, and takes the other variables along `dim` at its winners.

        Variables without `dim` are unchanged. The other arguments are as for a `DataArray`.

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
        """Computes the quantiles of every variable along `dim`. The others are unchanged.

        Example:
            >>> import xarray as xr, dtopk.xarray
            >>> xr.Dataset({"heat": ("day", [20, 31, 25])}).dtopk.quantile(0.5, "day").heat.item()
            25.0
        """
        return quantiles_of(self._dataset, q, dim, method, skipna)


def encode_dates(result: Result) -> Result:
    """Returns a copy of a result in which dates of calendars such as `noleap` are numbers.

    A missing date becomes the year -99999. That is below the attribute `valid_min`, so the netCDF4
    library masks it, while xarray shows the year. A lazy result that may hold such dates is
    computed.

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
