"""Gives values their place in PyTorch's autograd, by having PyTorch fetch the winners once more."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

Tensor: TypeAlias = Any


def selected(values: Tensor, indices: Tensor, x: Tensor, axes: Sequence[int], axis: int) -> Tensor:
    """`values`, which stand along `axis` and were found at `indices` along `axes` of `x`."""
    kept = [a for a in range(x.ndim) if a not in axes]
    rows = x.permute((*kept, *axes))[..., None].flatten(len(kept)).movedim(-1, axis)
    if not rows.shape[axis]:
        return values
    return rows.gather(axis, indices.clamp(min=0)).where(indices >= 0, values)


def merged(
    values: Tensor, indices: Tensor, parts: Sequence[Any], offsets: Sequence[int], axis: int
) -> Tensor:
    """`values`, each of which was found in one of the `(values, indices)` pairs of `parts`."""
    torch = sys.modules["torch"]
    pool, known = [], []
    for part, offset in zip(parts, offsets, strict=True):
        part_values, local = (torch.as_tensor(x, device=values.device) for x in part)
        pool.append(part_values)
        known.append((local.long() + offset).where(local.long() >= 0, -1))
    ascending, places = torch.cat(known, axis).movedim(axis, -1).contiguous().sort()
    if not places.shape[-1]:
        return values
    found = torch.searchsorted(ascending, indices.movedim(axis, -1).contiguous())
    sources = places.gather(-1, found).movedim(-1, axis).where(indices >= 0, -1)
    return selected(values, sources, torch.cat(pool, axis), [axis], axis)
