"""Registers `torch.ops.dtopk`, through which PyTorch's compilers and transforms see a call.

Exported programs name these operators, so their schemas may only gain arguments with defaults.
Axes count from the end, so that `vmap` can put its own in front. Arguments are checked when an
operator runs, not when it is traced: that adds no guards, and errors keep their types.
"""

from collections.abc import Sequence
from typing import Any

import torch

from dtopk.arrays import TopK
from dtopk.core import checks
from dtopk.core.query import Within
from dtopk.core.requests import Approximate, Exact, Normalised
from dtopk.frameworks.torch import gradients, kernels
from dtopk.frameworks.torch.bridge import numpy_dtype
from dtopk.frameworks.torch.gradients import Tensor
from dtopk.frameworks.torch.registration import Dim, broadcasting, in_front, register
from dtopk.frameworks.torch.statistic_operators import STATISTICS


class _TopK:
    schema = (
        "topk(Tensor x, Tensor? starts, Tensor? lengths, Tensor? where, SymInt k, bool largest, "
        "bool sorted, str nan, bool by_magnitude=False, str index_dtype='int64') "
        "-> (Tensor, Tensor)"
    )

    @staticmethod
    def run(x: Tensor, starts: Tensor, lengths: Tensor, where: Tensor, *options: Any) -> TopK:
        if starts is None and lengths is None and where is None:
            return kernels.select(x, Exact(*options))
        return kernels.select_within(x, Exact(*options), Within(starts, lengths, where))

    @staticmethod
    def fake(x: Tensor, starts: Tensor, lengths: Tensor, where: Tensor, *options: Any) -> TopK:
        request = Exact(*options)
        return _empty(x, (*x.shape[:-1], request.k), request.index_dtype)

    @staticmethod
    def tracked(values: Tensor, indices: Tensor, x: Tensor, *rest: Any) -> Tensor:
        return gradients.selected(values, indices, x, -1, any(a is not None for a in rest[:3]))

    @staticmethod
    def mapped(size: int, dims: Sequence[Dim], x: Tensor, *rest: Any) -> Any:
        x = in_front(x, dims[0], size)
        ranks = x.ndim - 1, x.ndim - 1, x.ndim
        limits = map(broadcasting, rest, dims[1:], ranks)
        return torch.ops.dtopk.topk(x, *limits, *rest[3:])


class _TopKLogprobs:
    schema = (
        "topk_logprobs(Tensor x, SymInt k, float temperature, str index_dtype) -> (Tensor, Tensor)"
    )

    @staticmethod
    def run(x: Tensor, *options: Any) -> TopK:
        return kernels.select(x, Normalised(*options))

    @staticmethod
    def fake(x: Tensor, k: int, temperature: float, index_dtype: str) -> TopK:
        model = x.new_empty(0, dtype=torch.promote_types(x.dtype, torch.float32))
        return _empty(model, (*x.shape[:-1], k), index_dtype)

    @staticmethod
    def tracked(values: Tensor, indices: Tensor, x: Tensor, *options: Any) -> Tensor:
        return gradients.normalised(values, indices, x, Normalised(*options).temperature)

    @staticmethod
    def mapped(size: int, dims: Sequence[Dim], x: Tensor, *options: Any) -> Any:
        return torch.ops.dtopk.topk_logprobs(in_front(x, dims[0], size), *options)


class _ApproxTopK:
    schema = (
        "approx_topk(Tensor x, SymInt k, bool largest, str nan, float recall_target, "
        "bool aggregate_to_topk, SymInt reduction_input_size_override, int seed, int mapped_axes) "
        "-> (Tensor, Tensor)"
    )

    @staticmethod
    def run(x: Tensor, *options: Any) -> TopK:
        request = Approximate(*options)
        return kernels.select(x, request._replace(seed=request.seed % (1 << 64)))  # came signed

    @staticmethod
    def fake(x: Tensor, *options: Any) -> TopK:
        request = Approximate(*options)
        length = request.k
        if not request.aggregate_to_topk:  # the number of windows makes the row length static
            shape = (*x.shape[:-1], int(x.shape[-1]))
            length = request._replace(seed=0).query(shape, numpy_dtype(x.dtype)).length
        return _empty(x, (*x.shape[:-1], length))

    @staticmethod
    def tracked(values: Tensor, indices: Tensor, x: Tensor, *_: Any) -> Tensor:
        return gradients.selected(values, indices, x, -1)

    @staticmethod
    def mapped(size: int, dims: Sequence[Dim], x: Tensor, *options: Any) -> Any:
        *others, mapped_axes = options
        return torch.ops.dtopk.approx_topk(in_front(x, dims[0], size), *others, mapped_axes + 1)


class _GroupTopK:
    schema = (
        "group_topk(Tensor x, Tensor? groups, Tensor? offsets, SymInt? num_groups, int axis, "
        "SymInt k, bool largest, bool sorted, str nan) -> (Tensor, Tensor)"
    )

    @staticmethod
    def run(x: Tensor, groups: Tensor, offsets: Tensor, count: Any, axis: int, *rest: Any) -> TopK:
        return kernels.group_topk(x, groups, offsets, count, axis, Exact(*rest))

    @staticmethod
    def fake(x: Tensor, groups: Tensor, offsets: Tensor, count: Any, axis: int, *rest: Any) -> TopK:
        if count is None and offsets is not None:
            count = offsets.numel() - 1
        elif count is None:
            count = torch.library.get_ctx().new_dynamic_size()
        return _empty(x, _replaced(x.shape, axis, count, rest[0]))

    @staticmethod
    def tracked(values: Tensor, indices: Tensor, x: Tensor, *rest: Any) -> Tensor:
        return gradients.grouped(values, indices, x, axis=rest[3])

    @staticmethod
    def mapped(
        size: int, dims: Sequence[Dim], x: Tensor, groups: Tensor, offsets: Tensor, *rest: Any
    ) -> Any:
        operator, x = torch.ops.dtopk.group_topk, in_front(x, dims[0], size)
        if dims[1] is None and dims[2] is None:
            return operator(x, groups, offsets, *rest)
        if groups is not None and rest[0] is None:
            raise ValueError("num_groups is required where vmap maps over groups")
        groups, offsets = (
            [None] * size if a is None else in_front(a, dim, size)
            for a, dim in ((groups, dims[1]), (offsets, dims[2]))
        )
        results = [operator(*arrays, *rest) for arrays in zip(x, groups, offsets, strict=True)]
        return tuple(map(torch.stack, zip(*results, strict=True)))


class _Merge:
    schema = (
        "merge(Tensor[] values, Tensor[] indices, SymInt[] offsets, int axis, SymInt k, "
        "bool largest, str nan) -> (Tensor, Tensor)"
    )
    run = staticmethod(kernels.merge)

    @staticmethod
    def fake(values: Any, indices: Any, offsets: Any, axis: int, k: int, *_: Any) -> TopK:
        return _empty(values[0], _replaced(values[0].shape, axis, k))

    @staticmethod
    def tracked(*arguments: Any) -> Tensor:
        return gradients.merged(*arguments[:6])

    @staticmethod
    def mapped(size: int, dims: Sequence[Any], values: Any, indices: Any, *rest: Any) -> Any:
        values, indices = (
            [in_front(part, dim, size) for part, dim in zip(parts, part_dims, strict=True)]
            for parts, part_dims in ((values, dims[0]), (indices, dims[1]))
        )
        return torch.ops.dtopk.merge(values, indices, *rest)


class _Positions:
    schema = "positions(Tensor indices, SymInt n, bool fills) -> Tensor"
    run = staticmethod(kernels.positions)

    @staticmethod
    def fake(indices: Tensor, *_: Any) -> Tensor:
        return indices.new_empty(indices.shape, dtype=torch.int64)

    @staticmethod
    def mapped(size: int, dims: Sequence[Dim], indices: Tensor, *rest: Any) -> Tensor:
        return torch.ops.dtopk.positions(in_front(indices, dims[0], size), *rest)


def _empty(x: Tensor, shape: Sequence[int], index_dtype: str = "int64") -> TopK:
    dtype = getattr(torch, checks.index_name(index_dtype))
    return TopK(x.new_empty(shape), x.new_empty(shape, dtype=dtype))


def _replaced(shape: Sequence[int], axis: int, *sizes: int) -> Sequence[int]:
    return *shape[:axis], *sizes, *shape[len(shape) + axis + 1 :]


for _rules in _TopK, _TopKLogprobs, _ApproxTopK, _GroupTopK, _Merge, _Positions, *STATISTICS:
    register(_rules)
# This lets `torch.export.save` write a program that returns the pair as it comes.
torch.utils._pytree._register_namedtuple(TopK, serialized_type_name="dtopk.TopK")
