"""What all reductions share that end in the best entries of each row, as values and indices."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias, TypeGuard, cast

from dtopk import local
from dtopk.arrays import (
    Array,
    Candidates,
    chunk_of,
    is_masked,
    on_device_of,
    with_fill_value,
)
from dtopk.core.boxes import Box
from dtopk.core.query import Query
from dtopk.reductions.base import Output, Reduction, State


@dataclass(frozen=True)
class Ranking(Reduction):
    """Its state is candidates, of which there are fewer than k while few have been read.

    Equal ones stand in the order of their positions, and all are sorted if the query says so.
    """

    axes: tuple[int, ...]
    query: Query
    # That of a masked input. Its result is masked too, even where no masked entry has won.
    fill_value: Any = field(default=None, kw_only=True)

    @property
    def outputs(self) -> tuple[Output, ...]:
        values = Output("values", self.query.order.dtype, is_masked=self.fill_value is not None)
        return values, Output("indices", self.query.index_dtype, -1, is_position=True)

    @property
    def answer(self) -> tuple[int, ...]:
        return (self.query.length,)

    @property
    def ranking(self) -> Self:
        return self

    @property
    def keeps_order(self) -> bool:
        """Whether states that come in order have ascending positions, which saves a sort."""
        return self.query.windows is None

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        query = self.query
        if query.windows is None:  # padding would only be carried up the tree
            query = query._replace(k=min(query.length, sum(bits.shape[-1] for bits, _ in states)))
        with on_device_of(states[0][0]):
            return local.merge(states, query, in_order=in_order and self.keeps_order)

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        query = self.query
        return self.unpack(
            local.pad(state, query.length, query.order) if query.padded else state, rows
        )

    def candidates(self, state: State, box: Box) -> Candidates:
        """Those of `state` in `box`, which has a side for each axis of the result but the last."""
        return state[0][box], state[1][box]

    def totals(self, state: State, box: Box) -> State:
        """What `state` knows of the rows in `box` besides candidates. It is small."""
        return ()

    def shift_after(self, state: State) -> int:
        """What the positions of all later states lack, as they have not counted this one."""
        return 0

    def finalize_ranks(
        self, found: Candidates, rows: Box, ranks: slice, totals: Sequence[State]
    ) -> tuple[Array, ...]:
        """The outputs for the winners `found` at those `ranks`, given each state's `totals`."""
        return self.unpack(found, rows)

    def unpack(self, found: Candidates, rows: Box) -> tuple[Array, ...]:
        """The outputs for the winners of `rows`, or for a range of their ranks."""
        masked = self.fill_value is not None or local.has_masked(found)
        values, indices = local.to_result(found, self.query.order, masked)
        with on_device_of(indices):
            indices = indices.astype(self.query.index_dtype, copy=False)
        return with_fill_value(values, self.fill_value), indices

    @property
    def residue(self) -> tuple[Output, ...]:
        """What `restore` needs besides the outputs."""
        return ()

    def with_residue(self) -> Self:
        """The same ranking, whose results have the `residue` after the outputs."""
        return self

    def restore(self, result: Sequence[Array], operands: Sequence[Any]) -> State:
        """The state behind a `result` with its residue, or behind a box of each row's answer.

        Of the `operands`, those that are not in memory are None.
        """
        return local.from_part(result[0], result[1], -1, 0, self.query.order)

    def with_k(self, k: int) -> Self:
        """The same ranking, sorted, for another number of winners."""
        return replace(self, query=self.query._replace(k=k, sorted=True))


@dataclass(frozen=True)
class Wrapping(Reduction):
    """Its state is that of `inner`, followed by a few totals.

    Around a ranking, it has the methods with which that lets only the winners travel.
    """

    inner: Any

    @property
    def outputs(self) -> tuple[Output, ...]:
        return tuple(self.inner.outputs)

    @property
    def answer(self) -> tuple[int, ...]:
        return tuple(self.inner.answer)

    def state_bytes(self, rows: int) -> int:
        return int(self.inner.state_bytes(rows))

    @property
    def ranking(self) -> Ranking:
        return cast(Ranking, self.inner.ranking)

    def with_k(self, k: int) -> Self:
        return replace(self, inner=self.inner.with_k(k))

    def shift_after(self, state: State) -> int:
        return 0

    @abstractmethod
    def totals(self, state: State, box: Box) -> State: ...

    @abstractmethod
    def finalize_ranks(
        self, found: Candidates, rows: Box, ranks: slice, totals: Sequence[State]
    ) -> tuple[Array, ...]: ...


Ranked: TypeAlias = Ranking | Wrapping


def is_ranked(reduction: Reduction) -> TypeGuard[Ranked]:
    """Whether it is a ranking, or wraps one."""
    return (
        is_ranked(reduction.inner)
        if isinstance(reduction, Wrapping)
        else isinstance(reduction, Ranking)
    )


def fill_value_of(*arrays: Array) -> Any:
    """That of the first of `arrays` that is masked, or that declares masked chunks."""
    return next((x.fill_value for x in map(chunk_of, arrays) if is_masked(x)), None)
