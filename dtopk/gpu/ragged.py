"""Rows that are not full, on the GPU. `dtopk.local.backends.RaggedBackend` is the interface."""

from dtopk.arrays import Array, Candidates
from dtopk.core.order import Order
from dtopk.gpu.execute import solve
from dtopk.gpu.recipe import Limits, Problem, Segments


def select_within(
    rows: Array, k: int, order: Order, sorted: bool, starts: Array, lengths: Array, where: Array
) -> Candidates:
    limits = Limits(_width(starts), _width(lengths), None if where is None else where.strides)
    problem = Problem(rows.shape, rows.strides, order, k, sorted, limits=limits)
    return solve(rows, problem, k, starts=starts, lengths=lengths, where=where)


def select_segments(
    rows: Array, k: int, order: Order, sorted: bool, offsets: Array, labels: Array = None
) -> Candidates:
    segments = Segments(len(offsets) - 1, offsets.itemsize, False, _width(labels))
    problem = Problem(rows.shape, rows.strides, order, k, sorted, segments=segments)
    return solve(rows, problem, k, segments=offsets, labels=labels)


def select_groups(
    rows: Array,
    k: int,
    order: Order,
    sorted: bool,
    groups: Array,
    num_groups: int,
    labels: Array = None,
) -> Candidates:
    segments = Segments(num_groups, groups.itemsize, True, _width(labels))
    problem = Problem(rows.shape, rows.strides, order, k, sorted, segments=segments)
    return solve(rows, problem, k, segments=groups, labels=labels)


def _width(integers: Array) -> int:
    return 0 if integers is None else int(integers.itemsize)
