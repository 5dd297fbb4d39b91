"""Keeps, for each query, the rows that may still be among its best, and scores those that last.

A heap holds the k greatest lower bounds so far, and a row is listed if its upper bound reaches the
least of them. A list that stays crowded, as with near copies, is scored and cut down to k.
"""

from typing import Any

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array
from dtopk.core.scoring import METRICS, Prepared, Search, slices
from dtopk.cpu.compiling import Pointer, inlined, kernel, routine
from dtopk.cpu.floats import floats, lanes_reaching, plus, stored, times_plus
from dtopk.cpu.neighbors.proposals import Proposer, proposer_for
from dtopk.cpu.neighbors.scores import score_lists
from dtopk.cpu.vectors import LANES, advance, lowest_bit, pointer_to, row_at

SPARE = 256  # a list with this many rows beyond 2 k is crowded
_BYTES_TO_SCORE = 32  # for each listed row


def nearest(
    queries: Array, base: Array, search: Search, prepared: Prepared | None, room: int
) -> tuple[Array, Array]:
    proposer, count = proposer_for(len(queries), base, search.metric, prepared, room), len(queries)
    scores, found = np.empty((count, search.k)), np.empty((count, search.k), np.int64)
    query_bytes = 4 * (3 * proposer.tile_rows + 5 * search.k + 2 * SPARE) + 6 * base.shape[1]
    blocks = -(-count // max(room // 2 // query_bytes, 1))
    for block in slices(count, -(-count // blocks)):
        lists = Lists(queries[block], base, search.of_queries(block), proposer, room // 8)
        for rows in slices(len(base), proposer.tile_rows):
            lists.scan(rows)
        lists.finish(scores[block], found[block])
        del lists  # or two blocks' would be alive at once
    return scores, found


class Lists:
    """Rows of equal score stand in ascending order in a list, so a stable selection breaks ties."""

    def __init__(
        self, queries: Array, base: Array, search: Search, proposer: Proposer, room: int
    ) -> None:
        self.queries, self.base, self.search, self.proposer = queries, base, search, proposer
        self.directions, *self.query_terms = proposer.directions(queries)
        self.crowd, self.room, count = 2 * search.k + SPARE, room, len(queries)
        shape = count, min(self.crowd + proposer.tile_rows, len(base))
        self.rows, self.uppers = np.empty(shape, np.int32), np.empty(shape, np.float32)
        self.lowers = np.full((count, search.k), -np.inf, np.float32)
        self.counts = np.zeros(count, np.int64)
        exclusions = search.exclusions[:3] if search.exclusions else [np.zeros(count, np.int64)] * 3
        self.exclusions = [np.require(x, requirements=["C", "A", "W"]) for x in exclusions]

    def scan(self, rows: slice) -> None:
        products, half_squares, margins = self.proposer.tile(self.directions, rows)
        if self.search.where is not None:
            margins = np.where(self.search.where[rows], margins, np.float32(np.nan))
        is_last = rows.stop == len(self.base)
        tile = products[None], *map(_read_only, (half_squares, margins)), rows.start
        terms = *self.query_terms, np.float32(self.proposer.bound.summing)
        lists = self.lowers, self.rows, self.uppers, self.counts, 0 if is_last else self.crowd
        arguments: list[Any] = [*tile, *terms, *self.exclusions, int(self.search.first_row), *lists]
        _scan(*arguments)
        if is_last:
            return
        for group in self._groups(np.flatnonzero(self.counts > self.crowd)):
            _, places = self._best(group)
            for x in self.rows, self.uppers:
                x[group, : self.search.k] = x[group[:, None], places]
            self.counts[group] = self.search.k

    def finish(self, scores: Array, found: Array) -> None:
        for group in self._groups(np.arange(len(self.counts))):
            scores[group], places = self._best(group)
            rows = self.rows[group[:, None], places] + np.int64(self.search.first_row)
            found[group] = np.where(places < self.counts[group, None], rows, -1)

    def _groups(self, chosen: Array) -> list[Array]:
        longest = max(self.counts[chosen].max(initial=0), self.search.k)
        size = int(self.room // (_BYTES_TO_SCORE * longest + 16 * self.base.shape[1]))
        return [chosen[some] for some in slices(len(chosen), size)]

    def _best(self, group: Array) -> tuple[Array, Array]:
        """The best k scores of these queries, and their places in the lists."""
        counts, order = self.counts[group], self.search.query.order
        longest = max(counts.max(), self.search.k)
        scores = np.full((len(group), longest), np.nan)
        queries = self.queries[group].astype(np.float64, order="C")
        metric = METRICS.index(self.search.metric)
        score_lists(stored(self.base), queries, metric, self.rows[group, :longest], counts, scores)
        bits, places = cpu.select(order.bits(scores)[None], self.search.k, order, True)
        return order.values(bits[0]), places[0]


def _read_only(terms: Array) -> Array:
    """Those of an index may be so, and a kernel is compiled for one kind of array."""
    return np.broadcast_to(np.require(terms, requirements=["C", "A"]), terms.shape)


@kernel
def _scan(
    products: Array,
    half_squares: Array,
    margins: Array,
    first: int,
    weights: Array,
    slacks: Array,
    summing: np.float32,
    excluded: Array,
    starts: Array,
    stops: Array,
    first_row: int,
    lowers: Array,
    rows: Array,
    uppers: Array,
    counts: Array,
    crowd: int,
) -> None:
    """Lists from a tile whose rows begin at `first`. A margin of NaN bars a row."""
    columns, k, two = products.shape[2], lowers.shape[1], np.float32(2)
    for query in range(len(counts)):
        own, heap = row_at(products, 0, query), advance(pointer_to(lowers), query * k)
        weight, slack, count = weights[query], two * slacks[query], counts[query]
        discount, threshold = weight * summing - weight, heap[0] - slack
        for start in range(0, columns, LANES):
            offsets = times_plus(
                floats(pointer_to(half_squares), start, columns),
                discount,
                floats(pointer_to(margins), start, columns),
            )
            hits = lanes_reaching(plus(floats(own, start, columns), offsets), threshold)
            while hits:
                column = start + lowest_bit(hits)
                hits &= hits - 1
                row = first + column
                if column >= columns or _holds(
                    excluded, starts[query], stops[query], first_row + row
                ):
                    continue
                upper = own[column] + (half_squares[column] * discount + margins[column])
                rows[query, count], uppers[query, count] = row, upper
                count += 1
                # An infinite margin makes this NaN.
                lower = upper - two * (summing * weight * half_squares[column] + margins[column])
                if lower > heap[0]:
                    _replace_least(heap, k, lower)
                    threshold = heap[0] - slack
        if count > crowd:  # drop those that the threshold has passed since
            listed, count = count, 0
            for place in range(listed):
                rows[query, count], uppers[query, count] = rows[query, place], uppers[query, place]
                count += uppers[query, place] >= threshold
        counts[query] = count


@routine
def _holds(ascending: Array, low: int, high: int, wanted: int) -> bool:
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] == wanted:
            return True
        if ascending[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return False


@inlined
def _replace_least(heap: Pointer, size: int, value: np.float32) -> None:
    place, child = 0, 1
    while child < size:
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[place], place, child = heap[child], child, 2 * child + 1
    heap[place] = value
