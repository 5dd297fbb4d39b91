"""The work behind the operators for order statistics, on tensors that have memory."""

from collections.abc import Sequence
from typing import Any

import torch

from dtopk.arrays import is_masked
from dtopk.core.quantiles import shares
from dtopk.core.ranks import Threshold
from dtopk.frameworks.torch.bridge import TorchBridge
from dtopk.frameworks.torch.gradients import Tensor
from dtopk.reductions.statistics import Cut, Kth, Operand, Quantile

Tensors = Sequence[Tensor]


def kth(xs: Tensors, wheres: Tensors, axes: Sequence[int], *options: Any) -> list[Tensor]:
    with TorchBridge(xs) as bridge:
        operands = _borrowed(bridge, xs, wheres)
        reduction = Kth.of(operands, tuple(axes), Threshold(*options))
        return list(map(bridge.wrap, reduction.run_joined(operands)))


def topk_mask(xs: Tensors, wheres: Tensors, axes: Sequence[int], *options: Any) -> list[Tensor]:
    with TorchBridge(xs) as bridge:
        operands, masks = _borrowed(bridge, xs, wheres), empty_masks(xs)
        reduction = Cut.of(operands, tuple(axes), Threshold(*options))
        reduction.mark_joined(operands, list(map(bridge.view, masks)))
        return masks


def quantile(xs: Tensors, wheres: Tensors, axes: Sequence[int], *options: Any) -> list[Tensor]:
    """The quantiles along the last axis. The last option asks for positions and weights too."""
    with TorchBridge(xs) as bridge:
        operands = _borrowed(bridge, xs, wheres)
        reduction = Quantile.of(operands, tuple(axes), shares(*options[:-1]), options[-1])
        # A tensor has no mask, so an empty row of integers keeps the maximum that lies under it.
        return [bridge.wrap(x.data if is_masked(x) else x) for x in reduction.run_joined(operands)]


def empty_masks(xs: Tensors) -> list[Tensor]:
    return [torch.empty_like(x, dtype=torch.bool) for x in xs]


def _borrowed(bridge: TorchBridge, xs: Tensors, wheres: Tensors) -> list[Operand]:
    pairs = zip(xs, wheres, strict=True)
    return [Operand(bridge.view(x), w if w is None else bridge.view(w)) for x, w in pairs]
