"""Each GPU strategy against the oracle: on the CPU through the emulator, and on a real GPU.

A small imaginary device and a changed tuning table bring small inputs to every path.
"""

from itertools import cycle, islice, product

import numpy as np
import pytest

from dtopk.core.order import NAN_RULES, order_for
from dtopk.core.windows import Windows
from dtopk.gpu import strategy
from dtopk.gpu.program import describe
from dtopk.gpu.recipe import Problem
from dtopk.gpu.strategy import transposing
from dtopk.gpu.tuning import TUNING, Device
from tests import oracle
from tests.strategies import GPU_DTYPES, PATTERNS, make

SMALL_DEVICE = Device(4, threads_per_multiprocessor=1024, shared_bytes=65536, capability=75)
UNBINNED = {"binned_n": 10**9}
SIEVE = UNBINNED | {"sieve_k": 0, "sieve_threads": 64, "whole_n": 0, "whole_share": 2}
IN_PARTS = SIEVE | {"second_launch_bytes": 0}
PRUNED = UNBINNED | {"whole_n": 0, "whole_share": 2, "least_sieve_k": 10**9}
NO_BLOCK = PRUNED | {"sieve_k": 10**9, "block_k": 0, "radix_threads": 128}
SMALL_SORTS = {"sort_threads": 64, "bucket_threads": 64, "few_buckets": 10**9}
SMALL_SORTS |= {"partition_threads": (64, 64), "most_fanout": 64, "draws_per_bucket": 16}
SORTED_IN_PLACE = NO_BLOCK | SMALL_SORTS
LISTED = SORTED_IN_PLACE | {"unsampled_n": 0, "unsampled_elements": 0, "list_threads": 64}
UNSAMPLED = NO_BLOCK | {"listed_share": 2}
SAMPLED = UNSAMPLED | {"unsampled_n": 0, "unsampled_elements": 0, "filter_threads": 64}
TEAM = SAMPLED | {"few_entries": 16}
CUT_TO_K = SMALL_SORTS | {"most_surplus": 1}
DEALT = {"few_entries": 150, "thinned_laps": 0}
BINNED = {"binned_rows": 0, "lookahead_bytes": 1, "binned_share_per_thread": 0}
TREES = {"tree_rows": 0}
STREAMED = {"stream_fill": 0, "stream_n_per_k": 1, "stream_kept_bytes": 512, "stream_threads": 64}
SORT = "radix_select sort_buckets"
SAMPLE_SORT = "draw sort_buckets partition"

# name: (rows, n, k, changes to the tuning, the kernels that this must launch)
CASES = {
    "one lane": (70, 3, 3, {}, "lanes"),
    "short rows": (19, 64, 7, {}, "lanes"),
    "short unaligned rows": (5, 999, 32, {}, "lanes"),
    "trees": (70, 35, 35, TREES | {"tree_batch": 16}, "trees"),
    "shared trees": (35, 140, 20, TREES, "trees"),
    "whole row sorted": (3, 100, 100, {}, "sort_buckets"),
    "binned": (5, 2048, 200, BINNED, "sort_binned"),
    "binned, unaligned": (5, 1023, 300, BINNED, "sort_binned"),
    "binned by three warps": (5, 1301, 40, {"binning_threads": (96,)}, "sort_binned"),
    "no spans": (13, 700, 300, PRUNED, "prune"),
    "fused": (13, 4099, 40, PRUNED, "prune"),
    "fused, large k": (12, 12001, 300, PRUNED, "prune"),
    "split": (2, 9001, 9, {"fused_row_bytes": 0, "fused_rows": 1}, "row_maxima prune"),
    "split, long spans": (1, 150001, 1, {}, "row_maxima prune"),
    "sieve, whole row held": (5, 500, 400, SIEVE, "sieve"),
    "sieve": (5, 3001, 200, SIEVE, "sieve"),
    "sieve in parts": (2, 20011, 400, IN_PARTS, "sift_parts sieve"),
    "unsampled": (5, 1500, 700, UNSAMPLED, f"clear {SORT}"),
    "unsampled team": (1, 6001, 700, UNSAMPLED, f"clear {SORT}"),
    "sampled": (2, 6001, 30, SAMPLED, f"sample filter {SORT}"),
    "large groups": (1, 300_001, 5, SAMPLED, f"sample filter {SORT}"),
    "bracketed": (2, 2001, 400, TEAM, f"sample filter {SORT}"),
    "cut to k": (2, 2001, 320, SAMPLED | CUT_TO_K | {"sigmas": 9}, f"sample filter {SORT}"),
    "everything": (1, 6001, 6001, TEAM | SMALL_SORTS, f"sample filter radix_select {SAMPLE_SORT}"),
    "listed": (3, 2001, 60, LISTED | {"sort_threads": 256}, "draw sort_buckets list_runs"),
    "listed buckets": (2, 6001, 900, LISTED, "draw sort_buckets list_runs radix_select partition"),
    "listed, cut to k": (
        2,
        6001,
        300,
        LISTED | CUT_TO_K,
        "draw sort_buckets list_runs radix_select",
    ),
    "sample sort": (2, 3001, 2000, SORTED_IN_PLACE, SAMPLE_SORT),
    "levels": (1, 6001, 6001, SORTED_IN_PLACE | {"most_fanout": 4}, SAMPLE_SORT),
}


def solve(run, x, k, order, changes=(), transposed=False, device=SMALL_DEVICE, **options):
    """Values, indices, the recipe and the workspace, for a 2-D `x`."""
    order = order_for(x.dtype, **order)
    rows = (order.bits(x).T.copy().T if transposed else order.bits(x).copy())[None]
    problem = Problem(rows.shape, rows.strides, order, k, **options)
    recipe = strategy.choose(problem, device, TUNING._replace(**dict(changes)))
    bits, indices, workspace = run(recipe, rows)
    return order.values(bits[0]), indices[0].astype(np.int64), recipe, workspace


def kernels_of(recipe):
    return " ".join(dict.fromkeys(launch.kernel.function for launch in recipe.launches))


def variety(width, shape, by_magnitude=False):
    """Each pattern once, while the dtypes of this width and the six orders take turns."""
    dtypes = cycle(dtype for dtype in GPU_DTYPES if dtype.itemsize == width)
    if by_magnitude:  # which changes nothing without a sign
        dtypes = (dtype for dtype in dtypes if dtype.kind not in "bu")
    orders = cycle(product([True, False], NAN_RULES))
    for seed, pattern in enumerate([*PATTERNS, "edges", "edges", "edges"]):
        largest, nan = next(orders)
        order = {"largest": largest, "nan": nan, "by_magnitude": by_magnitude}
        yield make(pattern, shape, next(dtypes), seed), order


widths = pytest.mark.parametrize("width", [1, 2, 4, 8])


def check_strategy(run, case, width, by_magnitude=False):
    rows, n, k, changes, kernels = CASES[case]
    for turn, (x, order) in enumerate(variety(width, (rows, n), by_magnitude)):
        expected = oracle.topk(x, k, **order)
        if turn % 3:
            *result, recipe, _ = solve(run, x, k, order, changes, index_bytes=8 if turn % 2 else 4)
            assert kernels_of(recipe) == kernels
            oracle.assert_same(result, expected)
        else:
            result = solve(run, x, k, order, changes, sorted=False)[:2]
            oracle.assert_same(oracle.by_index(result), oracle.by_index(expected))


# These launch the same kernels as other cases do, so one width of theirs is enough for a quick run.
ALIKE = (
    "cut to k",
    "everything",
    "large groups",
    "levels",
    "listed",
    "listed, cut to k",
    "unsampled",
    "shared trees",
    "binned",
    "binned by three warps",
)


@pytest.mark.parametrize(
    ("case", "width"),
    [
        pytest.param(case, width, marks=pytest.mark.slow if case in ALIKE and width != 4 else ())
        for case, width in product(CASES, [1, 2, 4, 8])
    ],
)
def test_strategy(run, case, width):
    check_strategy(run, case, width)


@pytest.mark.parametrize(
    ("case", "width"),
    [
        pytest.param(case, width, marks=() if case in ("split", "sieve") else pytest.mark.slow)
        for case, width in zip(CASES, cycle([8, 2, 4, 1]))
    ],
)
def test_strategy_by_magnitude(run, case, width):
    check_strategy(run, case, width, by_magnitude=True)


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize(
    ("rows", "n", "k", "changes", "kernels"),
    [
        (35, 50, 5, {}, "lanes"),
        (35, 300, 70, TREES, "trees"),
        (70, 333, 19, STREAMED, "stream_columns"),
        (35, 1100, 4, {}, "column_maxima prune"),
        (3, 5000, 4, {}, "column_maxima prune"),
        (70, 700, 40, LISTED | {"band_rows": 64, "list_across": 16}, "draw sort_buckets list_runs"),
        (3, 900, 850, LISTED, f"clear list_runs radix_select {SAMPLE_SORT}"),
    ],
)
def test_strided_rows(run, rows, n, k, changes, kernels, width):
    for x, order in variety(width, (rows, n)):
        *result, recipe, _ = solve(run, x, k, order, changes, transposed=True)
        assert kernels_of(recipe) == kernels
        oracle.assert_same(result, expected := oracle.topk(x, k, **order))
    result = solve(run, x, k, order, changes, transposed=True, sorted=False)[:2]
    oracle.assert_same(oracle.by_index(result), oracle.by_index(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "k", "parts", "width"), [(16, 1, 1, 1), (70, 32, 2, 4), (200, 5, 8, 8), (999, 2, 4, 2)]
)
def test_threads_share_streamed_columns(run, n, k, parts, width):
    changes = STREAMED | {"stream_fill": 10 * parts, "stream_loads": 16 if width < 8 else 4}
    for x, order in variety(width, (40, n), by_magnitude=width == 2):
        *result, recipe, _ = solve(run, x, k, order, changes, transposed=True, index_bytes=4)
        macros = dict(recipe.launches[0].kernel.macros)
        assert (kernels_of(recipe), macros["THREADS"] // macros["ROWS"]) == (
            "stream_columns",
            parts,
        )
        oracle.assert_same(result, oracle.topk(x, k, **order))


@pytest.mark.parametrize("changes", [TREES | {"tree_batch": 8}, STREAMED], ids=["trees", "streams"])
def test_a_result_is_interleaved(run, changes):
    for x, order in islice(variety(4, (3 * 25, 50)), 3):
        *result, recipe, _ = solve(run, x, 21, order, changes, transposed=True, interleaved=25)
        assert recipe.is_interleaved
        result = [a.reshape(3, 21, 25).swapaxes(1, 2).reshape(75, 21) for a in result]
        oracle.assert_same(result, oracle.topk(x, 21, **order))


@pytest.mark.parametrize("case", ["fused", "sieve in parts", "bracketed", "listed buckets"])
def test_positions_of_64_bits(run, case):
    rows, n, k, changes, kernels = CASES[case]
    for x, order in islice(variety(4, (rows, n)), 4):
        *result, recipe, _ = solve(run, x, k, order, changes | {"wide_positions": True})
        assert kernels_of(recipe) == kernels
        assert ("POSITION_BYTES", 8) in recipe.launches[0].kernel.macros
        oracle.assert_same(result, oracle.topk(x, k, **order))


@pytest.mark.parametrize("case", ["sieve", "sieve in parts"])
def test_the_sieve_survives_data_that_misleads_it(run, case):
    rows, n, k, changes, _ = CASES[case]
    rng = np.random.default_rng(0)
    runs_of_equals = rng.standard_normal((rows, n // 8 + 1)).repeat(8, 1)[:, :n]
    hot_spot = rng.random((rows, n)) + (abs(np.arange(n) - n // 3) < k // 2)
    every_scale = 2.0 ** rng.integers(-120, 120, (rows, n)) + rng.integers(0, 3, (rows, n)) * 2**-20
    for x, sigmas in product([runs_of_equals, hot_spot, every_scale], [1, 3]):
        x = x.astype(np.float32)
        result = solve(run, x, k, {}, changes | {"sieve_sigmas": (sigmas,)})[:2]
        oracle.assert_same(result, oracle.topk(x, k))


def tallies(recipe, workspace, kernel="radix_select"):
    """A kernel's params, and the winners and candidates that were listed for each row."""
    params = next(s.params for s in recipe.launches if s.kernel.function == kernel)
    words = workspace[params.tallies :].view(np.uint32)[: params.rows * params.tally_words]
    return params, *words.reshape(params.rows, -1).T[:2]


def bracket_held(recipe, workspace):
    params, certain, candidates = tallies(recipe, workspace)
    return (
        (candidates <= params.capacity) & (certain <= params.k) & (certain + candidates >= params.k)
    )


@pytest.mark.parametrize("k", [10, 900, 5900])
def test_the_bracket_holds_on_any_data(run, k):
    periodic = np.tile(np.arange(375, dtype=np.float32), (2, 16))
    for turn, (x, order) in enumerate([*variety(4, (2, 6000)), (periodic, {})]):
        assert bracket_held(*solve(run, x, k, order, SAMPLED, sorted=bool(turn % 2))[2:]).all()


def test_the_bound_of_a_listing_holds_on_seasonal_data(run):
    n, k, phases = 30_000, 600, np.arange(64)[:, None] / 64
    x = np.sin(2 * np.pi * (3 * np.arange(n) / n + phases)).astype(np.float32)
    *result, recipe, workspace = solve(run, x, k, {}, transposed=True)
    params, _, listed = tallies(recipe, workspace, "list_runs")
    assert ((listed > k) & (listed <= params.capacity)).all()  # a fallback would leave k
    oracle.assert_same(result, oracle.topk(x, k))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("changes", [SAMPLED, TEAM, LISTED], ids=["alone", "team", "listed"])
def test_a_misleading_sample_falls_back_to_the_whole_row(run, changes, is_sorted):
    changes, misses = changes | {"sigmas": 0}, 0
    for x, order in variety(4, (2, 6001)):
        *result, recipe, workspace = solve(run, x, 900, order, changes, sorted=is_sorted)
        # Ahead of a sort, the fallback leaves a list of exactly k.
        misses += (
            tallies(recipe, workspace)[2] == 900 if is_sorted else ~bracket_held(recipe, workspace)
        ).sum()
        expected = oracle.topk(x, 900, **order)
        oracle.assert_same(*(r if is_sorted else oracle.by_index(r) for r in (result, expected)))
    assert misses > 3


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("listed", {"sigmas": -1}),
        ("sample sort", {"bucket_filling": 1.5}),  # more than a block holds
        ("sample sort", {"sort_sigmas": -1}),  # more than a bucket holds, and too few buckets
        ("levels", {"sort_sigmas": 0}),  # more than a bucket of buckets holds
    ],
)
def test_a_sort_survives_samples_that_mislead_it(run, case, changes):
    rows, n, k, usual, _ = CASES[case]
    for x, order in islice(variety(4, (rows, n)), 5):
        oracle.assert_same(solve(run, x, k, order, usual | changes)[:2], oracle.topk(x, k, **order))


def test_a_sample_too_long_for_a_block_is_sorted_by_a_sample_of_its_own(run):
    x = make("ties", (1, 30_000), np.dtype("f4"))
    *result, recipe, _ = solve(run, x, 29_000, {}, SORTED_IN_PLACE)
    assert [launch.kernel.function for launch in recipe.launches].count("draw") == 2
    oracle.assert_same(result, oracle.topk(x, 29_000))


@widths
@pytest.mark.parametrize(
    ("rows", "n", "count", "start", "transposed"),
    [(2, 30000, 128, 0, False), (3, 2000, 200, 777, False), (2, 90, 128, 100, False)],
)
def test_windows(run, rows, n, count, start, transposed, width):
    for (x, order), k in zip(variety(width, (rows, n)), cycle([None, 100]), strict=False):
        options = {"windows": Windows(count, seed=2**63 + 5), "start": start}
        result = solve(run, x, k, order, DEALT, transposed, **options)[:2]
        expected = oracle.approx_topk(x, k, count, seed=2**63 + 5, start=start, **order)
        oracle.assert_same(result, expected)


@pytest.mark.parametrize(
    ("rows", "n", "count", "start", "width", "changes"),
    [(5, 3001, 1300, 0, 4, SIEVE), (5, 400, 300, 777, 8, SIEVE), (2, 20011, 9000, 5, 2, IN_PARTS)],
)
def test_thinned_ranking(run, rows, n, count, start, width, changes):
    windows = Windows(count, seed=2**63 + 5)
    # Its best entries fill the first windows, so that thinning leaves too few.
    crowded = -np.tile(windows.of(start + np.arange(n)), (rows, 1)).astype(f"f{width}")
    for x, order in [*variety(width, (rows, n)), (crowded, {})]:
        *result, recipe, _ = solve(run, x, 200, order, changes, windows=windows, start=start)
        assert kernels_of(recipe).endswith("sieve")
        expected = oracle.approx_topk(x, 200, count, seed=windows.seed, start=start, **order)
        oracle.assert_same(result, expected)


@pytest.mark.parametrize("rows", [3, 37])
def test_windows_of_strided_rows(run, rows):
    test_windows(run, rows, 1000, 130, 5, True, 4)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 70, 130), "u4"), ((1, 1100, 3), "u8"), ((3, 5, 700), "u2"), ((2, 1, 9), "u1")],
)
def test_a_result_is_transposed(run, shape, dtype):
    x = make("bits", shape, np.dtype(dtype))
    turned = run(transposing.recipe_for(shape, x.itemsize, SMALL_DEVICE), x)[0]
    np.testing.assert_array_equal(turned.ravel(), x.transpose(0, 2, 1).ravel())


@pytest.mark.gpu
def test_the_small_device_is_no_larger_than_the_real_one():
    assert all(small <= real for small, real in zip(SMALL_DEVICE, describe(0), strict=True))
