"""The operators for order statistics. `operators.py` registers them, and its rules apply."""

from collections.abc import Sequence
from typing import Any

import torch

from dtopk.core.order import order_for
from dtopk.core.quantiles import Quantiles
from dtopk.frameworks.torch import statistic_kernels as kernels
from dtopk.frameworks.torch.bridge import numpy_dtype
from dtopk.frameworks.torch.gradients import Tensor
from dtopk.frameworks.torch.registration import broadcasting, in_front

_OPERANDS = "Tensor[] xs, Tensor?[] wheres, int[] axes"
_THRESHOLD = f"({_OPERANDS}, SymInt k, bool largest, str nan, bool by_magnitude) -> Tensor[]"


class _Statistic:
    schema: str

    @classmethod
    def mapped(cls, size: int, dims: Sequence[Any], xs: Any, wheres: Any, *rest: Any) -> Any:
        if len(xs) > 1:
            raise TypeError("vmap cannot map over a mapping of tensors; join them into one")
        x = in_front(xs[0], dims[0][0], size)
        where = broadcasting(wheres[0], dims[1][0], x.ndim)
        return getattr(torch.ops.dtopk, cls.schema.partition("(")[0])([x], [where], *rest)


class _Kth(_Statistic):
    schema = f"kth{_THRESHOLD}"
    run = staticmethod(kernels.kth)

    @staticmethod
    def fake(xs: Any, wheres: Any, axes: Sequence[int], *_: Any) -> list[Tensor]:
        batch = _batch_of(xs[0], axes)
        return [xs[0].new_empty(batch), xs[0].new_empty(batch, dtype=torch.int64)]


class _TopKMask(_Statistic):
    schema = f"topk_mask{_THRESHOLD}"
    run = staticmethod(kernels.topk_mask)

    @staticmethod
    def fake(xs: Any, *_: Any) -> list[Tensor]:
        return kernels.empty_masks(xs)


class _Quantile(_Statistic):
    schema = f"quantile({_OPERANDS}, float[] q, str method, bool skipna, bool traced) -> Tensor[]"
    run = staticmethod(kernels.quantile)

    @staticmethod
    def fake(xs: Any, wheres: Any, axes: Sequence[int], q: Any, *options: Any) -> list[Tensor]:
        (method, skipna, traced), x, batch = options, xs[0], _batch_of(xs[0], axes)
        dtype = Quantiles(q, method, skipna, order_for(numpy_dtype(x.dtype))).dtype
        kinds = [(1, getattr(torch, dtype.name)), (2, torch.int64), (1, torch.float64)]
        return [
            x.new_empty((*batch, each * len(q)), dtype=t) for each, t in kinds[: 1 + 2 * traced]
        ]


def _batch_of(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [size for axis, size in enumerate(x.shape) if axis - x.ndim not in axes]


STATISTICS = _Kth, _TopKMask, _Quantile
