"""`kth`, `topk_mask` and `quantile`: what the entries at a few ranks of each row say about it."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from dtopk import local
from dtopk.arrays import (
    Array,
    is_cupy,
    is_masked,
    namespace,
    on_device_of,
    with_fill_value,
)
from dtopk.core import checks
from dtopk.core.boxes import Box
from dtopk.core.operands import bools, check_broadcasts, check_dense, check_one_device
from dtopk.core.order import Order, order_for
from dtopk.core.quantiles import Quantiles, Shares
from dtopk.core.ranks import Picked, Ranks, Threshold, has_nan
from dtopk.local.backends import rank_backend_for
from dtopk.local.narrowing import pick_in_pieces
from dtopk.local.ranks import Piece, mark, mask, pick, piece_of
from dtopk.reductions.base import Axes, Output, Reduction, Region, State
from dtopk.reductions.narrowing import Narrowing, Settled
from dtopk.reductions.ranking import fill_value_of
from dtopk.reductions.tails import Tail


class Operand(NamedTuple):
    """One array of a mapping, or the only one."""

    x: Array
    where: Array | None = None


@dataclass(frozen=True)
class Statistic(Reduction):
    """Its operands are `x` and `where`, and its state is `Settled`.

    It takes whole rows. Rows that come in several chunks are left to the passes of `Narrowing`.
    """

    axes: tuple[int, ...]
    n: float  # the length of a row, or NaN where Dask does not know it

    @property
    @abstractmethod
    def order(self) -> Order: ...

    @property
    @abstractmethod
    def ranks(self) -> Ranks: ...

    @property
    def counts_nan(self) -> bool:
        """Whether the result depends on how many NaNs were left out."""
        return False

    def layout(self, ndim: int) -> Mapping[str, Axes]:
        return {"x": range(ndim), "where": range(ndim)}

    @property
    def rereads(self) -> bool:
        return True

    def passes(self, rows: Box) -> tuple[Reduction, int]:
        first = Narrowing.of(self, self.order, self.ranks, rows, self.n)
        return first, first.digits.passes

    def chunk(self, arrays: Sequence[Any], at: Region) -> State:
        self.check_length((), math.prod(arrays[0].shape[axis] for axis in self.axes))
        with on_device_of(arrays[0]):
            return tuple(self._settle([self._piece(Operand(*arrays), self.axes)]))

    def combine(self, states: Sequence[State], in_order: bool) -> State:
        (state,) = states
        return state

    def run_joined(self, operands: Sequence[Operand]) -> tuple[Array, ...]:
        """The outputs for arrays in memory. If there are several, they make one row."""
        with on_device_of(operands[0].x):
            return self.finalize(self._settle(self._pieces(operands)), ())

    def _pieces(self, operands: Sequence[Operand]) -> list[Piece]:
        return [self._piece(operand, self._axes_of(operand, operands)) for operand in operands]

    def _axes_of(self, operand: Operand, operands: Sequence[Operand]) -> Sequence[int]:
        return self.axes if len(operands) == 1 else range(operand.x.ndim)

    def _piece(self, operand: Operand, axes: Sequence[int]) -> Piece:
        if not self.ranks.indexed:  # then any order of the row will do, and this one needs no copy
            axes = sorted(axes, key=lambda axis: -abs(operand.x.strides[axis]))
        return piece_of(*operand, axes, self.order)

    def _settle(self, pieces: Sequence[Piece]) -> Settled:
        (piece, *others), ranks = pieces, self.ranks
        picked = None if others else pick(piece, self.order, ranks)
        if picked and piece.masked is not None and not ranks.skips_nan:
            # Masked entries rank after all others, which the passes know and the kernels do not.
            picked = picked if (picked.counts > max(ranks.offsets)).all() else None
        picked = picked or pick_in_pieces(pieces, self.order, ranks)
        competing = sum(piece.competing() for piece in pieces) if self.counts_nan else 0
        return Settled(*picked, competing, piece.batch)


@dataclass(frozen=True)
class Kth(Statistic):
    """`padded` lets a row have fewer than `k` competitors. A masked input has a `fill_value`."""

    by: Order
    k: int
    padded: bool
    fill_value: Any = None

    @classmethod
    def of(cls, operands: Sequence[Operand], axis: checks.Axis, request: Threshold) -> Self:
        (axes, n), (k, largest, nan, by_magnitude) = _checked(operands, axis), request
        padded = any(operand.where is not None for operand in operands)
        checks.count(k, math.nan if padded else n)
        fill_value = fill_value_of(*(operand.x for operand in operands))
        order = order_for(operands[0].x.dtype, largest, nan, by_magnitude)
        return cls(axes, n, order, k, padded, fill_value)

    @property
    def order(self) -> Order:
        return self.by

    @property
    def ranks(self) -> Ranks:
        return Ranks.kth(self.k)

    @property
    def outputs(self) -> tuple[Output, ...]:
        values = Output("values", self.by.dtype, is_masked=self.fill_value is not None)
        return values, Output("indices", np.dtype(np.int64), -1, is_position=True)

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        bits, positions, counts, _, batch = state
        xp, bits, positions = namespace(bits), bits.reshape(-1), positions.reshape(-1)
        if self.padded:
            with on_device_of(bits):
                bits = xp.where(counts < self.k, self.by.unsigned.type(self.by.padding), bits)
                positions = xp.where(counts < self.k, -1, positions)
        masked = self.fill_value is not None or local.has_masked((bits, positions))
        values, indices = local.to_result((bits, positions), self.by, masked)
        return with_fill_value(values.reshape(batch), self.fill_value), indices.reshape(batch)

    def check_length(self, state: State, n: int) -> None:
        if not self.padded:
            checks.count(self.k, n)


@dataclass(frozen=True)
class Cut(Kth):
    """Marks the entries of each row down to its k-th. Here `k` may be 0."""

    def marks(self, arrays: Sequence[Any], at: Region) -> Array:
        """The mask of a chunk that has whole rows."""
        x = arrays[0]
        self.check_length((), math.prod(x.shape[axis] for axis in self.axes))
        out = empty_mask(x)
        self.mark_joined([Operand(*arrays)], [out])
        return out

    def mark_joined(self, operands: Sequence[Operand], masks: Sequence[Array]) -> None:
        """Writes the mask of each array in memory. If there are several, they make one row."""
        with on_device_of(operands[0].x):
            if not self.k:
                for out in masks:
                    out.fill(False)
                return
            pieces = self._pieces(operands)
            if len(pieces) == 1 and pieces[0].masked is None:
                mask(pieces[0], self.by, self.ranks, self.axes, masks[0])
                return
            bits, positions, counts, *_ = self._settle(pieces)
            assert positions is not None
            starts = accumulate((piece.n for piece in pieces), initial=0)
            for operand, piece, out, start in zip(operands, pieces, masks, starts, strict=False):
                cut = Picked(bits, positions - start if start else positions, counts)
                mark(piece, self.by, cut, self._axes_of(operand, operands), out)


@dataclass(frozen=True)
class Quantile(Statistic):
    """`may_be_void` says that a row may have nothing that counts, whatever its values are.

    With `traced`, the positions of each pair and the weight of its upper entry follow the output.
    """

    quantiles: Quantiles
    may_be_void: bool
    traced: bool = False

    @classmethod
    def of(
        cls, operands: Sequence[Operand], axis: checks.Axis, request: Shares, traced: bool = False
    ) -> Self:
        (axes, n), arrays = _checked(operands, axis), [operand.x for operand in operands]
        is_limited = any(operand.where is not None for operand in operands)
        may_be_void = is_limited or n == 0 or fill_value_of(*arrays) is not None
        order = order_for(arrays[0].dtype, largest=False)
        return cls(axes, n, Quantiles(*request, order), may_be_void, traced)

    @property
    def order(self) -> Order:
        return self.quantiles.order

    @property
    def ranks(self) -> Ranks:
        return self.quantiles.ranks(self.traced)

    @property
    def counts_nan(self) -> bool:
        return not self.quantiles.skipna

    @property
    def outputs(self) -> tuple[Output, ...]:
        dtype = self.quantiles.dtype
        return (Output("values", dtype, is_masked=self.may_be_void and not has_nan(dtype)),)

    @property
    def answer(self) -> tuple[int, ...]:
        return (len(self.quantiles.q),)

    def passes(self, rows: Box) -> tuple[Reduction, int]:
        tail = Tail.of(self, self.order, self.ranks, rows, self.n, self.may_be_void)
        return (tail, 1) if tail else super().passes(rows)

    def finalize(self, state: State, rows: Box) -> tuple[Array, ...]:
        bits, positions, counts, competing, batch = state
        backend, picked = rank_backend_for(bits), Picked(bits, positions, counts)
        with on_device_of(bits):
            values, weights = backend.interpolate(picked, competing, self.quantiles, self.traced)
        if not is_cupy(values) and not has_nan(values.dtype):
            is_void = np.broadcast_to(counts == 0, values.shape)
            if self.may_be_void or is_void.any():
                values = with_fill_value(np.ma.masked_array(values, is_void.copy()))
        arrays: list[Array] = [values, positions.T, weights] if self.traced else [values]
        last = *range(1, len(batch) + 1), 0
        return tuple(a.reshape(len(a), *batch).transpose(last) for a in arrays)


def empty_mask(x: Array) -> Array:
    """Bools that lie in memory as `x` does."""
    with on_device_of(x):
        return namespace(x).empty_like(x.data if is_masked(x) else x, bool)


def _checked(operands: Sequence[Operand], axis: checks.Axis) -> tuple[tuple[int, ...], float]:
    """The axes of the row, and its length, which is NaN where Dask does not know it."""
    if len(dtypes := {operand.x.dtype for operand in operands}) > 1:
        names = " and ".join(sorted(map(str, dtypes)))
        raise TypeError(f"the arrays must have one dtype, but have {names}; convert them")
    for x, where in operands:
        check_dense("x", x)
        if where is not None:
            bools("where", where, x)
            check_broadcasts("where", where, x.shape, "the shape of x")
    check_one_device("x", [operand.x for operand in operands])
    x, axes = operands[0].x, checks.axes(axis, operands[0].x.ndim)
    if len(operands) > 1:
        return axes, sum(math.prod(operand.x.shape) for operand in operands)
    return axes, math.prod(x.shape[axis] for axis in axes)
