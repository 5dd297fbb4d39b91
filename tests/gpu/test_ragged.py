"""Lengths, masks and segments under each GPU strategy, through the emulator and on a real GPU."""

from itertools import cycle, islice

import numpy as np
import pytest

from dtopk.core.order import order_for
from dtopk.gpu import strategy
from dtopk.gpu.recipe import Limits, Problem, Segments
from dtopk.gpu.tuning import TUNING
from tests import oracle
from tests.gpu.test_kernels import CASES, SMALL_DEVICE, UNSAMPLED, kernels_of, variety

HUGE = np.iinfo(np.int64)


def best_among(x, competes, k, order):
    """For each row of `competes`, the best k of those entries of the same row of `x`, padded."""
    ranked = np.broadcast_to(oracle.ranking(x, **order), competes.shape)
    indices = np.full((len(competes), k), -1)
    for found, positions, allowed in zip(indices, ranked, competes, strict=True):
        winners = positions[allowed[positions]][:k]
        found[: len(winners)] = winners
    values = np.take_along_axis(np.broadcast_to(x, competes.shape), indices, -1)
    padding = oracle.padding_value(x.dtype, order["largest"], order["by_magnitude"])
    values[indices < 0] = np.array(padding).astype(x.dtype)
    return values, indices


def solve(run, x, k, order, changes, transposed, arrays, **options):
    order = order_for(x.dtype, **order)
    rows = (order.bits(x).T.copy().T if transposed else order.bits(x).copy())[None]
    problem = Problem(rows.shape, rows.strides, order, k, **options)
    recipe = strategy.choose(problem, SMALL_DEVICE, TUNING._replace(**changes))
    bits, indices, _ = run(recipe, rows, **arrays)
    return (order.values(bits[0]), indices[0]), kernels_of(recipe)


def assert_same(result, expected, is_sorted):
    np.testing.assert_array_equal(result[1] < 0, expected[1] < 0)  # padding comes last
    oracle.assert_same(*(r if is_sorted else oracle.by_index(r) for r in (result, expected)))


def draw_extents(rng, rows, n, k, dtype):
    """Starts and lengths, some of them absurd, and which entries they let compete."""
    limits = np.iinfo(dtype)
    odd = [0, 1, k - 1, k, k + 1, n, n + 5, -3, limits.max, limits.min]
    starts, lengths = (
        np.where(rng.random(rows) < share, rng.choice(odd, rows), usual).astype(dtype)
        for share, usual in [
            (0.2, rng.integers(0, n // 9 + 2, rows)),
            (0.4, rng.integers(n // 2, n + 1, rows)),
        ]
    )
    ends = starts.astype(object) + lengths.astype(object)
    positions = np.arange(n)
    return (
        starts,
        lengths,
        (positions >= starts[:, None]) & (positions < ends.clip(0, n).astype(int)[:, None]),
    )


def draw_mask(rng, rows, n, k, turn):
    shares = rng.choice([0, k / n / 2, min(2 * k / n, 1), 0.5, 1], (rows, 1))
    mask = rng.random((rows, n)) < shares
    layouts = [mask, np.broadcast_to(mask[0].copy(), mask.shape), mask.T.copy().T]
    return layouts[turn % 3]


def check_limits(
    run, rows, n, k, changes, kernels, width, masked, transposed=False, by_magnitude=False
):
    rng = np.random.default_rng(n)
    for turn, (x, order) in enumerate(variety(width, (rows, n), by_magnitude)):
        starts, lengths, competes = draw_extents(rng, rows, n, k, [np.int32, np.int64][turn % 2])
        arrays = {"starts": starts, "lengths": lengths}
        limits = Limits(starts.itemsize, lengths.itemsize)
        if turn == 4:
            arrays, limits = {"starts": starts}, Limits(starts.itemsize)
            competes = np.arange(n) >= starts[:, None]
        if masked:
            if turn % 4 == 1:
                arrays, limits, competes = {}, Limits(), True
            arrays["where"] = where = draw_mask(rng, rows, n, k, turn)
            limits, competes = limits._replace(where_strides=(0, *where.strides)), competes & where
        options = {"limits": limits, "sorted": turn % 3 > 0}
        result, launched = solve(run, x, k, order, changes, transposed, arrays, **options)
        assert launched.replace("write_binned", "sort_binned") == kernels
        assert_same(result, best_among(x, competes, k, order), options["sorted"])


@pytest.mark.parametrize(
    ("case", "width", "masked"),
    [
        ("short rows", 1, True),
        ("short unaligned rows", 4, False),
        ("binned, unaligned", 4, False),
        ("no spans", 8, True),
        ("fused", 4, True),
        ("fused, large k", 2, False),
        ("split", 2, True),
        ("sieve, whole row held", 8, True),
        ("sieve", 4, False),
        ("sieve", 1, True),
        ("sieve in parts", 4, True),
        ("unsampled team", 2, True),
        ("sampled", 4, False),
        ("bracketed", 4, True),
    ],
)
def test_limits(run, case, width, masked):
    check_limits(run, *CASES[case], width, masked)


@pytest.mark.parametrize(("case", "width"), [("short rows", 1), ("fused", 2), ("sieve", 4)])
def test_limits_by_magnitude(run, case, width):
    check_limits(run, *CASES[case], width, True, by_magnitude=True)


def test_limits_of_strided_rows(run):
    check_limits(run, 35, 1100, 4, {}, "column_maxima prune", 4, True, transposed=True)


@pytest.mark.parametrize(
    ("case", "n", "k"), [("short rows", 64, 20), ("no spans", 30, 300), ("unsampled", 90, 700)]
)
def test_rows_shorter_than_k(run, case, n, k):
    *_, changes, kernels = CASES[case]
    check_limits(run, 9, n, k, changes, kernels, 1 if k < n else 8, True)


SMALL_PIECES = {"segment_n": 150, "piece_threads": 64, "piece_n": 2048}
WARPS, BLOCKS = "short_segments long_segments", "queue_segments long_segments"


def draw_sizes(rng, n):
    """Empty, short and long segments, one of which holds most of the row."""
    sizes = [0, 1, 31, 32, 33, 0, 150, 151, 700, *rng.integers(0, 140, 6)]
    return rng.permutation([*sizes, n - sum(sizes) - 20])


def check_segments(run, k, width, kernels, shuffled, by_magnitude=False):
    rng, n = np.random.default_rng(k), 7000
    changes = SMALL_PIECES | UNSAMPLED | {"piece_n": 2048 if k < 100 else 10**5}
    for turn, (x, order) in enumerate(
        islice(variety(width, (2, n), by_magnitude), 9 if k < 100 else 3)
    ):
        sizes, dtype = draw_sizes(rng, n), [np.int32, np.int64][turn % 2]
        bounds = (7 + np.cumsum([0, *sizes])).astype(dtype)
        groups = np.searchsorted(bounds, np.arange(n), "right").astype(dtype) - 1
        groups = rng.permutation(groups) if shuffled else groups
        arrays = {"segments": groups if shuffled else bounds}
        if turn % 3 == 1:
            arrays["labels"] = labels = (np.arange(n) * 3).astype(dtype)
        segments = Segments(
            len(sizes), bounds.itemsize, shuffled, bounds.itemsize * ("labels" in arrays)
        )
        options = {"segments": segments, "sorted": turn != 2}
        result, launched = solve(run, x, k, order, changes, False, arrays, **options)
        assert launched == f"clear {'list_members ' * shuffled}{kernels}"

        competes = groups == np.arange(len(sizes))[:, None]
        values, indices = map(
            np.concatenate, zip(*(best_among(row, competes, k, order) for row in x), strict=True)
        )
        if "labels" in arrays:
            indices = np.where(indices < 0, indices, labels[indices])
        assert_same(result, (values, indices), options["sorted"])


@pytest.mark.parametrize("shuffled", [False, True], ids=["offsets", "groups"])
@pytest.mark.parametrize(
    ("k", "width", "kernels"),
    [
        (10, 4, WARPS),
        pytest.param(32, 8, WARPS, marks=pytest.mark.slow),
        (70, 4, BLOCKS),
        (2500, 2, "radix_select sort_buckets"),
    ],
)
def test_segments(run, k, width, kernels, shuffled):
    check_segments(run, k, width, kernels, shuffled)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "width", "kernels"), [(10, 1, WARPS), (70, 4, BLOCKS)])
def test_segments_by_magnitude(run, k, width, kernels):
    check_segments(run, k, width, kernels, k > 32, by_magnitude=True)


@pytest.mark.parametrize("k", [10, 70])
def test_no_offsets_make_a_kernel_leave_its_arrays(run, k):
    """The emulator guards the outputs, and compute-sanitizer checks the reads on a GPU."""
    n = 7000
    offsets = np.array([5, 50, *islice(cycle([HUGE.min, HUGE.max, 0, n, -1, 3000]), 60)])
    (x, order), *_ = variety(4, (2, n))
    segments = Segments(len(offsets) - 1, 8, False)
    arrays, changes = {"segments": offsets}, SMALL_PIECES | UNSAMPLED
    (values, indices), _ = solve(run, x, k, order, changes, False, arrays, segments=segments)
    expected = best_among(x, np.broadcast_to(abs(np.arange(n) - 27) < 23, x.shape), k, order)
    if k <= 32:  # a short segment needs no place in the queue, which the others have overfilled
        oracle.assert_same((values[:: segments.per_row], indices[:: segments.per_row]), expected)
    assert values.shape == (2 * segments.per_row, k)
