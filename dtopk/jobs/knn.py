"""The spec of `dtopk knn`: the rows of a base that are nearest to each query."""

from collections.abc import Mapping, Sequence
from typing import Any

from dtopk.core import boxes
from dtopk.core.boxes import Grid
from dtopk.io.inputs import Input
from dtopk.jobs.spec import Spec, count_of
from dtopk.reductions.knn import NeighborRanking, check_exclusions, check_vectors

# About two seconds of a core. Less, and a task would spend much of its time reading the base.
_OPERATIONS_PER_CPU_TASK = 1 << 37


class KnnSpec(Spec):
    """Each task reads its own queries and part of the base, so that neither stays in memory."""

    def __init__(
        self, queries: Input, base: Input, exclude: Input | None, options: dict[str, Any]
    ) -> None:
        check_vectors({f"the queries {queries.path}": queries, f"the base {base.path}": base})
        if sparse := [data.path for data in (queries, base) if data.is_sparse]:
            raise TypeError(f"{sparse[0]} must hold dense vectors, but is sparse")
        shape = queries.shape[0], base.shape[0]
        asked = count_of(options["k"], shape[1]), options["metric"], options["exclude_self"]
        # A record lists the shards of all inputs in a row, and must say where each input ends.
        if len(queries.shards) > 1:
            options["query_shards"] = len(queries.shards)
        if exclude:
            check_exclusions(f"--exclude {exclude.path}", exclude, exclude.is_sparse, shape)
            options["exclude_shards"] = len(exclude.shards)
        reduction = NeighborRanking.of(queries, base, *asked, padded=exclude is not None)
        arguments = queries, base, exclude, None, None
        super().__init__(reduction, arguments, {"command": "knn"} | options, shape)

    @property
    def operands(self) -> Sequence[Input]:
        return self.inputs[:2]

    @property
    def operations(self) -> float:
        return 2 * self.shape[0] * self.shape[1] * self.inputs[1].shape[1]

    def shape_for(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        return shapes[0][0], shapes[1][0]

    def shard_counts(self, job: Mapping[str, Any]) -> list[int]:
        queries, exclude = job.get("query_shards", 1), job.get("exclude_shards", 0)
        return [queries, len(job["inputs"]) - queries - exclude] + [exclude] * bool(exclude)

    def grid(self, size: int, device: str) -> Grid:
        queries, base, exclude, *_ = self.arguments
        width, parts = base.shape[1], base.chunks(size, [1])[0]
        height = size // max(1, self.result_bytes([1]))
        if exclude and exclude.nbytes:
            height = min(height, size * self.batch[0] // exclude.nbytes)
        if device == "cpu":
            height = min(height, _OPERATIONS_PER_CPU_TASK // max(1, 2 * parts[0] * width))
        band_bytes = min(size, height * width * queries.dtype.itemsize)
        return boxes.grid_of([queries.chunks(band_bytes, [1])[0], parts])
