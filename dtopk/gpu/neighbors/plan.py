"""Chooses how one attempt at a search scans the base, from sizes and the device alone.

An attempt takes a threshold for each query from a sample of the rows, and then lists the rows that
reach it. A list can overflow, and a threshold can prove too high. Both show, and such queries get
another attempt with more *effort*. The last lists every row.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from dtopk.gpu.nvrtc import Kernel
from dtopk.gpu.recipe import ceil_div, clamp
from dtopk.gpu.tuning import Device

WARP_GROUP_TARGET = "sm_90a"
EFFORTS = 3
FEW_QUERIES = 32  # up to this many are bound by reading the base
LEAST_CAPACITY = 4096  # room that is not used costs no time, and near copies need it
# Odd, as data has periods of powers of two more often than others.
STRIDES = 1, 3, 7, 15, 31, 63, 127, 255, 511
HIT_COST = 48_000  # listing a row takes as long as this many multiplications on tensor cores
# These repeat constants of the kernels.
DEPTH = 64
TILE_SPAN = 64
RAW_SPAN = 32


class Tiles(NamedTuple):
    """The shape of `scan_tiles`. These are its macros."""

    query_warps: int
    row_warps: int
    query_fragments: int
    stages: int
    blocks: int
    spans: int = 1
    queued: int = 512
    warp_groups: bool = False

    @property
    def queries(self) -> int:
        return 16 * self.query_fragments * self.query_warps

    @property
    def rows(self) -> int:
        return TILE_SPAN * self.spans * self.row_warps

    @property
    def shared_bytes(self) -> int:
        stage = (self.queries + self.rows) * 2 * DEPTH + 8 * self.rows
        return self.stages * stage + 12 * self.queued + 4

    def suits(self, device: Device) -> bool:
        return self.shared_bytes <= device.shared_bytes and self.warp_groups <= device.warp_groups

    def kernel(self, sampling: bool) -> Kernel:
        macros = {name.upper(): value for name, value in self._asdict().items()}
        threads = 32 * self.query_warps * self.row_warps
        scanner = kernel("scan_tiles", threads, SAMPLING=int(sampling), **macros)
        return scanner._replace(target=WARP_GROUP_TARGET) if self.warp_groups else scanner


# The first that fits a card, and that the queries fill more than half of, or else the last.
TILES = (
    Tiles(4, 1, 2, 2, 3, spans=2, warp_groups=True),
    Tiles(2, 2, 4, 2, 2),
    Tiles(4, 2, 1, 3, 2),
    Tiles(2, 2, 1, 4, 2),
)


class Sample(NamedTuple):
    """Every `stride`-th row. The threshold is the best lower bound of the span of `rank`."""

    stride: int
    scanned: int
    spans: int
    rank: int


class ScanPlan(NamedTuple):
    scan: str  # "raw", "tiles" or "products"
    tiles: Tiles
    sample: Sample | None
    capacity: int  # of a query's list

    def tiles_per_block(self, scanned: int, queries: int, hits: float, device: Device) -> int:
        """Enough to make up for a block's start, unless that idles the card or fills the queue."""
        tiles = self.tiles
        blocks = ceil_div(scanned, tiles.rows) * ceil_div(queries, tiles.queries)
        per_slot = ceil_div(blocks, device.multiprocessors * tiles.blocks)
        hits_per_tile = hits * tiles.rows / scanned * min(queries, tiles.queries)
        most = clamp(int(0.75 * tiles.queued / max(hits_per_tile, 1)), 2, 32)
        return ceil_div(per_slot, ceil_div(per_slot, most))  # in whole waves


@lru_cache(maxsize=1024)
def choose(
    queries: int, rows: int, width: int, k: int, raw: bool, effort: int, device: Device
) -> ScanPlan:
    """`raw` says that the base can be scanned as it is stored, and has no prepared copy."""
    fitting = [tiles for tiles in TILES if tiles.suits(device)] or [TILES[-1]]
    tiles = next((tiles for tiles in fitting if 2 * queries > tiles.queries), fitting[-1])
    ways = [("products", 1, 1)] if effort < EFFORTS - 1 else []
    if effort == 0 and device.capability >= 80:
        few = raw and queries <= FEW_QUERIES
        ways.insert(0, ("raw", RAW_SPAN, RAW_SPAN) if few else ("tiles", TILE_SPAN, tiles.rows))

    def cost(sample: Sample) -> float:
        hits = sample.rank * sample.stride * min(queries / 256, 1)
        return 1 / sample.stride + HIT_COST * hits / (rows * width)

    for scan, span, granule in ways:
        samples = [_sample(rows, k, stride, span, granule, effort) for stride in STRIDES]
        if usable := [sample for sample in samples if sample.spans >= 2 * sample.rank]:
            sample = min(usable, key=cost)
            likely_most = sample.stride * int(sample.rank + 4 * math.sqrt(sample.rank) + 4)
            capacity = max(2 * likely_most, LEAST_CAPACITY) * 16**effort
            return ScanPlan(scan, tiles, sample, min(capacity, rows))
    return ScanPlan("products", tiles, None, rows)


def kernel(name: str, threads: int, **macros: int | str) -> Kernel:
    return Kernel(f"neighbors/{name}", (("THREADS", threads), *macros.items()))


def _sample(rows: int, k: int, stride: int, span: int, granule: int, effort: int) -> Sample:
    # The threshold is too high if `rank` of the best k - 1 rows are in the sample. Where the order
    # of the rows is random, that befalls about one query in 100,000.
    expected = (k - 1) / stride
    rank = int(expected + 4.3 * math.sqrt(expected * (1 - 1 / stride)) + 2.5)
    scanned = ceil_div(rows, stride) // granule * granule
    return Sample(stride, scanned, scanned // span, min(rank * 4**effort, k))
