"""The tasks of a job. They are the same in threads, on a GPU and on a cluster.

A *block* is a box of the result that is delivered at once. The input's own chunks cut the batch
into *bands* of rows, each of which has a tree, and the row into *parts*, which are read one by one.
"""

import math
import uuid
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dtopk.arrays import Array, is_masked, with_fill_value
from dtopk.core import boxes, config
from dtopk.core.boxes import Box, Grid, extent
from dtopk.graph.capacity import RESULT_CHUNKS_IN_MEMORY, Capacity
from dtopk.graph.tasks import Graph, Step
from dtopk.graph.tree import Tree
from dtopk.jobs.appending import Earlier
from dtopk.jobs.progress import Progress
from dtopk.jobs.spec import Result, Spec
from dtopk.reductions.ranking import Ranking

if TYPE_CHECKING:
    from dtopk.jobs.stores.draft import Draft

LEAST_PART_BYTES = 8 << 20  # less is ranked in the time that a task takes to be scheduled


class Plan(NamedTuple):
    graph: Graph
    end: Step
    read: float  # the share of the input that it reads
    resumed: float  # and that which checkpoints cover


def block_shape(spec: Spec, capacity: Capacity) -> tuple[int, ...]:
    """That of a block, with the answer's axes last, for an output with blocks of one shape."""
    if not spec.size:
        return (1,) * len(spec.batch) + spec.answer
    grid = spec.grid(config.chunk_bytes(capacity.device), capacity.device)
    band = boxes.widest(_bands(spec, grid, capacity))
    return tuple(capacity.result_shape(spec.reduction, band))


def plan(
    spec: Spec,
    blocks: Sequence[tuple[Box, Callable[[Result], Any]]],
    capacity: Capacity,
    draft: "Draft | None" = None,
    earlier: Earlier | None = None,
) -> Plan:
    """A graph that computes each block, and gives a list of what its function made of it.

    With a `draft` it keeps checkpoints there, and the blocks have the reduction's residue.
    """
    device, reduction, depth = capacity.device, spec.reduction, len(spec.batch)
    if draft and isinstance(reduction, Ranking):
        reduction = reduction.with_residue()
    unread = round(spec.input_bytes * (1 - earlier.share if earlier else 1))
    limit = min(data.chunk_bytes(device) for data in spec.operands)
    sortable = max(LEAST_PART_BYTES, capacity.memory // RESULT_CHUNKS_IN_MEMORY)
    size = min(limit, sortable, max(LEAST_PART_BYTES, unread // capacity.threads))
    # A rerun with a few more threads, and so less memory for each, keeps the first run's parts.
    progress = Progress(spec, capacity, size, min(limit, 4 * sortable), draft, earlier)
    bands = _bands(spec, progress.grid, capacity)
    answer = boxes.even_grid(spec.answer, capacity.result_shape(reduction, [1] * depth)[depth:])

    # The pieces that the bands cut each block into, and for each band the pieces that it gives.
    pieces = [boxes.cut(block, (*bands, *answer)) for block, _ in blocks]
    by_band = defaultdict(list)
    for piece in sorted(chain(*pieces), key=_corner):
        by_band[tuple(map(bisect_right, bands, _corner(piece)))].append(piece)

    graph = Graph(uuid.uuid4().hex)  # not a hash, as a file may have changed under its name
    roots: dict[tuple[int, ...], Step] = {}
    for band, wanted in list(by_band.items()):
        if earlier and earlier.has_whole_rows and earlier.has_rows(wanted[0][:depth]):
            for box in by_band.pop(band):
                roots[_corner(box)] = graph.add(
                    partial(earlier.published.result, box), label="copy"
                )
    count, is_contiguous = max(1, len(by_band)), progress.is_contiguous
    keeper = progress.keeper(count)
    tree = Tree(graph, reduction, capacity, math.prod(spec.batch), count, True, keeper=keeper)
    for wanted in by_band.values():
        sides = list(zip(*wanted, strict=True))[:depth]
        rows = tuple(slice(min(s.start for s in own), max(s.stop for s in own)) for own in sides)
        found = tree.roots(progress.sources(rows), rows, is_contiguous, wanted)
        roots.update(zip(map(_corner, wanted), found, strict=True))
    ends = [
        graph.add(deliver, write, block, own, *(roots[_corner(piece)] for piece in own))
        for (block, write), own in zip(blocks, pieces, strict=True)
    ]
    entries = max(1, math.prod(spec.shape))
    shares = progress.read_entries / entries, progress.resumed_entries / entries
    return Plan(graph, graph.add(gather, *ends), *shares)


def _bands(spec: Spec, grid: Grid, capacity: Capacity) -> Grid:
    """Cuts the batch as the input's chunks do, and further if a state would be too large."""
    cuts = tuple(grid[axis] for axis in spec.kept)
    steps = capacity.band_shape(spec.reduction, boxes.widest(cuts))
    return tuple(
        [*(at for ends in pairwise(along) for at in range(*ends, step)), along[-1]]
        for along, step in zip(cuts, steps, strict=True)
    )


def _corner(box: Box) -> tuple[int, ...]:
    return tuple(side.start for side in box)


def deliver(
    write: Callable[[Result], Any], block: Box, pieces: Sequence[Box], *results: Result
) -> Any:
    return write(tuple(_joined(block, pieces, arrays) for arrays in zip(*results, strict=True)))


def gather(*results: Any) -> tuple[Any, ...]:
    return results


def _joined(block: Box, pieces: Sequence[Box], arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    library = np.ma if any(map(is_masked, arrays)) else np
    joined = library.empty(extent(block), arrays[0].dtype)
    for piece, array in zip(pieces, arrays, strict=True):
        joined[boxes.counted_from(block, piece)] = array
    return with_fill_value(joined)
