"""The three ways to multiply queries and rows. Each either samples, or lists what reaches."""

import numpy as np

from dtopk.arrays import Array, namespace
from dtopk.core.scoring import element_of, slices
from dtopk.gpu.neighbors import card
from dtopk.gpu.neighbors.params import Params
from dtopk.gpu.neighbors.plan import RAW_SPAN, Sample, ScanPlan, kernel
from dtopk.gpu.recipe import ceil_div, power_above

RAW_THREADS = 128
RAW_BLOCKS = 4
RAW_LOADS = 2
PRODUCT_THREADS = 256
PRODUCT_LOADS = 8  # as in the kernel


def scan(plan: ScanPlan, params: Params, sample: Sample | None, room: int) -> None:
    """Scans `sample`, or else every row. `room` is the bytes that products may take."""
    base, queries = params.arrays["base"], len(params.arrays["queries"])
    stride, scanned = sample[:2] if sample else (1, len(base))
    params.set(stride=stride, scanned=scanned)
    if plan.scan == "raw":
        _scan_raw(params, base, queries, scanned, bool(sample))
    elif plan.scan == "tiles":
        _scan_tiles(params, plan, queries, scanned, bool(sample))
    else:
        points = params.arrays["points"][::stride][:scanned]
        _scan_products(params, points, queries, bool(sample), room)


def _scan_raw(params: Params, base: Array, queries: int, scanned: int, sampling: bool) -> None:
    scanner = kernel(
        *("scan_raw", RAW_THREADS),
        ELEMENT=element_of(base.dtype),
        SAMPLING=int(sampling),
        QUERY_FRAGMENTS=power_above(ceil_div(queries, 8)),
        LOADS=RAW_LOADS,
        BLOCKS=RAW_BLOCKS,
    )
    card.launch(scanner, ceil_div(scanned, RAW_SPAN * RAW_THREADS // 32), params)


def _scan_tiles(params: Params, plan: ScanPlan, queries: int, scanned: int, sampling: bool) -> None:
    assert plan.sample is not None
    tiles, hits = plan.tiles, 0 if sampling else plan.sample.rank * plan.sample.stride
    per_block = plan.tiles_per_block(scanned, queries, hits, card.describe())
    params.set(tiles_per_block=per_block)
    blocks = ceil_div(queries, tiles.queries) * ceil_div(scanned, tiles.rows * per_block)
    card.launch(tiles.kernel(sampling), blocks, params, tiles.shared_bytes)


def _scan_products(params: Params, points: Array, queries: int, sampling: bool, room: int) -> None:
    directions = params.arrays["directions"][:queries]
    scanner = kernel("scan_products", PRODUCT_THREADS, SAMPLING=int(sampling))
    step = min(max(room // (4 * queries) // 8 * 8, 8), len(points))  # cuBLAS likes aligned rows
    buffer = namespace(points).empty(queries * step, np.float32)
    for part in slices(len(points), step):
        columns = part.stop - part.start
        products = buffer[: queries * columns].reshape(queries, columns)
        card.multiply(directions, points[part], products)
        params.set(products=products, first_column=part.start, columns=columns)
        card.launch(scanner, queries * ceil_div(columns, PRODUCT_THREADS * PRODUCT_LOADS), params)
