"""Order statistics of a NumPy, masked or CuPy array, whose device is the current one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from dtopk.arrays import Array, has_masked_entries, is_cupy, is_masked, namespace
from dtopk.core.order import Order
from dtopk.core.ranks import Picked, Ranks
from dtopk.local.backends import rank_backend_for
from dtopk.local.candidates import MASKED
from dtopk.local.rows import as_rows, beside


class Piece(NamedTuple):
    """Some of each row, in the form that the back ends take."""

    bits: Array
    where: Array | None  # the entries that count, which masked ones do not
    masked: Array | None  # the masked entries within the caller's `where`
    batch: tuple[int, ...]

    @property
    def n(self) -> int:
        return int(self.bits.shape[-1])

    @property
    def rows(self) -> int:
        return math.prod(self.batch)

    def competing(self) -> Array | int:
        """How many entries of each row count, if NaN does."""
        return self.n if self.where is None else self.where.sum(-1, np.int64).reshape(-1)


def piece_of(x: Array, where: Array | None, axes: Sequence[int], order: Order) -> Piece:
    bits, masked = order.bits(np.asarray(x.data) if is_masked(x) else x), None
    if where is not None:
        where = namespace(bits).broadcast_to(beside(bits, where), bits.shape)
    if has_masked_entries(x):
        masked = x.mask if where is None else x.mask & where
        where = ~masked if where is None else where > masked
    arrays = [a for a in (bits, where, masked) if a is not None]
    rows = [a if a is None else as_rows(a, tuple(axes), *arrays)[0] for a in (bits, where, masked)]
    batch = tuple(size for axis, size in enumerate(bits.shape) if axis not in axes)
    return Piece(rows[0], rows[1], rows[2], batch)


def pick(piece: Piece, order: Order, ranks: Ranks) -> Picked:
    """The entries at `ranks` of whole rows, with one axis for the batch."""
    xp, rows = namespace(piece.bits), piece.rows
    shape = (rows, ranks.length)
    if piece.bits.size and ranks.length:
        bits, positions, counts = rank_backend_for(piece.bits).pick(*piece[:2], order, ranks)
    else:
        bits = xp.full(shape, order.unsigned.type(order.padding))
        positions, counts = xp.full(shape, -1, np.int64), xp.zeros(rows, np.int64)
    positions = positions.reshape(shape) if positions is not None and ranks.indexed else None
    return Picked(bits.reshape(shape), positions, counts.reshape(rows))


def among_masked(piece: Piece, order: Order, rows: Array) -> Piece:
    """`piece`, where in the flagged `rows` only the masked entries count, and all have one key."""
    rows = rows.reshape(*piece.bits.shape[:2], 1)
    masked = np.zeros(piece.bits.shape, bool) if piece.masked is None else piece.masked
    where = np.where(rows, masked, True if piece.where is None else piece.where)
    bits = np.where(masked, order.unsigned.type(order.worst), piece.bits)
    return piece._replace(bits=bits, where=where)


def mask(piece: Piece, order: Order, ranks: Ranks, axes: Sequence[int], out: Array) -> None:
    """`mark`, down to the entry at one rank of whole rows that have no masked entries."""
    if out.size:
        with _as_rows(out, axes, piece) as marks:
            rank_backend_for(piece.bits).mask(*piece[:2], order, ranks, marks)


def mark(piece: Piece, order: Order, cut: Picked, axes: Sequence[int], out: Array) -> None:
    """Sets `out`, which has the shape of the piece's array, where an entry is no worse than `cut`.

    The cut's positions count from the start of the piece, but for the flag of a masked entry.
    """
    if not out.size:
        return
    assert cut.positions is not None
    shape = (*piece.bits.shape[:2], 1)
    bits, positions = cut.bits.reshape(shape), cut.positions.reshape(shape)
    with _as_rows(out, axes, piece) as marks:
        backend = rank_backend_for(piece.bits)
        backend.mark(*piece[:2], order, Picked(bits, positions, cut.counts), marks)
        if not is_cupy(marks) and (is_past := positions >= MASKED // 2).any():
            marks |= is_past & (True if piece.where is None else piece.where)
            if piece.masked is not None:
                marks |= is_past & piece.masked & (np.arange(piece.n) <= positions - MASKED)


@contextmanager
def _as_rows(out: Array, axes: Sequence[int], piece: Piece) -> Iterator[Array]:
    """`out` in the shape of the piece's rows. If that takes a copy, it is copied back."""
    moved = out.transpose(*(a for a in range(out.ndim) if a not in axes), *axes)
    yield (rows := moved.reshape(piece.bits.shape))
    if not namespace(out).may_share_memory(rows, out):
        moved[...] = rows.reshape(moved.shape)
