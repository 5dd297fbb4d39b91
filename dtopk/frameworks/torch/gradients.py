"""Gives values their derivatives, by having PyTorch fetch the winners once more.

That needs no rule of our own, and so holds in both modes, to any order and under any transform.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad

Tensor: TypeAlias = Any


def is_tracked(x: Tensor) -> bool:
    """Whether `x` may have a derivative, backward or forward."""
    return bool(x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def selected(values: Tensor, indices: Tensor, x: Tensor, axis: int, padded: bool = True) -> Tensor:
    """`values`, which were found at `indices` along `axis` of `x`."""
    indices = indices.long()
    if not padded:
        return x.gather(axis, indices)
    if x.shape[axis] == 0:
        return values + x.sum(axis, keepdim=True)
    return x.gather(axis, indices.clamp(min=0)).where(indices >= 0, values)


def normalised(values: Tensor, indices: Tensor, x: Tensor, temperature: float) -> Tensor:
    """`values`, which are the log-probabilities at `indices` along the last axis of logits `x`."""
    x, indices = x.to(values.dtype), indices.long()
    if not indices.shape[-1]:
        return x[..., :0].clone()
    peaks = x.detach().gather(-1, indices[..., :1])
    plain = ((x - peaks) / temperature).log_softmax(-1).gather(-1, indices)
    # Where the plain formula is not finite, it equals `values`, and their difference is NaN.
    return (values + (plain - plain.detach())).where(plain.isfinite(), plain)


def grouped(values: Tensor, indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """`selected`, where two axes stand in the place of the negative `axis`."""
    flat = values.flatten(axis - 1, axis), indices.flatten(axis - 1, axis)
    return selected(*flat, x, axis).view(values.shape)


def merged(
    values: Tensor,
    indices: Tensor,
    part_values: Sequence[Tensor],
    part_indices: Sequence[Tensor],
    offsets: Sequence[int],
    axis: int,
) -> Tensor:
    """`values`, each of which was found in one of the parts."""
    known = [
        (local.long() + offset).where(local.long() >= 0, -1)
        for local, offset in zip(part_indices, offsets, strict=True)
    ]
    ascending, places = torch.cat(known, axis).movedim(axis, -1).contiguous().sort()
    if places.shape[-1] == 0:
        return values
    found = torch.searchsorted(ascending, indices.movedim(axis, -1).contiguous())
    sources = places.gather(-1, found).movedim(-1, axis).where(indices >= 0, -1)
    return selected(values, sources, torch.cat(list(part_values), axis), axis)


def scored(values: Tensor, indices: Tensor, queries: Tensor, base: Tensor, metric: str) -> Tensor:
    """`values`, which are the scores of `queries` against the rows `indices` of `base`."""
    if not len(base):
        return values + (queries.sum() + base.sum()).to(values.dtype) * 0
    # One NaN would spread to the gradient of every vector that it meets.
    finite = values.isfinite()[..., None]
    left, right = (x.to(values.dtype).where(finite, 0) for x in (queries[:, None], base[indices]))
    if metric == "cosine":
        left, right = _unit(left), _unit(right)
    scores = (left - right).norm(dim=-1) if metric == "l2" else (left * right).sum(-1)
    return values + (scores - scores.detach())


def _unit(vectors: Tensor) -> Tensor:
    norms = vectors.norm(dim=-1, keepdim=True)
    return vectors / norms.where(norms > 0, float("inf"))
