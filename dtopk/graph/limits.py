"""`starts`, `lengths` and `where` in a graph: what each chunk needs of them, and which none."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.task_spec import List

from dtopk.arrays import Array, is_cupy, is_dask
from dtopk.core.boxes import Block
from dtopk.core.query import Within, clipped
from dtopk.graph.alignment import Companion, as_lazy, edges_along, place_among
from dtopk.graph.reduction import Reduction
from dtopk.local.positions import ravel
from dtopk.local.rows import widened


class Limits:
    """A `Within` for the rows along `axes` of `x`, all as Dask arrays whose chunks line up."""

    def __init__(self, x: Array, axes: tuple[int, ...], within: Within) -> None:
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        layouts = list(zip(within, (kept, kept, range(x.ndim)), strict=True))
        self.x, self.axes = as_lazy(x, layouts[::-1]), axes
        self.companions = [
            None if array is None else Companion(name, array, self.x, along)
            for name, (array, along) in zip(Within._fields, layouts, strict=True)
        ]
        self.has_ranges = within.starts is not None or within.lengths is not None
        self.reach = _reach(within, math.prod(self.x.shape[axis] for axis in axes))

    @property
    def arrays(self) -> list[Array]:
        return [companion.array for companion in self.companions if companion]

    def of_chunks(self, tree: Reduction, blocks: Sequence[Block]) -> dict[Block, Any]:
        """For those `blocks` of one block of rows that have to be read, a `tasks.ChunkLimits`."""
        axes, shape = self.axes, [self.x.shape[axis] for axis in self.axes]
        edges = [edges_along(tree, self.x, blocks[0], axis) for axis in axes if self.has_ranges]
        found: dict[Block, Any] = {}
        for block in blocks:
            along = [block[axis] for axis in axes if self.has_ranges]
            if self.reach:
                first = ravel([e[at] for e, at in zip(edges, along, strict=True)], shape)
                last = ravel([e[at + 1] - 1 for e, at in zip(edges, along, strict=True)], shape)
                if (last < self.reach[0] or first >= self.reach[1]) and (
                    found or block != blocks[-1]  # one stays, to give the shape of the batch
                ):
                    continue
            chunks = [companion and companion.at(block) for companion in self.companions]
            found[block] = List(*chunks, *place_among(edges, along))
        return found


def _reach(within: Within, n: float) -> tuple[int, int] | None:
    """The span of the row that holds every range, where the host can tell without computing."""
    ranges = [array for array in within[:2] if array is not None]
    if not ranges or math.isnan(n) or any(is_dask(a) or is_cupy(a) for a in ranges):
        return None
    starts, lengths = (a if a is None else widened(a) for a in within[:2])
    begins, ends = clipped(starts, lengths, int(n))
    return int(np.min(begins, initial=int(n))), int(np.max(ends, initial=0))
