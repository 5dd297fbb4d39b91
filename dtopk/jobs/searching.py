"""The question of `dtopk knn`: the rows of a base that are nearest to each query."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from dtopk.arrays import Array, TopK
from dtopk.core import boxes
from dtopk.core.boxes import Box
from dtopk.core.scoring import Search
from dtopk.io.inputs import Input
from dtopk.jobs.spec import INDICES, Candidates, Division, Question
from dtopk.local import neighbors
from dtopk.reductions.base import Output

# About two seconds of a core. Less, and a task would spend much of its time reading the base.
_OPERATIONS_PER_CPU_TASK = 1 << 37

Read = Callable[[], Array]


class Searching(Question):
    """Each task reads its own queries and part of the base, so that neither stays in memory."""

    def __init__(
        self, queries: Input, base: Input, exclude: Input | None, options: dict[str, Any]
    ) -> None:
        k, self._exclude_self = options["k"], options["exclude_self"]
        _check_vectors(queries, base)
        self._queries, self._base, self._exclude = queries, base, exclude
        self._search = Search(options["metric"], k + self._exclude_self)
        self.inputs, self.options = [queries, base], {"command": "knn"} | options
        # A record lists the shards of all inputs in a row, and must say where each input ends.
        if len(queries.shards) > 1:
            self.options["query_shards"] = len(queries.shards)
        if exclude:
            _check_exclusions(exclude, queries, base)
            self.inputs = [queries, base, exclude]
            self.options["exclude_shards"] = len(exclude.shards)
        else:
            neighbors.check_count(k, base.shape[0], self._exclude_self)
        self.batch, self.answer, self.axis = queries.shape[:1], (k,), 1
        self.outputs = Output("values", neighbors.result_dtype(queries.dtype, base.dtype)), INDICES

    @property
    def operands(self) -> Sequence[Input]:
        return self._queries, self._base

    @property
    def operations(self) -> float:
        return 2 * self.batch[0] * self._base.shape[0] * self._base.shape[1]

    def division(self, size: int, device: str) -> Division:
        queries, base, exclude = self._queries, self._base, self._exclude
        (n, width), (cuts,) = base.shape, boxes.grid_of(base.chunks(size, [1])[:1])
        height = size // self.result_bytes([1])
        if exclude and exclude.nbytes:
            height = min(height, size * self.batch[0] // exclude.nbytes)
        if device == "cpu":
            height = min(height, _OPERATIONS_PER_CPU_TASK // max(1, 2 * cuts[1] * width))
        band_bytes = min(size, height * width * queries.dtype.itemsize)

        def parts_of(band: Box) -> Iterator[Callable[[], Candidates]]:
            read_queries = queries.reader((*band, slice(0, width)), device)
            read_exclude = None
            if exclude:
                read_exclude = exclude.reader((*band, slice(0, exclude.shape[1])), "cpu")
            for start, stop in pairwise(cuts):
                read_base = base.reader((slice(start, stop), slice(0, width)), device)
                search = self._search._replace(first_row=start)
                yield partial(_nearest, read_queries, read_base, read_exclude, n, search)

        return Division(
            boxes.grid_of(queries.chunks(band_bytes, [1])[:1]),
            parts_of,
            partial(neighbors.merged, search=self._search),
            partial(_finish, self._search, self.outputs[0].dtype, self._exclude_self),
        )


def _check_vectors(queries: Input, base: Input) -> None:
    for data in queries, base:
        if data.ndim != 2 or not data.shape[1]:
            raise ValueError(f"{data.path} must have one vector a row, but has shape {data.shape}")
        if data.is_sparse or data.dtype.kind in "mM":
            found = "is sparse" if data.is_sparse else f"has dtype {data.dtype}"
            raise TypeError(f"{data.path} must hold dense vectors of real numbers, but {found}")
    if queries.shape[1] != base.shape[1]:
        raise ValueError(
            f"the queries {queries.path} of shape {queries.shape} and the base {base.path} "
            f"of shape {base.shape} differ in width"
        )


def _check_exclusions(exclude: Input, queries: Input, base: Input) -> None:
    count, n = queries.shape[0], base.shape[0]
    are_rows = exclude.dtype.kind in "iu" and exclude.shape[:-1] == (count,)
    if not (exclude.shape == (count, n) if exclude.is_sparse else are_rows):
        found = "is sparse" if exclude.is_sparse else f"holds {exclude.dtype}"
        raise ValueError(
            f"--exclude takes a sparse matrix of shape {count, n} or integers of shape "
            f"({count}, m), but {exclude.path} {found}, of shape {exclude.shape}"
        )


def _nearest(
    read_queries: Read, read_base: Read, read_exclude: Read | None, n: int, search: Search
) -> Candidates:
    queries, base = read_queries(), read_base()
    if read_exclude:
        search = search._replace(exclusions=neighbors.exclusions_of(read_exclude(), base, n))
    return neighbors.nearest(queries, base, search)


def _finish(
    search: Search, dtype: np.dtype[Any], exclude_self: bool, band: Box, found: Any
) -> TopK:
    padded = neighbors.merged([found], search)
    return neighbors.result(padded, dtype, band[0].start if exclude_self else None)
