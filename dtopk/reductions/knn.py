"""`knn`: the rows of a base that are nearest to each query.

Its input is the matrix of scores, queries by base, which is never made.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dtopk.arrays import Array, Candidates
from dtopk.core import checks
from dtopk.core.boxes import Box
from dtopk.core.order import is_supported
from dtopk.core.scoring import METRICS, Search
from dtopk.local import neighbors
from dtopk.local.transport import received
from dtopk.reductions.base import Axes, Output, Region, State
from dtopk.reductions.ranking import Ranking


@dataclass(frozen=True)
class NeighborRanking(Ranking):
    """Its operands are the queries, the base, `exclude`, `where`, and what an index has prepared.

    The last three may be None. Its state has float64 scores, and one candidate more than `k` if
    each query is to lose its own row.
    """

    metric: str
    exclude_self: bool
    dtypes: tuple[np.dtype[Any], np.dtype[Any]]  # of the queries and of the base
    gives_residue: bool = False

    @classmethod
    def of(
        cls, queries: Any, base: Any, k: int, metric: str, exclude_self: bool, padded: bool
    ) -> Self:
        """`padded` says that rows may be left out, so that `k` may exceed their number."""
        check_metric(metric)
        exclude_self = checks.flag("exclude_self", exclude_self)
        search = Search(metric, checks.count(k) + exclude_self)
        reduction = cls((1,), search.query, metric, exclude_self, (queries.dtype, base.dtype))
        if not padded:
            reduction.check_length((), base.shape[0])
        return reduction

    @property
    def outputs(self) -> tuple[Output, ...]:
        return Output("values", neighbors.result_dtype(*self.dtypes)), super().outputs[1]

    @property
    def answer(self) -> tuple[int, ...]:
        return (self.query.length - self.exclude_self,)

    def state_bytes(self, rows: int) -> int:
        return rows * self.query.length * 16

    def layout(self, ndim: int) -> Mapping[str, Axes]:
        by_query, by_row = (0, None), (1, None)
        return {
            "queries": by_query,
            "base": by_row,
            "exclude": by_query,
            "where": [1],
            "index": by_row,
        }

    @property
    def is_shiftable(self) -> bool:
        return True  # `exclude`, for which it is not, is refused where the length is unknown

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        queries, base = map(received, arrays[:2], self.dtypes)
        exclude, where, prepared = arrays[2:]
        if exclude is not None:
            exclude = neighbors.exclusions_of(exclude, base, at.row_shape[0])
        search = Search(self.metric, self.query.length, exclude, where, at.start)
        return neighbors.nearest(queries, base, search, prepared)

    def unpack(self, found: Candidates, rows: Box) -> tuple[Array, ...]:
        first_query = rows[0].start if self.exclude_self else None
        found = found[0], found[1].astype(np.int64, copy=False)
        result = neighbors.result(found, self.outputs[0].dtype, first_query)
        residue = self.residue if self.gives_residue else ()
        return *result, *(neighbors.result(found, out.dtype, first_query)[0] for out in residue)

    @property
    def residue(self) -> tuple[Output, ...]:
        """Scores that differ may be equal once they are rounded."""
        scores = Output("scores", np.dtype(np.float64))
        return () if self.outputs[0].dtype == scores.dtype else (scores,)

    def with_residue(self) -> Self:
        return replace(self, gives_residue=True)

    def restore(self, result: Sequence[Array], operands: Sequence[Any]) -> State:
        return super().restore([result[2 if self.residue else 0], result[1]], operands)

    def check_length(self, state: State, n: int) -> None:
        if self.query.length > n:
            less = ", less one for exclude_self" if self.exclude_self else ""
            raise ValueError(f"k={self.answer[0]} is larger than the n={n} rows of base{less}")


def check_metric(metric: str) -> None:
    if metric not in METRICS:
        raise ValueError(f"metric must be 'l2', 'ip' or 'cosine', got metric={metric!r}")


def check_vectors(arrays: Mapping[str, Any]) -> None:
    """Checks the shapes and dtypes of the queries and the base, given by their names."""
    for name, x in arrays.items():
        if x.ndim != 2 or not x.shape[1] > 0:
            raise ValueError(
                f"{name} must be 2-D, with a known width above 0, but has shape {x.shape}"
            )
        if not is_supported(x.dtype) or x.dtype.kind in "mM":
            raise TypeError(f"{name} must hold real numbers, but has dtype {x.dtype}")
    if len({x.shape[1] for x in arrays.values()}) > 1:
        both = " and ".join(f"{name} of shape {x.shape}" for name, x in arrays.items())
        raise ValueError(f"{both} differ in width")


def check_exclusions(name: str, exclude: Any, is_sparse: bool, shape: tuple[int, int]) -> None:
    """`shape` has the numbers of queries and of rows of the base."""
    if is_sparse:
        if exclude.shape != shape:
            raise ValueError(
                f"{name} is sparse, and so must have the shape {shape} of queries x base, but has "
                f"{exclude.shape}"
            )
    elif exclude.ndim != 2 or exclude.shape[0] != shape[0]:
        raise ValueError(
            f"{name} must have a row for each of the {shape[0]} queries, but has shape "
            f"{exclude.shape}"
        )
    elif exclude.dtype.kind not in "iu" and 0 not in exclude.shape:  # an empty list gives floats
        raise TypeError(
            f"{name} must be integers or a sparse matrix, but has dtype {exclude.dtype}"
        )
