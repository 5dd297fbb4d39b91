"""The tasks of a job. They are the same in threads, on a GPU and on a cluster.

A *block* is some rows of the result, which are delivered together. The input's own chunks cut it
into *bands* of rows, and a band into *parts* along the row, which one task each reads and ranks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dtopk.arrays import Array, is_cupy, is_masked
from dtopk.core import boxes, checks, config
from dtopk.core.boxes import Box, extent
from dtopk.graph.plain import Graph, Step
from dtopk.jobs.spec import Candidates, Question, Result

LEAST_PART_BYTES = 8 << 20  # less is ranked in the time that a task takes to be scheduled


def block_shape(question: Question, device: str) -> tuple[int, ...]:
    """The rows of a block, for an output whose blocks must all be alike."""
    if not question.size:
        return (1,) * len(question.batch)
    return boxes.widest(question.division(config.chunk_bytes(device), device).bands)


def plan(
    question: Question,
    blocks: Sequence[tuple[Box, Callable[[Result], Any]]],
    device: str,
    threads: int,
) -> tuple[Graph, Step]:
    """A graph that computes each block, and gives a list of what its function made of it."""
    for_all_threads = max(LEAST_PART_BYTES, question.input_bytes // threads)
    size = min(for_all_threads, *(data.chunk_bytes(device) for data in question.operands))
    division, graph = question.division(size, device), Graph()
    widest = checks.integer("split_every", config.get("split-every"), minimum=2)
    room, ends = config.chunk_bytes(device), []
    for block, deliver in blocks:
        bands, roots = boxes.cut(block, division.bands), []
        for band in bands:
            # A merge holds all its inputs, which are large where rows are many and parts short.
            width = max(2, min(widest, room // question.result_bytes(extent(band))))
            parts = [graph.add("rank", part) for part in division.parts(band)]
            root = graph.reduce(parts, division.merge, width)
            roots.append(graph.add("fetch", _on_host, [root]) if device == "gpu" else root)
        end = partial(_end_block, block, bands, division.finish, deliver)
        ends.append(graph.add("deliver", end, roots))
    return graph, graph.add("gather", list, ends)


def _on_host(roots: Sequence[Candidates]) -> Candidates:
    return tuple(x.get() if is_cupy(x) else x for x in roots[0])


def _end_block(
    block: Box,
    bands: Sequence[Box],
    finish: Callable[[Box, Candidates], Result],
    deliver: Callable[[Result], Any],
    roots: Sequence[Candidates],
) -> Any:
    results = map(finish, bands, roots)
    return deliver(tuple(_joined(block, bands, arrays) for arrays in zip(*results, strict=True)))


def _joined(block: Box, bands: Sequence[Box], arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    library = np.ma if any(map(is_masked, arrays)) else np
    joined = library.empty((*extent(block), *arrays[0].shape[len(block) :]), arrays[0].dtype)
    for band, array in zip(bands, arrays, strict=True):
        joined[boxes.counted_from(block, band)] = array
    return joined
