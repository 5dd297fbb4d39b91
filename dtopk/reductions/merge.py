"""`merge`: the best entries of results that were found in disjoint parts of the same rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from dtopk import local
from dtopk.arrays import Array, on_device_of
from dtopk.core import checks
from dtopk.core.operands import check_dense, check_one_device
from dtopk.core.requests import Exact
from dtopk.reductions.base import Axes, Region, State
from dtopk.reductions.ranking import Ranking, fill_value_of

Part: TypeAlias = tuple[Array, Array]  # values and indices


@dataclass(frozen=True)
class PartRanking(Ranking):
    """Each part has its own operands: its values, its indices, and where it starts in the row."""

    @classmethod
    def of(cls, parts: Sequence[Part], axis: int, request: Exact) -> Self:
        first = parts[0][0]
        axes = checks.axes(checks.integer("axis", axis), first.ndim)
        _check_parts(parts, axes[0])
        query = request.query(first.shape, first.dtype, padded=True)
        return cls(axes, query, fill_value=fill_value_of(*(values for values, _ in parts)))

    def layout(self, ndim: int) -> Mapping[str, Axes]:
        return {"values": range(ndim), "indices": range(ndim), "offset": ()}

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        return self.merged([arrays])

    @property
    def keeps_order(self) -> bool:
        return False  # a part's place says nothing of its indices

    def merged(self, parts: Sequence[Sequence[Any]]) -> State:
        """The state for the operands of several parts, at the cost of one merge."""
        with on_device_of(parts[0][0]):
            states = [
                local.from_part(values, indices, self.axes[0], offset, self.query.order)
                for values, indices, offset in parts
            ]
        return self.combine(states, in_order=False)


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
