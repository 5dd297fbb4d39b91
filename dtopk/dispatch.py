"""Runs the calls on NumPy, CuPy, sparse and Dask arrays: now, or as a graph if any array is lazy.

Only `take`, and `select_in_groups` where it has to count the groups, make the host wait for a GPU.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtopk.arrays import Array, TopK, is_dask, on_device_of
from dtopk.core import checks
from dtopk.core.groups import grouping_of
from dtopk.core.operands import check_within
from dtopk.core.query import Within
from dtopk.core.requests import Exact, Request
from dtopk.core.take import check_take
from dtopk.cpu.loading import load
from dtopk.local.rows import with_answer_at
from dtopk.local.take import take as take_in_rows
from dtopk.reductions.base import Reduction
from dtopk.reductions.groups import GroupRanking
from dtopk.reductions.logprobs import Logprobs
from dtopk.reductions.merge import Part, PartRanking
from dtopk.reductions.ranking import fill_value_of
from dtopk.reductions.topk import RowRanking

_GRAPHS = "dtopk.graph.arrays"  # loading `dask.array` takes longer than most direct calls


def reduce(
    reduction: Reduction,
    operands: Sequence[Any],
    axis: int,
    split_every: int | None = None,
    shape: Sequence[int] | None = None,
) -> Sequence[Array]:
    """The outputs of `reduction`, with each row's answer at `axis`.

    `shape` is that of the input, by default that of the first operand.
    """
    split_every = checks.merge_width(split_every)
    if any(map(is_dask, operands)):
        lazy: Sequence[Array] = load(_GRAPHS).reduce(reduction, [operands], axis, split_every)
        return lazy
    return _moved(reduction.run(operands, shape or operands[0].shape), reduction, axis)


def select(
    x: Array,
    axis: checks.Axis,
    request: Request,
    within: Within | None = None,
    split_every: int | None = None,
) -> TopK:
    axes = checks.axes(axis, x.ndim)
    within = within and check_within(x, axes, *within)
    ranking, operands = RowRanking.of(x, axes, request, within), (x, *(within or ()))
    reduction = Logprobs(ranking) if ranking.query.temperature else ranking
    return TopK(*reduce(reduction, operands, checks.result_axis(axis, x.ndim), split_every))


def select_in_groups(
    x: Array,
    axis: int,
    request: Exact,
    groups: Any,
    offsets: Any,
    num_groups: int | None,
    split_every: int | None = None,
) -> TopK:
    (axis,) = checks.axes(checks.integer("axis", axis), x.ndim)
    query = request.query(x.shape, x.dtype, padded=True)
    count, groups, offsets = grouping_of(x, axis, groups, offsets, num_groups)
    reduction = GroupRanking((axis,), query, count, groups is None, fill_value=fill_value_of(x))
    return TopK(*reduce(reduction, (x, groups, offsets), axis, split_every))


def merge(parts: Sequence[Part], starts: Sequence[int], axis: int, request: Exact) -> TopK:
    reduction = PartRanking.of(parts, axis, request)
    (axis,), pieces = reduction.axes, [(*part, at) for part, at in zip(parts, starts, strict=True)]
    if any(is_dask(x) for part in parts for x in part):
        return TopK(*load(_GRAPHS).reduce(reduction, pieces, axis, None))
    return TopK(*_moved(reduction.finalize(reduction.merged(pieces), ()), reduction, axis))


def take(x: Array, indices: Array, axis: checks.Axis, fill_value: Any) -> Array:
    fill = check_take(x, indices, axis, fill_value)
    axes, result_axis = checks.axes(axis, x.ndim), checks.result_axis(axis, x.ndim)
    kept = [a for a in range(x.ndim) if a not in axes]
    if not axes:
        x, axes = x[..., None], (x.ndim,)
    if is_dask(x) or is_dask(indices):
        return load("dtopk.graph.take").lazy_take(x, indices, axes, result_axis, fill)
    with on_device_of(x):
        values = take_in_rows(
            x.transpose((*kept, *axes)), np.moveaxis(indices, result_axis, -1), fill
        )
    return np.moveaxis(values, -1, result_axis)


def _moved(outputs: Sequence[Array], reduction: Reduction, axis: int) -> list[Array]:
    return [with_answer_at(x, len(reduction.answer), axis) for x in outputs]
