"""Each GPU strategy against the oracle: on the CPU through the emulator, and on a real GPU.

A small imaginary device and a changed tuning table bring small inputs to every path.
"""

import shutil
from itertools import cycle, product

import numpy as np
import pytest

from dtopk.gpu import strategy
from dtopk.gpu.program import Program, describe
from dtopk.gpu.recipe import Problem
from dtopk.gpu.tuning import TUNING, Device
from dtopk.order import NAN_RULES, order_for
from dtopk.windows import Windows
from tests import oracle
from tests.emulator import Emulator
from tests.strategies import GPU_DTYPES, PATTERNS, make

SMALL_DEVICE = Device(4, threads_per_multiprocessor=1024, shared_bytes=65536, capability=75)
UNSAMPLED = {"block_k": 0, "radix_threads": 128}
SAMPLED = UNSAMPLED | {"unsampled_n": 0, "unsampled_elements": 0, "filter_threads": 64}
TEAM = SAMPLED | {"few_entries": 16}
SORT = "radix_select sort_runs"

# name: (rows, n, k, changes to the tuning, the kernels that this must launch)
CASES = {
    "one lane": (70, 3, 3, {}, "short_rows"),
    "short rows": (19, 64, 7, {}, "short_rows"),
    "short unaligned rows": (5, 999, 32, {}, "short_rows"),
    "whole row sorted": (3, 100, 100, {}, "prune"),
    "no windows": (13, 700, 300, {}, "prune"),
    "fused": (13, 4099, 40, {}, "prune"),
    "fused, large k": (12, 12001, 300, {}, "prune"),
    "split": (2, 9001, 9, {"fused_row_bytes": 0, "fused_rows": 1}, "row_maxima prune"),
    "split, long windows": (1, 150001, 1, {}, "row_maxima prune"),
    "unsampled": (5, 1500, 700, UNSAMPLED, f"clear {SORT}"),
    "unsampled team": (1, 6001, 700, UNSAMPLED, f"clear {SORT}"),
    "sampled": (2, 6001, 30, SAMPLED, f"sample filter {SORT}"),
    "large groups": (1, 300_001, 5, SAMPLED, f"sample filter {SORT}"),
    "bracketed": (2, 6001, 900, TEAM, f"sample filter {SORT}"),
    "everything": (1, 6001, 6001, TEAM | {"sort_run_bytes": 8192}, None),
    "merged runs": (2, 700, 333, UNSAMPLED | {"sort_run_bytes": 256}, None),
}


@pytest.fixture(scope="module", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request, tmp_path_factory):
    """A function from a recipe and rows, a view of a contiguous array, to the results."""
    if request.param == "gpu":
        return run_on_gpu
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    cache = getattr(request.config, "cache", None)
    return Emulator(cache.mkdir("emulator") if cache else tmp_path_factory.mktemp("emulator")).run


def run_on_gpu(recipe, rows):
    import cupy

    store = rows.base
    memory = cupy.asarray(store.reshape(-1).view(np.uint8)).data
    x = memory + (rows.ctypes.data - store.ctypes.data)
    params = recipe.launches[0].params
    shape = (*rows.shape[:2], params.k)
    bits, indices = cupy.full(shape, 85, rows.dtype), cupy.full(shape, 85, f"i{params.index_bytes}")
    workspace = cupy.full(recipe.workspace_bytes, 0xA5, np.uint8)
    Program(recipe, 0)(x.ptr, bits.data.ptr, indices.data.ptr, workspace.data.ptr)
    return bits.get(), indices.get(), workspace.get()


def solve(run, x, k, order, changes=(), transposed=False, **options):
    """Values, indices, the recipe and the workspace, for a 2-D `x`."""
    order = order_for(x.dtype, **order)
    rows = (order.bits(x).T.copy().T if transposed else order.bits(x).copy())[None]
    problem = Problem(rows.shape, rows.strides, order, k, **options)
    recipe = strategy.choose(problem, SMALL_DEVICE, TUNING._replace(**dict(changes)))
    bits, indices, workspace = run(recipe, rows)
    return order.values(bits[0]), indices[0].astype(np.int64), recipe, workspace


def kernels_of(recipe):
    return " ".join(launch.kernel.name for launch in recipe.launches)


def variety(width, shape):
    """Each pattern once, while the dtypes of this width and the six orders take turns."""
    dtypes = cycle(dtype for dtype in GPU_DTYPES if dtype.itemsize == width)
    orders = cycle(product([True, False], NAN_RULES))
    for seed, pattern in enumerate([*PATTERNS, "edges", "edges", "edges"]):
        largest, nan = next(orders)
        yield make(pattern, shape, next(dtypes), seed), {"largest": largest, "nan": nan}


widths = pytest.mark.parametrize("width", [1, 2, 4, 8])


@widths
@pytest.mark.parametrize("case", CASES)
def test_strategy(run, case, width):
    rows, n, k, changes, kernels = CASES[case]
    for turn, (x, order) in enumerate(variety(width, (rows, n))):
        expected = oracle.topk(x, k, **order)
        if turn % 3:
            *result, recipe, _ = solve(run, x, k, order, changes, index_bytes=8 if turn % 2 else 4)
            assert kernels in (None, kernels_of(recipe))
            oracle.assert_same(result, expected)
        else:
            result = solve(run, x, k, order, changes, sorted=False)[:2]
            oracle.assert_same(oracle.by_index(result), oracle.by_index(expected))


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize(
    ("rows", "n", "k", "changes", "kernels"),
    [
        (35, 50, 5, {}, "short_rows"),
        (35, 1100, 4, {}, "column_maxima prune"),
        (3, 5000, 4, {}, "column_maxima prune"),
        (3, 3000, 400, SAMPLED, f"sample filter {SORT}"),
    ],
)
def test_strided_rows(run, rows, n, k, changes, kernels, width):
    for x, order in variety(width, (rows, n)):
        *result, recipe, _ = solve(run, x, k, order, changes, transposed=True)
        assert kernels_of(recipe) == kernels
        oracle.assert_same(result, oracle.topk(x, k, **order))


def bracket_held(recipe, workspace):
    params = next(
        launch.params for launch in recipe.launches if launch.kernel.name == "radix_select"
    )
    tallies = workspace[params.tallies :].view(np.uint32)[: params.rows * params.tally_words]
    certain, candidates = tallies.reshape(params.rows, -1).T[:2]
    return (
        (candidates <= params.capacity) & (certain <= params.k) & (certain + candidates >= params.k)
    )


@pytest.mark.parametrize("k", [10, 900, 5900])
def test_the_bracket_holds_on_any_data(run, k):
    periodic = np.tile(np.arange(375, dtype=np.float32), (2, 16))
    for x, order in [*variety(4, (2, 6000)), (periodic, {})]:
        assert bracket_held(*solve(run, x, k, order, SAMPLED)[2:]).all()


@pytest.mark.parametrize("changes", [SAMPLED, TEAM], ids=["alone", "team"])
def test_a_misleading_sample_falls_back_to_the_whole_row(run, changes):
    misses = 0
    for x, order in variety(4, (2, 6001)):
        *result, recipe, workspace = solve(run, x, 900, order, changes | {"sigmas": 0})
        misses += (~bracket_held(recipe, workspace)).sum()
        oracle.assert_same(result, oracle.topk(x, 900, **order))
    assert misses > 3


@widths
@pytest.mark.parametrize(
    ("rows", "n", "count", "start", "transposed"),
    [(2, 30000, 128, 0, False), (3, 2000, 200, 777, False), (2, 90, 128, 100, False)],
)
def test_windows(run, rows, n, count, start, transposed, width):
    for (x, order), k in zip(variety(width, (rows, n)), cycle([None, 100]), strict=False):
        options = {"windows": Windows(count, seed=2**63 + 5), "start": start}
        result = solve(run, x, k, order, {"few_entries": 150}, transposed, **options)[:2]
        expected = oracle.approx_topk(x, k, count, seed=2**63 + 5, start=start, **order)
        oracle.assert_same(result, expected)


@pytest.mark.parametrize("rows", [3, 37])
def test_windows_of_strided_rows(run, rows):
    test_windows(run, rows, 1000, 130, 5, True, 4)


@pytest.mark.gpu
def test_the_small_device_is_no_larger_than_the_real_one():
    assert all(small <= real for small, real in zip(SMALL_DEVICE, describe(0), strict=True))
