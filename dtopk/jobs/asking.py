"""From the arguments of a command to its question, and to what its output holds."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from dtopk.io.inputs import Input
from dtopk.jobs.outputs.contents import Bare, Contents
from dtopk.jobs.ranking import GroupRanking, Ranking


def along_axis(data: Input, axis: int | None, options: dict[str, Any]) -> Contents:
    if axis is not None and not -data.ndim <= axis < data.ndim:
        raise ValueError(f"axis {axis} is out of bounds for {data.path}, of shape {data.shape}")
    axis = axis if axis is None else axis % data.ndim
    axes = tuple(range(data.ndim)) if axis is None else (axis,)
    return Bare(Ranking(data, axes, _recorded(data, options, axis=axis)))


def along_dims(
    data: Input, dims: Sequence[str], groupby: str | None, options: dict[str, Any]
) -> Contents:
    from dtopk.jobs.outputs.labels import Labelled  # xarray loads slower than most jobs run
    from dtopk.labelled.selection import Selection

    labels = data.labels()
    sizes: dict[Any, int] = dict(zip(labels.dims, data.shape, strict=True))
    if len(sizes) < data.ndim:
        raise ValueError(f"{data.path} has the same dimension twice, {labels.dims}; use --axis")
    # The ranks are a dimension of a result already, where that is ranked again.
    in_use = {labels.name, *labels.coords.variables, *(sizes.keys() - set(dims))}
    rank_dim = next(
        name for n in count(1) if (name := "nth" if n == 1 else f"nth_{n}") not in in_use
    )
    selection = Selection.of(labels.coords, labels.name, sizes, dims, rank_dim, groupby)
    axes = selection.axes
    options = _recorded(data, options, dim=list(selection.row))
    if groups := selection.groups:
        options["groupby"] = groupby
        question: Ranking = GroupRanking(data, axes[0], options, groups.numbers, groups.labels.size)
    else:
        question = Ranking(data, axes, options)
    return Labelled(question, selection, labels)


def _recorded(data: Input, options: dict[str, Any], **row: Any) -> dict[str, Any]:
    joining = {"concat_axis": data.axis} if data.axis and len(data.shards) > 1 else {}
    return {"command": "run"} | options | row | joining
