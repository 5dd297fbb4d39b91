"""From the arguments of a command to its spec, and to what its output holds."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from dtopk.core import requests
from dtopk.core.boxes import as_rows_shape
from dtopk.core.query import Query
from dtopk.io.columns import open_column
from dtopk.io.inputs import Input
from dtopk.jobs.kept_columns import name_of
from dtopk.jobs.outputs.contents import Bare, Contents
from dtopk.jobs.outputs.grouped import Grouped
from dtopk.jobs.spec import Spec, count_of
from dtopk.reductions.groups import GroupRanking
from dtopk.reductions.logprobs import Logprobs
from dtopk.reductions.topk import RowRanking
from dtopk.tables.keys import encode


def along_axis(data: Input, axis: int | None, options: dict[str, Any]) -> Contents:
    axes = axes_of(data, axis)
    axis = axis if axis is None else axes[0]
    return Bare(_ranking(data, axes, recorded(data, options, axis=axis)))


def by_column(data: Input, axis: int | None, groupby: str, options: dict[str, Any]) -> Contents:
    """Ranks each group of another column of `data`."""
    axes = axes_of(data, axis)
    column = open_column(data, groupby, axes)
    if axes != (column.axis,):
        raise ValueError(
            f"the groups {groupby!r} run along axis {column.axis} of {data.path}, of shape "
            f"{data.shape}, so they need --axis {column.axis}"
        )
    numbers, keys = encode(column.read(), groupby)
    options = recorded(data, options, axis=column.axis, groupby=groupby)
    query = _query(data, axes, options, True)
    reduction = GroupRanking(axes, query, len(keys), fill_value=_fill_value(data))
    spec = Spec(reduction, (data, numbers, None), options)
    return Grouped(spec, name_of(data, groupby), keys, column.attributes)


def along_dims(
    data: Input, dims: Sequence[str], groupby: str | None, options: dict[str, Any]
) -> Contents:
    from dtopk.jobs.outputs.labels import Labelled  # xarray loads slower than most jobs run
    from dtopk.labelled.selection import Selection

    labels = data.labels()
    if "logprobs" in options:  # the units and the valid range were those of the logits
        labels = labels._replace(attrs={})
    sizes = sizes_of(data, labels.dims)
    # The ranks are a dimension of a result already, where that is ranked again.
    in_use = {labels.name, *labels.coords.variables, *(sizes.keys() - set(dims))}
    rank_dim = next(
        name for n in count(1) if (name := "nth" if n == 1 else f"nth_{n}") not in in_use
    )
    selection = Selection.of(labels.coords, labels.name, sizes, dims, rank_dim, groupby)
    axes = selection.axes
    options = recorded(data, options, dim=list(selection.row))
    if groups := selection.groups:
        options["groupby"] = groupby
        query, size = _query(data, axes, options, True), groups.labels.size
        reduction = GroupRanking(axes, query, size, fill_value=_fill_value(data))
        spec = Spec(reduction, (data, groups.numbers, None), options)
    else:
        spec = _ranking(data, axes, options)
    return Labelled(spec, selection, labels)


def axes_of(data: Input, axis: int | None) -> tuple[int, ...]:
    if axis is not None and not -data.ndim <= axis < data.ndim:
        raise ValueError(f"axis {axis} is out of bounds for {data.path}, of shape {data.shape}")
    return tuple(range(data.ndim)) if axis is None else (axis % data.ndim,)


def sizes_of(data: Input, dims: Sequence[Any]) -> dict[Any, int]:
    if len(set(dims)) < data.ndim:
        raise ValueError(f"{data.path} has the same dimension twice, {dims}; use --axis")
    return dict(zip(dims, data.shape, strict=True))


def _ranking(data: Input, axes: tuple[int, ...], options: dict[str, Any]) -> Spec:
    query = _query(data, axes, options, data.is_sparse)
    ranking = RowRanking(axes, query, fill_value=_fill_value(data))
    return Spec(Logprobs(ranking) if query.temperature else ranking, [data], options)


def _fill_value(data: Input) -> Any:
    return data.dtype.type(0) if data.may_be_masked else None


def _query(data: Input, axes: tuple[int, ...], options: dict[str, Any], padded: bool) -> Query:
    shape = as_rows_shape(data.shape, axes)
    k, largest, nan = count_of(options["k"], shape[-1]), options["largest"], options["nan"]
    request: requests.Request = requests.exact(k, largest, True, nan, "by_magnitude" in options)
    if "logprobs" in options:
        request = requests.normalised(k, 1.0, "int64")
    if "recall_target" in options:
        tuning = options["reduction_input_size_override"], options["seed"]
        request = requests.approximate(k, largest, nan, options["recall_target"], True, *tuning)
    return request.query(shape, data.dtype, padded)


def recorded(data: Input, options: dict[str, Any], **row: Any) -> dict[str, Any]:
    joining = {"concat_axis": data.axis} if data.axis and len(data.shards) > 1 else {}
    return {"command": "run"} | options | row | joining
