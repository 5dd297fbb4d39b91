"""Two ways for one task to rank many chunks of the same rows without taking k entries from each."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dtopk.arrays import is_masked, namespace
from dtopk.core.boxes import as_rows_shape
from dtopk.local import pooling
from dtopk.local.merging import merge, precedes
from dtopk.reductions.base import Chunk, State
from dtopk.reductions.ranking import Ranking

LEAST_SHARED_K = 1024  # for a smaller k, a chunk costs its read, however many entries it gives
LEAST_STRETCH = 1 << 20  # entries; a shorter one is not worth a call of its own


def pooled(ranking: Ranking, chunks: Iterable[Chunk]) -> Iterator[State]:
    """Consecutive short chunks share a state, in which each meets only what can still win."""
    pool = None
    for (x, *_), at in chunks:
        n = math.prod(x.shape[axis] for axis in ranking.axes)
        suits = pooling.suits(x, n, ranking.query)
        if pool and not (suits and pool.has_room(at.start + n)):
            yield pool.candidates()
            pool = None
        if suits:
            pool = pool or pooling.Pooling(x, ranking.axes, ranking.query, at.start)
            pool.add(x, at.start)
        else:
            yield ranking.chunk([x], at)
        del x  # before the next is computed
    if pool:
        yield pool.candidates()


def by_shares(ranking: Ranking, chunks: Sequence[Chunk]) -> Iterator[State]:
    """Takes from each chunk little more than its share of k. Where that proves too few, as in
    sorted data, the chunks are read again, which costs little as they are in memory."""
    if ranking.query.length >= LEAST_SHARED_K and (best := _best_of_shares(ranking, chunks)):
        yield best
    else:
        yield from (ranking.chunk(*chunk) for chunk in chunks)


def _best_of_shares(ranking: Ranking, chunks: Sequence[Chunk]) -> State | None:
    pieces = sorted((p for c in chunks for p in _stretches(ranking, c)), key=lambda p: p[1].start)
    lengths = [math.prod(x.shape[axis] for axis in ranking.axes) for (x,), _ in pieces]
    k, ((first,), at) = ranking.query.length, pieces[0]
    shares = k * np.array(lengths) / max(1, sum(lengths))
    counts = np.minimum(shares + 6 * shares**0.5 + 8, np.minimum(k, lengths)).astype(np.int64)
    is_narrow = 0 <= math.prod(at.row_shape) <= 1 << 31 and not any(
        is_masked(x) for (x,), _ in pieces
    )
    xp, shape = (
        namespace(first),
        (*as_rows_shape(first.shape, ranking.axes)[:-1], int(counts.sum())),
    )
    bits = xp.empty(shape, ranking.query.order.unsigned)
    indices = xp.empty(shape, np.int32 if is_narrow else np.int64)
    for piece, count, end in zip(pieces, counts.tolist(), counts.cumsum().tolist(), strict=True):
        own = slice(end - count, end)
        bits[..., own], indices[..., own] = ranking.with_k(count).chunk(*piece)
    query = ranking.query._replace(k=min(k, shape[-1]))
    in_order = all(_is_stretch(ranking, piece) for piece in pieces)
    best = merge([(bits, indices)], query, in_order=in_order, unpadded=True)

    # A piece that was cut short may hold more winners if its last entry is among the best k.
    lasts = xp.asarray(counts.cumsum()[counts < np.minimum(k, lengths)] - 1)
    last, kth = (bits[..., lasts], indices[..., lasts]), (best[0][..., -1:], best[1][..., -1:])
    is_sure = best[0].shape[-1] == k and not precedes(last, kth, ranking.query.order).any()
    return best if is_sure or not len(lasts) else None


def _stretches(ranking: Ranking, chunk: Chunk) -> Iterator[Chunk]:
    """`chunk` in pieces that are contiguous in the row, if those are long. In the order of the row,
    they spare a sort by position."""
    (x,), at = chunk
    leading = ranking.axes[:-1]
    if _is_stretch(ranking, chunk) or x.size < LEAST_STRETCH * math.prod(
        x.shape[a] for a in leading
    ):
        yield chunk
        return
    for line in np.ndindex(*(x.shape[axis] for axis in leading)):
        sides = {axis: slice(i, i + 1) for axis, i in zip(leading, line, strict=True)}
        piece = x[tuple(sides.get(axis, slice(None)) for axis in range(x.ndim))]
        yield [piece], at._replace(origin=np.add(at.origin, (*line, 0)).tolist())


def _is_stretch(ranking: Ranking, chunk: Chunk) -> bool:
    (x,), at = chunk
    box = [x.shape[axis] for axis in ranking.axes]
    first = next((number for number, size in enumerate(box) if size > 1), len(box))
    return box[first + 1 :] == list(at.row_shape[first + 1 :])
