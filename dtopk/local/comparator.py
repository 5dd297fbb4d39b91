"""Top-k under a caller's comparator, which no key can stand for.

Knockout rounds and a sorting network ask it about whole arrays of pairs at a time. They move only
*slots*, which are positions in the flattened operands, or -1 where there is no entry.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dtopk.arrays import Array, is_masked, namespace, with_fill_value
from dtopk.core.windows import Windows

Comparator: TypeAlias = Callable[..., Array]
# Positions in the whole row, or -1, and then each operand's values there, along the last axis.
Entries: TypeAlias = tuple[Array, ...]


class ComparatorQuery(NamedTuple):
    """As `Query`, with a comparator in place of the order."""

    comparator: Comparator
    k: int | None
    windows: Windows | None


def best_entries(
    operands: Sequence[Array], axis: int, query: ComparatorQuery, start: int = 0
) -> Entries:
    """The winners along `axis`, for rows that begin at `start` of the whole row."""
    xp = namespace(operands[0])
    operands = [xp.moveaxis(operand, axis, -1) for operand in operands]
    *batch, n = operands[0].shape
    if n == 0:
        return xp.empty((*batch, 0), np.int64), *(operand.copy() for operand in operands)
    judge = _Judge(operands, query.comparator)
    if query.windows is None:
        assert query.k is not None
        slots = judge.top(judge.slots(xp.arange(n)), query.k)
    else:
        slots = judge.knockout(judge.slots(_deal(xp, start, n, query.windows)))
        if query.k is not None:
            slots = judge.top(slots, query.k)
    slots = slots.reshape(*batch, slots.shape[-1])
    return xp.where(slots < 0, -1, slots % n + start), *judge.entries(slots)


def merge_entries(parts: Sequence[Entries], query: ComparatorQuery) -> Entries:
    """The winners among those of `parts`, each of which lies before the next in the row."""
    positions, *operands = map(concatenate, zip(*parts, strict=True))
    xp, (*batch, m) = namespace(positions), positions.shape
    judge = _Judge(operands, query.comparator)
    positions = positions.ravel()
    slots = judge.slots(xp.arange(m))
    slots = xp.where(positions[slots] < 0, -1, slots)
    if query.k is None:
        slots = judge.knockout(slots.reshape(len(slots), len(parts), m // len(parts)))
    elif query.windows is None or slots.size == 0:
        slots = judge.top(slots, query.k)
    else:
        slots = judge.sort(slots)
        slots = xp.where(_repeats(query.windows.of(positions[slots])), -1, slots)
        gaps_last = xp.argsort((slots < 0).view(np.uint8), kind="stable")
        slots = xp.take_along_axis(slots, gaps_last[:, : query.k], -1)
    slots = slots.reshape(*batch, slots.shape[-1])
    return xp.where(slots < 0, -1, positions[slots]), *judge.entries(slots)


def concatenate(arrays: Sequence[Array], axis: int = -1) -> Array:
    """Joins arrays of one dtype, and keeps their masks and their byte order."""
    if any(map(is_masked, arrays)):
        joined = np.ma.concatenate(arrays, axis).astype(arrays[0].dtype, copy=False)
        return with_fill_value(joined, getattr(arrays[0], "fill_value", None))
    return namespace(arrays[0]).concatenate(arrays, axis).astype(arrays[0].dtype, copy=False)


class _Judge:
    """Ranks slots. Their arrays have one row for each of the operands' rows."""

    def __init__(self, operands: Sequence[Array], comparator: Comparator) -> None:
        *batch, self.n = operands[0].shape
        self.rows, self.xp = math.prod(batch), namespace(operands[0])
        self.operands, self.comparator = [operand.ravel() for operand in operands], comparator

    def slots(self, columns: Array) -> Array:
        """The slots of `columns` in every row."""
        starts = self.xp.arange(self.rows).reshape(self.rows, *[1] * columns.ndim) * self.n
        return self.xp.where(columns < 0, -1, starts + columns)

    def entries(self, slots: Array) -> list[Array]:
        return [operand[slots] for operand in self.operands]

    def knockout(self, slots: Array) -> Array:
        """The best slot along axis 1."""
        while (count := slots.shape[1]) > 1:
            half = -(-count // 2)  # the middle one of an odd count plays twice
            a, b = slots[:, :half], slots[:, -half:]
            slots = self.xp.where(self._precedes(a, b), a, b)
        return slots[:, 0]

    def top(self, slots: Array, k: int) -> Array:
        """The best `k` slots of each row, sorted."""
        m, xp = slots.shape[1], self.xp
        if k == 0 or slots.size == 0:
            return slots[:, :k]
        if (depth := math.isqrt(m // k)) > 1:
            # However the slots are grouped, the k groups with the best leaders hold the answer.
            groups = self._padded(slots, m + -m % depth).reshape(self.rows, depth, -1)
            leaders = self.knockout(groups)
            chosen = self._ranking(leaders)[:, None, :k]
            slots = xp.take_along_axis(groups, chosen, -1).reshape(self.rows, -1)
        return self.sort(slots)[:, :k]

    def sort(self, slots: Array) -> Array:
        return self.xp.take_along_axis(slots, self._ranking(slots), -1)

    def _ranking(self, slots: Array) -> Array:
        """The columns of `slots`, best first, by a bitonic sort."""
        xp, m = self.xp, slots.shape[1]
        levels = (m - 1).bit_length()
        flat = self._padded(slots, 1 << levels).ravel()
        places = xp.arange(flat.size)
        for level in range(levels):
            runs = places.reshape(-1, 2, 1 << level)
            places = xp.stack([runs[:, 0], runs[:, 1, ::-1]], 1)
            for gap in reversed(range(level + 1)):
                pairs = places.reshape(-1, 2, 1 << gap)
                a, b = pairs[:, 0], pairs[:, 1]
                # Empty slots go by their place, which keeps the ones that were added at the end.
                stay = xp.where(flat[a] == flat[b], a < b, self._precedes(flat[a], flat[b]))
                places = xp.stack([xp.where(stay, a, b), xp.where(stay, b, a)], 1)
        return places.reshape(self.rows, -1)[:, :m] % (1 << levels)

    def _precedes(self, a: Array, b: Array) -> Array:
        xp, left, right = self.xp, self.entries(a), self.entries(b)
        a_wins, b_wins = self._beats(left, right), self._beats(right, left)
        precedes = xp.where(a_wins == b_wins, a < b, a_wins)
        if is_masked(left[0]):
            a_masked, b_masked = np.ma.getmaskarray(left[0]), np.ma.getmaskarray(right[0])
            precedes = np.where(a_masked, b_masked & (a < b), b_masked | precedes)
        return (b < 0) | ((a >= 0) & precedes)

    def _beats(self, a: Sequence[Array], b: Sequence[Array]) -> Array:
        arguments = [x.data if is_masked(x) else x for pair in zip(a, b, strict=True) for x in pair]
        verdict = self.xp.asarray(self.comparator(*arguments))
        if verdict.dtype != bool or verdict.shape != a[0].shape:
            raise TypeError(
                f"comparator must return a bool for each pair, but for arrays of shape "
                f"{a[0].shape} it returned {verdict.dtype} of shape {verdict.shape}"
            )
        return verdict

    def _padded(self, slots: Array, length: int) -> Array:
        empty = self.xp.full((self.rows, length - slots.shape[1]), -1, np.int64)
        return self.xp.concatenate([slots, empty], 1)


def _deal(xp: Array, start: int, n: int, windows: Windows) -> Array:
    """The column that each lap gives to each window, or -1, for `n` columns from `start`."""
    count = windows.count
    laps = xp.arange(start // count, (start + n - 1) // count + 1)[:, None]
    columns = laps * count + (xp.arange(count) - windows.shifts(laps)) % count - start
    return xp.where((columns >= 0) & (columns < n), columns, -1)


def _repeats(labels: Array) -> Array:
    """Where a label has already appeared in its row."""
    xp = namespace(labels)
    repeats = xp.zeros(labels.shape, bool)
    grouping = xp.argsort(labels, kind="stable")
    grouped = xp.take_along_axis(labels, grouping, -1)
    xp.put_along_axis(repeats, grouping[:, 1:], grouped[:, 1:] == grouped[:, :-1], -1)
    return repeats
