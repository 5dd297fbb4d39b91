"""The tasks of a job. They are the same in threads, on a GPU and on a cluster.

A *block* is some rows of the result, which are delivered together. The input's own chunks cut it
into *bands* of rows, and a band into *parts* along the row, which one task each reads and ranks.
"""

import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dtopk.arrays import Array, is_masked, with_fill_value
from dtopk.core import boxes, config
from dtopk.core.boxes import Box, Grid, extent, whole
from dtopk.graph.tasks import Graph, Step
from dtopk.graph.tree import Source, Tree
from dtopk.jobs.spec import Question, Result
from dtopk.reductions.base import Region

LEAST_PART_BYTES = 8 << 20  # less is ranked in the time that a task takes to be scheduled


def block_shape(question: Question, device: str) -> tuple[int, ...]:
    """The rows of a block, for an output whose blocks must all be alike."""
    if not question.size:
        return (1,) * len(question.batch)
    grid = question.grid(config.chunk_bytes(device), device)
    return boxes.widest(tuple(grid[axis] for axis in question.kept))


def plan(
    question: Question,
    blocks: Sequence[tuple[Box, Callable[[Result], Any]]],
    device: str,
    threads: int,
) -> tuple[Graph, Step]:
    """A graph that computes each block, and gives a list of what its function made of it."""
    for_all_threads = max(LEAST_PART_BYTES, question.input_bytes // threads)
    size = min(for_all_threads, *(data.chunk_bytes(device) for data in question.operands))
    grid, reduction = question.grid(size, device), question.reduction
    graph = Graph(uuid.uuid4().hex)  # not a hash, as a file may have changed under its name
    tree, ends = Tree(graph, reduction, device, True, None), []
    along = tuple(grid[axis] for axis in reduction.axes)
    is_contiguous = boxes.are_contiguous(boxes.chunks_of(along))
    for block, write in blocks:
        bands = boxes.cut(block, tuple(grid[axis] for axis in question.kept))
        roots = [tree.root(_sources(question, b, along, device), b, is_contiguous) for b in bands]
        ends.append(graph.add(deliver, write, block, bands, *roots))
    return graph, graph.add(gather, *ends)


def _sources(question: Question, band: Box, along: Grid, device: str) -> list[Source]:
    axes, sources = question.reduction.axes, []
    row_shape = [question.shape[axis] for axis in axes]
    entry_bytes = question.input_bytes / max(1, math.prod(question.shape))
    for part in boxes.cut(whole(row_shape), along):
        sides = dict(zip((*question.kept, *axes), (*band, *part), strict=True))
        box = tuple(sides[axis] for axis in sorted(sides))
        at = Region(band, [side.start for side in part], row_shape)
        size = round(entry_bytes * math.prod(extent(box)))
        sources.append(Source(at, (), size, question.reader(box, device)))
    return sources


def deliver(
    write: Callable[[Result], Any], block: Box, bands: Sequence[Box], *results: Result
) -> Any:
    return write(tuple(_joined(block, bands, arrays) for arrays in zip(*results, strict=True)))


def gather(*results: Any) -> tuple[Any, ...]:
    return results


def _joined(block: Box, bands: Sequence[Box], arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    library = np.ma if any(map(is_masked, arrays)) else np
    joined = library.empty((*extent(block), *arrays[0].shape[len(block) :]), arrays[0].dtype)
    for band, array in zip(bands, arrays, strict=True):
        joined[boxes.counted_from(block, band)] = array
    return with_fill_value(joined)
