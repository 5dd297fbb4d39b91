"""The work behind the operators, on tensors that have memory. Nothing here knows of gradients."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from dtopk import dispatch
from dtopk.arrays import TopK
from dtopk.core.query import Within
from dtopk.core.requests import Exact, Request
from dtopk.frameworks.borrowing import load_cupy
from dtopk.frameworks.torch.bridge import (
    TorchBridge,
    as_numpy,
    check_dense,
    numpy_dtype,
    ordinal_of,
    torch_dtype,
)
from dtopk.frameworks.torch.gradients import Tensor
from dtopk.local import call_cache
from dtopk.local.call_cache import Layout, Sizes

BOUNDS = torch.int32, torch.int64  # the dtypes of starts and lengths that a GPU reads
MANY_RANKS = 1 << 20  # in a result, from which on PyTorch's own transposition takes too long


def select(x: Tensor, request: Request, ranks_axis: int = -1) -> TopK:
    """Along the last axis. Where it can, it lays the results out for `ranks_at` with that axis."""
    check_dense(x)
    if x.is_neg():
        x = x.resolve_neg()
    call, dtypes = _prepare(x.device, x.shape, x.stride(), x.dtype, request, ranks_axis)
    if call is None:
        return select(x.contiguous(), request)
    values, indices = _results_of(x, call.shape, *dtypes)
    if call.is_interleaved:
        *batch, k = call.shape
        shape = *batch[:ranks_axis], k, *batch[ranks_axis:]
        values, indices = (a.view(shape).movedim(ranks_axis, -1) for a in (values, indices))
    if x.is_cuda:
        launch(call, x, values, indices)
    else:
        call.run(as_numpy(x.detach() if x.requires_grad else x), as_numpy(values), indices.numpy())
    return TopK(values, indices)


def select_within(x: Tensor, request: Exact, within: Within) -> TopK:
    """Along the last axis, with limits that are on the device of `x`."""
    if (ready := _as_a_gpu_reads(x, within)) is not None:
        starts, lengths, where = ready
        limits = _width(starts), _width(lengths), None if where is None else where.stride()
        call, dtypes = _prepare(x.device, x.shape, x.stride(), x.dtype, request, -1, *limits)
        if call:
            values, indices = _results_of(x, call.shape, *dtypes)
            launch(call, x, values, indices, *[0 if a is None else a.data_ptr() for a in ready])
            return TopK(values, indices)
    with TorchBridge([x]) as bridge:
        within = Within(*(a if a is None else bridge.borrow(a) for a in within))
        return TopK(*map(bridge.wrap, dispatch.select(bridge.borrow(x), -1, request, within)))


def group_topk(
    x: Tensor,
    groups: Tensor | None,
    offsets: Tensor | None,
    num_groups: int | None,
    axis: int,
    request: Exact,
) -> TopK:
    with TorchBridge([x]) as bridge:
        array, *grouping = (a if a is None else bridge.borrow(a) for a in (x, groups, offsets))
        result = dispatch.select_in_groups(
            array, axis, request, grouping[0], grouping[1], num_groups
        )
        return TopK(*map(bridge.wrap, result))


def merge(
    values: Sequence[Tensor],
    indices: Sequence[Tensor],
    offsets: Sequence[int],
    axis: int,
    k: int,
    largest: bool,
    nan: str,
) -> TopK:
    with TorchBridge([*values, *indices]) as bridge:
        parts = list(zip(map(bridge.borrow, values), map(bridge.borrow, indices), strict=True))
        result = dispatch.merge(parts, offsets, axis, Exact(k, largest, True, nan))
        return TopK(*map(bridge.wrap, result))


def positions(indices: Tensor, n: int, fills: bool) -> Tensor:
    """`indices` into a row of length `n`, checked and counted from its start.

    -1 stays if it `fills`. A CUDA graph cannot wait for the check, and leaves it to `gather`.
    """
    indices = indices.long().contiguous()
    if indices.numel() and not (indices.is_cuda and torch.cuda.is_current_stream_capturing()):
        for index in torch.stack(indices.aminmax()).tolist():
            if not -n <= index < n and not (fills and index == -1):
                raise IndexError(f"index {index} is out of bounds for a row of length n={n}")
    return indices.where(indices >= -int(fills), indices + n)


def ranks_at(result: Tensor, axis: int) -> Tensor:
    """`result` with its last axis moved to `axis`, and contiguous."""
    moved, axis = result.movedim(-1, axis), axis % result.ndim
    is_large = result.is_cuda and result.numel() >= MANY_RANKS and result.is_contiguous()
    if not is_large or moved.is_contiguous():
        return moved.contiguous()
    from dtopk.gpu.program import transposition_for  # which a process without a GPU never needs

    *batch, k = result.shape
    shape = math.prod(batch[:axis]), math.prod(batch[axis:]), k
    program = transposition_for(shape, result.element_size(), result.get_device())
    launch(program, result, turned := result.new_empty(moved.shape), turned)
    return turned


def launch(call: Any, x: Tensor, values: Tensor, indices: Tensor, *limits: int) -> None:
    """Queues a prepared `call` on PyTorch's current stream, with a workspace from its allocator."""
    ordinal = x.get_device()
    if ordinal != torch._C._cuda_getDevice():
        with torch.cuda.device(ordinal):
            return launch(call, x, values, indices, *limits)
    workspace = 0
    if call.workspace_bytes:
        scratch = x.new_empty(call.workspace_bytes, dtype=torch.uint8)
        workspace = scratch.data_ptr()
    stream = torch._C._cuda_getCurrentRawStream(ordinal)  # a `Stream` costs more than the launch
    call.run(stream, x.data_ptr(), values.data_ptr(), indices.data_ptr(), workspace, *limits)
    return None


@lru_cache(maxsize=call_cache.KEPT)
def _prepare(
    device: Any,
    shape: Sizes,
    steps: Sizes,
    dtype: Any,
    request: Request,
    ranks_axis: int,
    *limits: Any,
) -> Any:
    if (ordinal := ordinal_of(device)) is not None:
        load_cupy()
    shape, strides = tuple(shape), tuple([step * dtype.itemsize for step in steps])
    query = request.query(shape, numpy_dtype(dtype), bool(limits))
    values, indices = map(torch_dtype, (query.value_dtype, query.index_dtype))
    interleaved = math.prod(shape[ranks_axis:-1])
    call = call_cache.prepare(ordinal, Layout(shape, strides, *limits), query, interleaved)
    return call, (None if values is dtype else values, indices)


def _results_of(x: Tensor, shape: Sizes, values: Any, indices: Any) -> tuple[Tensor, Tensor]:
    """None stands for the dtype of `x`, which is quicker to leave out."""
    found = x.new_empty(shape) if values is None else x.new_empty(shape, dtype=values)
    return found, x.new_empty(shape, dtype=indices)


def _as_a_gpu_reads(x: Tensor, within: Within) -> Within | None:
    """The limits for a prepared call, or None if they have to be converted or refused first."""
    starts, lengths, where = within
    if not x.is_cuda or x.layout is not torch.strided or x.is_neg() or not x.numel():
        return None
    if where is not None and where.dtype is not torch.bool:
        return None
    if any(a is not None and a.dtype not in BOUNDS for a in (starts, lengths)):
        return None
    shape = x.shape
    try:
        if where is not None and where.shape != shape:
            where = where.expand(shape)
        return Within(_for_each_row(starts, shape[:-1]), _for_each_row(lengths, shape[:-1]), where)
    except RuntimeError:  # they do not broadcast
        return None


def _for_each_row(bounds: Tensor | None, batch: Sizes) -> Tensor | None:
    if bounds is None:
        return None
    return (bounds if bounds.shape == batch else bounds.expand(batch)).contiguous()


def _width(bounds: Tensor | None) -> int:
    return 0 if bounds is None else bounds.element_size()
