"""Neighbours on a GPU. `dtopk.local.neighbors.backends.Backend` describes the interface.

Half precision proposes, each query's list is cut down to the rows that may be among its best, and
those are scored and ranked. The host waits once an attempt, to learn which queries need another.
"""

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.scoring import (
    HALF_LONGEST,
    HALF_ROUNDING,
    HALF_TINY,
    METRICS,
    Bound,
    Prepared,
    Search,
    element_of,
    slices,
)
from dtopk.gpu.neighbors import card, plan, scans
from dtopk.gpu.neighbors.params import Params, address_of
from dtopk.gpu.neighbors.plan import DEPTH, ScanPlan, kernel
from dtopk.gpu.recipe import ceil_div, clamp, power_below, round_up

LEAST_TILE_BYTES = 64 << 20
MOST_TILE_BYTES = 2 << 30
MOST_QUERIES = 8192  # at a time, so that their directions stay in the cache
PADDING = 256  # points and directions come in whole tiles of any shape
RAW_COSINE = len(METRICS)
ENTRY_BYTES = 12  # of a candidate
MOST_HELD = 5  # candidates that a thread ranks in shared memory
RANK_BYTES = 12 << 10  # of shared memory that ranking takes beside them
TEAMS = 16  # of a block. Each places one vector at a time, or scores two candidates
TEAM_THREADS = 8 * TEAMS
SHARE = 128  # of a long list, for a block to score


def tile_bytes() -> int:
    return clamp(power_below(card.free_bytes() // 4), LEAST_TILE_BYTES, MOST_TILE_BYTES)


def most_rows(width: int, room: int) -> int:
    """The longest list must fit in half a tile. So must the copy, where memory is short."""
    listed = room // 2 // ENTRY_BYTES
    copied = room if room < MOST_TILE_BYTES else 2 * room
    return min(listed, copied // (2 * round_up(width, DEPTH)))


def prepare(base: Array, metric: str) -> Prepared:
    xp, params = namespace(base), _params_for(base, METRICS.index(metric))
    _find_frame(params, base)
    rows = round_up(len(base), PADDING)
    points = xp.empty((rows, round_up(base.shape[1], DEPTH)), np.float16)
    terms = xp.empty((rows, 2), np.float32)
    params.set(points=points, row_terms=terms)
    card.launch(
        kernel("place_rows", TEAM_THREADS, ELEMENT=element_of(base.dtype)), rows // TEAMS, params
    )
    return points, terms, params.arrays["frame"]


def nearest(
    queries: Array, base: Array, search: Search, prepared: Prepared | None, room: int
) -> tuple[Array, Array]:
    return _attempt(queries, base, search, prepared, room, effort=0)


def narrow(scores: Array) -> Array:
    narrowed = namespace(scores).ndarray(scores.shape, np.float32)
    params = Params(scores=scores, narrowed=narrowed, columns=scores.size)
    card.launch(kernel("narrow", 256), ceil_div(scores.size, 256), params)
    return narrowed


def _attempt(
    queries: Array, base: Array, search: Search, prepared: Prepared | None, room: int, effort: int
) -> tuple[Array, Array]:
    xp, (rows, width), count = namespace(base), base.shape, len(queries)
    is_aligned = (address_of(base) | base.strides[0] | width * base.itemsize) % 16 == 0
    raw = prepared is None and is_aligned and base.itemsize < 8
    sizes = min(count, MOST_QUERIES), rows, round_up(width, DEPTH), search.k
    chosen = plan.choose(*sizes, raw, effort, card.describe())
    if search.exclusions:
        spare = min(search.exclusions.most, chosen.capacity)
        chosen = chosen._replace(capacity=min(chosen.capacity + spare, rows))

    is_raw_cosine = chosen.scan == "raw" and search.metric == "cosine"
    params = _params_for(base, RAW_COSINE if is_raw_cosine else METRICS.index(search.metric))
    params.set(k=search.k, first_row=search.first_row, capacity=chosen.capacity)
    if chosen.scan == "raw":
        _find_frame(params, base)
        if search.where is not None:
            params.set(where=search.where)
    else:
        points, terms, frame = prepared = prepared or prepare(base, search.metric)
        if search.where is not None:
            terms = terms.copy()
            xp.copyto(terms[:rows, 1], np.float32("nan"), where=~search.where)
        params.set(points=points, row_terms=terms, frame=frame)

    spans = chosen.sample.spans if chosen.sample else 0
    query_bytes = ENTRY_BYTES * chosen.capacity + 4 * spans + 10 * round_up(width, DEPTH)
    blocks = ceil_div(count, clamp(room // 2 // query_bytes, 1, MOST_QUERIES))
    found = []
    for block in slices(count, ceil_div(count, blocks)):
        if search.exclusions:
            excluded, starts, stops, _ = search.exclusions
            params.set(
                excluded=excluded, excluded_starts=starts[block], excluded_stops=stops[block]
            )
        _propose(queries[block], chosen, params, room // 2)
        found.append(_decide(search, chosen, params))

    del params
    joined = found[0] if len(found) == 1 else map(xp.concatenate, zip(*found, strict=True))
    scores, neighbours, unsettled = joined
    (again,) = (unsettled if xp is np else unsettled.get()).nonzero()
    if again.size:
        again = xp.asarray(again)
        rest = queries.view(f"u{queries.itemsize}")[again].view(queries.dtype)
        retried = _attempt(rest, base, search.of_queries(again), prepared, room, effort + 1)
        scores[again], neighbours[again] = retried
    return scores, neighbours


def _params_for(base: Array, metric: int) -> Params:
    (rows, width), padded = base.shape, round_up(base.shape[1], DEPTH)
    # Tensor cores cut off what they add, which costs up to four times the error of rounding it.
    summing = (padded + 64) * 2.0**-22
    bound = Bound.of(width, 2 * HALF_ROUNDING, HALF_TINY, summing, HALF_LONGEST)
    return Params(
        **bound._asdict(),
        metric=metric,
        width=width,
        padded_width=padded,
        base=base,
        base_pitch=base.strides[0],
        rows=rows,
    )


def _find_frame(params: Params, base: Array) -> None:
    params.reserve(frame=32 + 12 * round_up(base.shape[1], DEPTH))
    card.launch(kernel("find_frame", 512, ELEMENT=element_of(base.dtype)), 1, params)


def _propose(queries: Array, chosen: ScanPlan, params: Params, room: int) -> None:
    """Lists each query's candidates."""
    xp, count, width = namespace(queries), len(queries), round_up(queries.shape[1], DEPTH)
    padded = round_up(count, max(chosen.tiles.queries, plan.FEW_QUERIES))
    params.set(queries=queries, query_pitch=queries.strides[0], query_count=count)
    params.set(directions=xp.ndarray((padded, width), np.float16))
    params.reserve(
        wide_queries=8 * count * width,
        query_terms=8 * padded,
        thresholds=4 * padded,
        counts=4 * padded,
        maxima=4 * count * (chosen.sample.spans if chosen.sample else 0),
        candidates=4 * count * chosen.capacity,
        slots=8 * count * chosen.capacity,
    )
    placer = kernel("place_queries", TEAM_THREADS, ELEMENT=element_of(queries.dtype))
    card.launch(placer, padded // TEAMS, params)
    if sample := chosen.sample:
        params.set(**sample._asdict())
        scans.scan(chosen, params, sample, room)
        card.launch(kernel("set_thresholds", _list_threads(count)), count, params)
    scans.scan(chosen, params, None, room)


def _decide(search: Search, chosen: ScanPlan, params: Params) -> tuple[Array, Array, Array]:
    """The scores and rows of each query, and whether it needs another attempt."""
    queries, base = params.arrays["queries"], params.arrays["base"]
    xp, count, k = namespace(base), len(queries), search.k
    scores, found = (xp.ndarray((count, k), dtype) for dtype in (np.float64, np.int64))
    params.set(scores=scores, found=found, unsettled=(unsettled := xp.ndarray(count, bool)))
    threads = _list_threads(count) if k <= 512 else 1024
    card.launch(kernel("shortlist", threads), count, params)

    # Few queries need many blocks each, in case their lists are long.
    shares = min(max(8192 // count, k // SHARE, 2), ceil_div(chosen.capacity, 2 * TEAMS))
    rescales = 8 in (queries.itemsize, base.itemsize)
    params.set(shares=shares)
    scorer = kernel(
        *("score", TEAM_THREADS),
        ELEMENT=element_of(base.dtype),
        METRIC=METRICS.index(search.metric),
        RESCALES=int(rescales),
    )
    card.launch(scorer, count * shares, params)

    held = min((card.describe().shared_bytes - RANK_BYTES) // (threads * ENTRY_BYTES), MOST_HELD)
    card.launch(kernel("rank", threads, HELD=held), count, params, held * threads * ENTRY_BYTES)
    return scores, found, unsettled


def _list_threads(queries: int) -> int:
    return 1024 if queries <= 128 else 128
