"""Checks that shards are parts of one array, and puts them in its order."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from dtopk.arrays import Array
from dtopk.io.formats.catalog import Shard, base_name
from dtopk.io.shards import labels
from dtopk.io.shards.dtypes import widened
from dtopk.io.sources.decoding import text
from dtopk.io.sources.source import Source
from dtopk.io.sources.sparse import SparseSource
from dtopk.io.storage.errors import InputWarning


def join(
    shards: list[Shard], axis: int | None, dims: Sequence[str]
) -> tuple[list[Shard], int, bool]:
    """The shards, alike in all but one axis; that axis; and whether labels gave their order."""
    shards = widened(_aligned(shards))
    first = shards[0]
    ndim, names = len(first.source.shape), labels.dims_of(shards)
    if unknown := [dim for dim in dims if dim not in names]:
        raise ValueError(
            f"{first.source.path} has no dimension {unknown[0]!r}; it has {', '.join(names)}"
        )
    if axis is not None and not -ndim <= axis < ndim:
        raise ValueError(f"cannot join along axis {axis}: {first.source.path} has {ndim} axes")
    if len(shards) == 1:
        return shards, (axis or 0) % ndim, False
    may_repeat = axis is not None
    if axis is None:
        axis = _varying_axis(shards, dims) if dims else 0
    axis %= ndim
    shards = _without_shapeless(shards, axis)
    _check(shards, axis, names[axis])
    if not dims or not all(names[axis] in shard.coords for shard in shards):
        return shards, axis, False
    found = [variable.values for variable in labels.comparable(names[axis], shards)]
    labelled = _by_labels(list(zip(found, shards, strict=True)))
    _check_repeats(labelled, axis, names[axis], may_repeat)
    return [shard for _, shard in labelled], axis, True


def _aligned(shards: list[Shard]) -> list[Shard]:
    """With their dimensions in the order of the first that names them."""
    if (model := next((shard for shard in shards if shard.dims), None)) is None:
        return shards

    def aligned(shard: Shard, dims: tuple[str, ...]) -> Shard:
        if shard.dims is None or shard.dims == dims:
            return shard
        if sorted(shard.dims) != sorted(set(dims)):
            raise ValueError(
                f"shards must have the same dimensions, but {model.source.path} has "
                f"({', '.join(dims)}) and {shard.source.path} has ({', '.join(shard.dims)})"
            )
        source = shard.source.transposed([shard.dims.index(dim) for dim in dims])
        return replace(shard, source=source, dims=dims)

    return [aligned(shard, model.dims or ()) for shard in shards]


def _without_shapeless(shards: list[Shard], axis: int) -> list[Shard]:
    """An empty table does not know the length of its lists."""
    full = [shard for shard in shards if any(shard.source.shape)]
    if not full or axis:
        return shards
    model = full[0].source

    def shaped(shard: Shard) -> Shard:
        if any(shard.source.shape) or len(shard.source.shape) != len(model.shape):
            return shard
        return replace(shard, source=replace(shard.source, stored_shape=(0, *model.shape[1:])))

    return [shaped(shard) for shard in shards]


def _check(shards: list[Shard], axis: int, dim: str) -> None:
    def across(source: Source) -> tuple[int, ...]:
        return len(source.shape), *source.shape[:axis], *source.shape[axis + 1 :]

    first = shards[0].source
    for other in (shard.source for shard in shards[1:]):
        if across(other) != across(first):
            along = f"their length along axis {axis}" if axis else "their number of rows"
            raise ValueError(
                f"shards may differ only in {along}, but {first.path} has shape "
                f"{first.shape} and {other.path} has {other.shape}"
            )
        if other.dtype != first.dtype:
            raise ValueError(
                f"shards must have one dtype, but {first.path} has {first.dtype} "
                f"and {other.path} has {other.dtype}"
            )
        if isinstance(other, SparseSource) != isinstance(first, SparseSource):
            raise ValueError(f"only one of the shards {first.path} and {other.path} is sparse")
    named = {base_name(s.source.key): s.source.path for s in shards if s.dims and s.source.key}
    if len(named) > 1:
        (name, path), (other_name, other_path) = list(named.items())[:2]
        message = f"{name} of {path} and {other_name} of {other_path} are taken as one array"
        warnings.warn(message, InputWarning, stacklevel=2)
    stated = [(shard.source.path, units) for shard in shards if (units := _units(shard))]
    for (path, units), (other_path, other_units) in pairwise(stated):
        if units != other_units:
            raise ValueError(
                f"shards must have the same units, but {path} has {units!r} "
                f"and {other_path} has {other_units!r}"
            )
    for name, holder, differing in _differences(shards, besides=dim):
        raise ValueError(
            f"cannot join {holder.source.path} and {differing.source.path} along {dim}: "
            f"their {name} differs ({labels.difference(name, holder, differing)})"
        )


def _units(shard: Shard) -> str:
    """Of the decoded numbers. Dates have none, whatever the file counts them in."""
    if shard.source.dtype.kind in "bmM":
        return ""
    return f"{text(shard.attrs, 'units')} {text(shard.attrs, 'calendar')}".strip()


def _differences(shards: list[Shard], besides: str = "") -> Iterator[tuple[str, Shard, Shard]]:
    """For each coordinate that varies, the first shard that has it and the first that differs."""
    for name in {name: None for shard in shards for name in shard.coords}:
        holder, *others = (shard for shard in shards if name in shard.coords)
        if not (along := labels.dims_along(name, holder)) or besides in along:
            continue
        if other := next((s for s in others if labels.difference(name, holder, s)), None):
            yield name, holder, other


def _varying_axis(shards: list[Shard], selected: Sequence[str]) -> int:
    names, first = labels.dims_of(shards), shards[0]
    lengths = zip(*(shard.source.shape for shard in shards), strict=False)
    uneven = [name for name, along in zip(names, lengths, strict=False) if len(set(along)) > 1]
    varying = [
        dims[0]
        for name, holder, _ in _differences(shards)
        if len(dims := labels.dims_along(name, holder)) == 1
    ]
    unlabelled = [name for name in names if name not in first.coords]
    # Where several dimensions vary, the checks will name one of the others.
    likely = uneven or varying or unlabelled or names
    return names.index(next((dim for dim in likely if dim in selected), likely[0]))


def _by_labels(found: list[tuple[Array, Shard]]) -> list[tuple[Array, Shard]]:
    """Shards with their labels, in the order of those. Empty ones come last."""
    full = [(values, shard) for values, shard in found if values.size]
    descending = {bool(values[0] > values[-1]) for values, _ in full if len(values) > 1} == {True}
    full.sort(key=lambda item: (item[0][0], item[0][-1]), reverse=descending)
    return full + [(values, shard) for values, shard in found if not values.size]


def _check_repeats(found: list[tuple[Array, Shard]], axis: int, dim: str, may_repeat: bool) -> None:
    holders: dict[Any, Shard] = {}
    repeats = [
        (label, holder, shard)
        for values, shard in found
        for label in values
        if (holder := holders.setdefault(label, shard)) is not shard
    ]
    if not repeats:
        return
    label, holder, shard = repeats[0]
    problem = f"{dim} {labels.shown(label)} is in both {holder.source.path} and {shard.source.path}"
    if len(repeats) > 1:
        problem += f" (the first of {len(repeats)} repeats)"
    if not may_repeat:
        raise ValueError(
            f"{problem}, so it could win twice; remove it from one of the files, "
            f"or pass --concat-axis {axis} to join them as they are"
        )
    warnings.warn(f"{problem}; both entries are ranked", InputWarning, stacklevel=2)
