"""`merge`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from dtopk import local
from dtopk.arrays import Array, TopK, is_dask, is_masked, on_device_of
from dtopk.core import checks
from dtopk.core.order import order_for
from dtopk.core.query import Query
from dtopk.native.operands import check_dense, check_one_device

Part: TypeAlias = tuple[Array, Array]  # values and indices


def merge(
    parts: Sequence[Part],
    k: int,
    axis: int = -1,
    *,
    offsets: Sequence[int] | None = None,
    largest: bool = True,
    nan: str = "last",
) -> TopK:
    """`parts` has passed `as_parts`."""
    starts = starts_of(parts, offsets)
    (axis,) = checks.axes(checks.integer("axis", axis), parts[0][0].ndim)
    _check_parts(parts, axis)
    query = Query(order_for(parts[0][0].dtype, largest, nan), checks.count(k))
    if any(is_dask(array) for part in parts for array in part):
        from dtopk.graph import tree  # loading `dask.array` takes longer than most direct calls

        return tree.merge(parts, axis, starts, query)
    with on_device_of(parts[0][0]):
        candidates = [
            local.from_part(values, indices, axis, start, query.order)
            for (values, indices), start in zip(parts, starts, strict=True)
        ]
        model = max((values for values, _ in parts), key=is_masked)
        return local.to_result(local.merge(candidates, query), axis, query.order, model)


def as_parts(parts: Iterable[Any]) -> list[Part]:
    """Checks that there are some, and that each is a pair. They may be of any framework."""
    parts = list(parts)
    if not parts:
        raise ValueError("merge needs at least one (values, indices) pair, got parts=[]")
    for number, part in enumerate(parts):
        if not isinstance(part, tuple | list) or len(part) != 2:
            kind = type(part).__name__
            raise TypeError(f"parts[{number}] must be a pair (values, indices), got {kind}")
    return parts


def starts_of(parts: Sequence[Part], offsets: Sequence[int] | None) -> list[int]:
    """Where each part starts in the row."""
    if offsets is None:
        return [0] * len(parts)
    if not isinstance(offsets, Iterable):
        raise TypeError(f"offsets must have one start for each part, got offsets={offsets!r}")
    offsets = [checks.integer("offsets", offset, minimum=0) for offset in offsets]
    if len(offsets) != len(parts):
        raise ValueError(f"offsets={offsets} must have one start for each of {len(parts)} parts")
    return offsets


def _check_parts(parts: Sequence[Part], axis: int) -> None:
    def sizes(x: Array) -> list[int | None]:
        return [None if math.isnan(size) else size for size in x.shape]

    def batch(x: Array) -> list[int | None]:
        return sizes(x)[:axis] + sizes(x)[axis + 1 :]

    first = parts[0][0]
    for number, (values, indices) in enumerate(parts):
        part = f"parts[{number}] has"
        check_dense(f"parts[{number}]", values)
        if sizes(values) != sizes(indices):
            raise ValueError(f"{part} values of shape {values.shape}, but indices {indices.shape}")
        if values.ndim != first.ndim or batch(values) != batch(first):
            raise ValueError(
                f"{part} shape {values.shape} and parts[0] {first.shape}, "
                f"but they may differ only along axis={axis}"
            )
        if values.dtype.newbyteorder("=") != first.dtype.newbyteorder("="):
            raise TypeError(f"{part} dtype {values.dtype}, but parts[0] has {first.dtype}")
        if indices.dtype.kind not in "iu" and indices.size:
            raise TypeError(f"{part} indices of dtype {indices.dtype}, but they must be integers")
    check_one_device("parts", [x for part in parts for x in part])
