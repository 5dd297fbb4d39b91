"""Neighbours on the CPU. `dtopk.local.neighbors.backends.Backend` describes the interface."""

import numpy as np

from dtopk import cpu
from dtopk.arrays import Array
from dtopk.core.scoring import LANES, Prepared, Search
from dtopk.cpu.loading import load
from dtopk.cpu.neighbors import small

TILE_BYTES = 64 << 20
# NumPy adds up this many terms sooner than Numba's code is called, or in a brief process, loaded.
SMALL = 1 << 16
SMALL_IF_BRIEF = 1 << 25


def tile_bytes() -> int:
    return TILE_BYTES


def most_rows(width: int, room: int) -> int:
    return int(np.iinfo(np.int32).max)


def prepare(base: Array, metric: str) -> Prepared | None:
    if base.size <= SMALL:
        return None
    prepared: Prepared = load("dtopk.cpu.neighbors.proposals").prepare(base, metric, TILE_BYTES)
    return prepared


def nearest(
    queries: Array, base: Array, search: Search, prepared: Prepared | None, room: int
) -> tuple[Array, Array]:
    terms = len(queries) * len(base) * max(base.shape[1], LANES)
    if terms <= (SMALL_IF_BRIEF if cpu.avoids_compiler() else SMALL):
        return small.nearest(queries, base, search, room)
    found: tuple[Array, Array] = load("dtopk.cpu.neighbors.lists").nearest(
        queries, base, search, prepared, room
    )
    return found


def narrow(scores: Array) -> Array:
    return scores.astype(np.float32)
