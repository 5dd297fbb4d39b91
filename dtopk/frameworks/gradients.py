"""Gives values their place in PyTorch's autograd, by having PyTorch fetch the winners once more."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

Tensor: TypeAlias = Any


def selected(values: Tensor, indices: Tensor, x: Tensor, axes: Sequence[int], axis: int) -> Tensor:
    """`values`, which stand along `axis` and were found at `indices` along `axes` of `x`."""
    rows = _rows(x, axes, axis)
    if not rows.shape[axis]:
        return values
    return rows.gather(axis, indices.clamp(min=0)).where(indices >= 0, values)


def taken(x: Tensor, indices: Tensor, axes: Sequence[int], axis: int) -> Tensor:
    """`take_along_axis`, where negative indices count from the end."""
    rows = _rows(x, axes, axis)
    return rows.take_along_dim(indices.where(indices >= 0, indices + rows.shape[axis]), axis)


def merged(
    values: Tensor, indices: Tensor, parts: Sequence[Any], offsets: Sequence[int], axis: int
) -> Tensor:
    """`values`, each of which was found in one of the `(values, indices)` pairs of `parts`."""
    torch = sys.modules["torch"]
    pool, known = [], []
    for (part_values, local), offset in zip(parts, offsets, strict=True):
        pool.append(part_values)
        known.append((local.long() + offset).where(local.long() >= 0, -1))
    ascending, places = torch.cat(known, axis).movedim(axis, -1).contiguous().sort()
    if not places.shape[-1]:
        return values
    found = torch.searchsorted(ascending, indices.movedim(axis, -1).contiguous())
    sources = places.gather(-1, found).movedim(-1, axis).where(indices >= 0, -1)
    return selected(values, sources, torch.cat(pool, axis), [axis], axis)


def scored(values: Tensor, indices: Tensor, queries: Tensor, base: Tensor, metric: str) -> Tensor:
    """`values`, which are the scores of `queries` against the rows `indices` of `base`."""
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


def _rows(x: Tensor, axes: Sequence[int], axis: int) -> Tensor:
    """`x` with `axes` joined into the axis `axis`."""
    kept = [a for a in range(x.ndim) if a not in axes]
    return x.permute((*kept, *axes))[..., None].flatten(len(kept)).movedim(-1, axis)
