"""A selection along the last axis with everything done that does not depend on the data.

It is looked up by layout, arguments and device, before anything that depends on the shape is
checked. It writes the winners into contiguous buffers of the caller's, on the caller's stream.
"""

import math
import sys
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array, TopK, is_cupy, is_on_other_gpu
from dtopk.core import checks
from dtopk.core.query import Query, Within
from dtopk.core.requests import Request
from dtopk.core.softmax import logprobs
from dtopk.local import candidates, selection, softmax
from dtopk.local.rows import last_run

Sizes: TypeAlias = tuple[int, ...]
INDEX = np.dtype(np.int64)
KEPT = 4096  # prepared calls in a cache


class Layout(NamedTuple):
    """Of the rows and of their limits. Strides are in bytes, and an absent array's width is 0."""

    shape: Sizes
    strides: Sizes
    starts_bytes: int = 0  # of signed integers, one for each row, contiguous
    lengths_bytes: int = 0
    where_strides: Sizes | None = None  # of bools in the shape of the rows

    def in_three_axes(self) -> "Layout | None":
        """The same memory as `(outer, inner, n)`, which is what kernels take, if it can be."""
        *batch, n = self.shape
        for split in range(len(batch) + 1):
            strides = _joined(batch, self.strides, split)
            where = self.where_strides and _joined(batch, self.where_strides, split)
            if strides and (where or not self.where_strides):
                shape = math.prod(batch[:split]), math.prod(batch[split:]), n
                return Layout(shape, strides, self.starts_bytes, self.lengths_bytes, where)
        return None


class OnCpu:
    """Takes NumPy arrays. `start` is where the rows begin in the whole row, as in `select`."""

    workspace_bytes = 0
    is_interleaved = False

    def __init__(
        self, layout: Layout, query: Query, index_dtype: np.dtype[Any] = INDEX, start: int = 0
    ) -> None:
        *batch, n = layout.shape
        self.shape, self._dtype = (*batch, query.length), query.order.dtype
        self.dtypes = query.value_dtype, index_dtype
        self._query, self._start = query, start
        self._kernel: Any = None
        self._calls = 0
        rows = layout.in_three_axes()
        self._bindable = (
            rows is not None
            and rows.strides[2] == self._dtype.itemsize
            and 0 < query.length <= n
            and query.windows is None
            and not query.temperature
            and self._dtype.isnative
            and index_dtype == INDEX
        )
        if rows:
            self._rows, self._winners = rows.shape, (*rows.shape[:2], query.length)

    def __call__(self, x: Array) -> TopK:
        if not self._has_kernel_for(x):
            return self._select(x, None)
        values, indices = np.empty(self.shape, self._dtype), np.empty(self.shape, INDEX)
        self._run_kernel(x, values, indices)
        return TopK(values, indices)

    def run(self, x: Array, values: Array, indices: Array, within: Within | None = None) -> None:
        if within is None and self._has_kernel_for(x):
            self._run_kernel(x, values, indices)
        else:
            values[...], indices[...] = self._select(x, within)

    def _has_kernel_for(self, x: Array) -> bool:
        return bool((self._kernel or self._bind()) and x.flags.aligned)

    def _run_kernel(self, x: Array, values: Array, indices: Array) -> None:
        winners = self._winners
        self._kernel(x.reshape(self._rows), values.reshape(winners), indices.reshape(winners))

    def _select(self, x: Array, within: Within | None) -> TopK:
        query = self._query
        if query.temperature:
            bits, indices, _, sums = softmax.select(x, (x.ndim - 1,), query)
            values = logprobs(bits, sums[..., 0], query.order, query.temperature)
        else:
            found = selection.select(x, (x.ndim - 1,), query, self._start, within)
            bits, indices = candidates.pad(found, query.length, query.order)
            values = query.order.values(bits)
        return TopK(values, indices.astype(self.dtypes[1], copy=False))

    def _bind(self) -> bool:
        if self._bindable:
            (outer, inner, n), query = self._rows, self._query
            self._calls += 1
            self._kernel = cpu.kernel_for(
                outer * inner, n, query.length, query.order, query.sorted, self._calls
            )
        return self._kernel is not None


class OnGpu:
    """`run` is that of a `Program`, and takes addresses. Empty rows can have only empty results.

    If the call `is_interleaved`, it writes the results as `Problem.interleaved` asks.
    """

    def __init__(
        self,
        ordinal: int,
        layout: Layout,
        query: Query,
        index_dtype: np.dtype[Any] = INDEX,
        start: int = 0,
        interleaved: int = 1,
    ) -> None:
        from dtopk.gpu.program import program_for  # which a process without a GPU never needs

        self.shape = (*layout.shape[:-1], query.length)
        self.dtypes = query.value_dtype, index_dtype
        self.workspace_bytes, self.is_interleaved = 0, False
        self.run: Any = _do_nothing
        if 0 not in self.shape:
            problem = problem_of(layout, query, index_dtype, start)
            program = program_for(problem._replace(interleaved=interleaved), ordinal)
            self.is_interleaved = program.is_interleaved
            self.workspace_bytes, self.run = program.workspace_bytes, program.run
            if query.temperature:
                self.run = partial(_run_with_softmax, program)
                self.workspace_bytes += math.prod(self.shape) * query.order.dtype.itemsize

    def __call__(self, x: Array) -> TopK:
        """Selects in a CuPy array, with CuPy's memory and its current stream."""
        cupy, (dtype, index_dtype) = sys.modules["cupy"], self.dtypes
        values, indices = cupy.ndarray(self.shape, dtype), cupy.ndarray(self.shape, index_dtype)
        # CuPy's pool hands freed memory only to later work on the same stream.
        scratch = cupy.cuda.alloc(self.workspace_bytes) if self.workspace_bytes else None
        stream, workspace = cupy.cuda.get_current_stream().ptr, scratch.ptr if scratch else 0
        self.run(stream, x.data.ptr, values.data.ptr, indices.data.ptr, workspace)
        return TopK(values, indices)


def problem_of(layout: Layout, query: Query, index_dtype: np.dtype[Any], start: int = 0) -> Any:
    from dtopk.gpu.recipe import Limits, Problem

    rows: Any = layout.in_three_axes()
    shape, strides, *limits = rows
    return Problem(
        shape, strides, query.order, query.k, query.sorted, index_dtype.itemsize, query.windows,
        start, Limits(*limits) if any(limits) else None, temperature=query.temperature,
    )  # fmt: skip


def prepare(ordinal: int | None, layout: Layout, query: Query, interleaved: int = 1) -> Any:
    """The call for the CPU or the GPU `ordinal`. None says that the rows have to be copied."""
    if ordinal is None:
        return OnCpu(layout, query, query.index_dtype)
    return layout.in_three_axes() and OnGpu(
        ordinal, layout, query, query.index_dtype, 0, interleaved
    )


def call_for(x: Any, axis: checks.Axis, request: Request) -> Any:
    """The call that answers for `x` in kind, if that is a NumPy or CuPy array that one can take."""
    if type(x) is np.ndarray:
        ordinal = None
    elif is_cupy(x) and not is_on_other_gpu(x):
        ordinal = x.data.device_id
    else:
        return None
    if type(axis) is not int or not x.ndim or axis not in (-1, x.ndim - 1):
        return None
    return _remembered(ordinal, x.shape, x.strides, x.dtype, request)


def c_strides(shape: Sizes, itemsize: int) -> Sizes:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=KEPT)
def _remembered(
    ordinal: int | None, shape: Sizes, strides: Sizes, dtype: np.dtype[Any], request: Request
) -> Any:
    return prepare(ordinal, Layout(shape, strides), request.query(shape, dtype))


def _joined(batch: list[int], strides: Sizes, split: int) -> Sizes | None:
    """The strides of the axes before `split` as one, of those after it as one, and of the row."""
    joined = []
    for axes in range(split), range(split, len(batch)):
        size, stride = last_run(batch, strides, axes)
        if size != math.prod(batch[axis] for axis in axes):
            return None
        joined.append(stride)
    return *joined, strides[-1]


def _run_with_softmax(
    program: Any, stream: int, x: int, values: int, indices: int, workspace: int, *_: int
) -> None:
    """The winning logits go to the end of the workspace, and `values` get log-probabilities."""
    logits = workspace + program.workspace_bytes
    program.run(stream, x, logits, indices, workspace, logprobs=values)


def _do_nothing(*addresses: int) -> None:
    pass
