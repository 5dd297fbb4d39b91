"""Nearest neighbours of arrays in memory.

Candidates here are the bits of float64 scores. They are rounded only once every part of the base
has been merged, so the parts make no difference.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dtopk.arrays import Array, Candidates, TopK, is_cupy, namespace, on_device_of
from dtopk.core.scoring import Prepared, Search, slices
from dtopk.local.candidates import padding
from dtopk.local.merging import merge
from dtopk.local.neighbors.backends import backend_for
from dtopk.local.neighbors.inputs import (
    exclusions_of,
    is_readable,
    moved,
    readable,
    result_dtype,
)

__all__ = [
    "Part",
    "added_bytes",
    "exclusions_of",
    "nearest",
    "prepare",
    "result",
    "result_dtype",
]

# What a back end has prepared of consecutive rows of a base, their copy if it cannot read them as
# they are, and their number.
Part: TypeAlias = tuple[Prepared | None, Array | None, int]

_PARTS_PER_MERGE = 8
_BYTES_TO_CONVERT = 32  # for each entry: its float64, and what checking an integer takes


def nearest(
    queries: Array, base: Array, search: Search, parts: Sequence[Part] | None = None
) -> Candidates:
    """Sorted candidates for each query: `k` of them, or as many as a shorter `base` has rows.

    `parts` are what `prepare` made of `base`.
    """
    search = search._replace(k=min(search.k, len(base)))
    with on_device_of(base), np.errstate(all="ignore"):
        if len(queries) == 0 or search.k == 0:
            return padding(base, (len(queries), search.k), search.query.order)
        if is_cupy(base) and queries.device != base.device:
            raise ValueError(
                f"queries are on GPU {queries.device.id} and base is on GPU {base.device.id}; "
                "move them to one"
            )
        if search.where is not None:
            search = search._replace(where=moved(search.where, base))
        room, stop = backend_for(base).tile_bytes(), 0
        found: list[Candidates] = []
        for prepared, copy, count in parts or [(None, None, n) for n in _counts(base, room)]:
            rows = slice(stop, stop := stop + count)
            vectors = readable(base[rows]) if copy is None else copy
            found.append(_search_part(queries, vectors, prepared, search.of_rows(rows), room))
            if len(found) > _PARTS_PER_MERGE:
                found = [_merged(found, search._replace(k=min(search.k, stop)))]
        return _merged(found, search)


def prepare(base: Array, metric: str) -> list[Part]:
    """A base of 16 bits or fewer gets no copy, which would be no quicker to read."""
    backend, stop = backend_for(base), 0
    parts: list[Part] = []
    with on_device_of(base), np.errstate(all="ignore"):
        for count in _counts(base, backend.tile_bytes()):
            vectors = readable(base[stop : (stop := stop + count)])
            prepared = backend.prepare(vectors, metric) if vectors.itemsize > 2 else None
            parts.append((prepared, None if is_readable(base) else vectors, count))
        if is_cupy(base):  # searches may come on any stream
            namespace(base).cuda.get_current_stream().synchronize()
    return parts


def added_bytes(parts: Sequence[Part]) -> int:
    arrays = (x for prepared, copy, _ in parts for x in (copy, *(prepared or ())))
    return sum(x.nbytes for x in arrays if x is not None)


def _merged(found: Sequence[Candidates], search: Search) -> Candidates:
    """The best `k` of the candidates from consecutive parts of a base."""
    if len(found) == 1 and found[0][0].shape[1] == search.k:
        return found[0]
    with on_device_of(found[0][0]):
        return merge(found, search.query, in_order=True)


def result(found: Candidates, dtype: np.dtype[Any], first_query: int | None = None) -> TopK:
    """Given the number of the first query, each loses its own row, or else its last candidate."""
    bits, rows = found
    xp = namespace(bits)
    with on_device_of(bits), np.errstate(all="ignore"):
        if first_query is not None:
            own, last = xp.arange(first_query, first_query + len(rows)), rows.shape[1] - 1
            places = xp.arange(last + 1)
            before = places[:-1] < xp.where(rows == own[:, None], places, last).min(1)[:, None]
            bits, rows = (xp.where(before, x[:, :-1], x[:, 1:]) for x in (bits, rows))
        scores = xp.ascontiguousarray(bits).view(np.float64)
        if dtype == np.float32 and scores.size:
            scores = backend_for(scores).narrow(scores)
        return TopK(scores.astype(dtype, copy=False), rows)


def _search_part(
    queries: Array, base: Array, prepared: Prepared | None, search: Search, room: int
) -> Candidates:
    backend, xp = backend_for(queries), namespace(queries)
    found = [
        backend.nearest(readable(queries[block]), base, search.of_queries(block), prepared, room)
        for block in slices(len(queries), _rows_at_once(queries, room))
    ]
    scores, rows = found[0] if len(found) == 1 else map(xp.concatenate, zip(*found, strict=True))
    return scores.view(np.uint64), rows


def _counts(base: Array, room: int) -> list[int]:
    """The lengths of the parts in which a back end takes `base`."""
    most = min(_rows_at_once(base, room), backend_for(base).most_rows(base.shape[1], room))
    return [rows.stop - rows.start for rows in slices(len(base), most)]


def _rows_at_once(x: Array, room: int) -> int:
    return len(x) if is_readable(x) else int(room // (_BYTES_TO_CONVERT * x.shape[1]))
