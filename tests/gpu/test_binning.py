"""Rows in registers: clusters of blocks, and data that takes several rounds of bins."""

import numpy as np
import pytest

from dtopk.core.order import order_for
from dtopk.gpu import strategy
from dtopk.gpu.program import describe
from dtopk.gpu.recipe import Limits, Problem
from dtopk.gpu.tuning import TUNING
from tests import oracle
from tests.gpu.conftest import run_on_gpu
from tests.gpu.test_kernels import BINNED, SMALL_DEVICE, kernels_of, solve, variety
from tests.gpu.test_ragged import assert_same, best_among, draw_extents

CLUSTERS = {"cluster_n": 0, "cluster_elements": 10**9, "cluster_threads": (64,)}


@pytest.fixture
def with_clusters(run):
    if run is run_on_gpu and describe(0).capability < 90:
        pytest.skip("needs a GPU with clusters")
    return SMALL_DEVICE._replace(capability=90)


@pytest.mark.parametrize(
    ("n", "k", "width", "members"),
    [
        (16383, 700, 4, 8),  # the rows that start unaligned do not fit with their slots
        (1999, 1999, 2, 2),
        (2001, 20, 8, 4),
        pytest.param(9001, 5000, 1, 8, marks=pytest.mark.slow),
    ],
)
def test_a_cluster_shares_a_row(run, with_clusters, n, k, width, members):
    for x, order in variety(width, (3, n), by_magnitude=width == 2):
        *result, recipe, _ = solve(run, x, k, order, CLUSTERS, device=with_clusters, sorted=False)
        assert (kernels_of(recipe), recipe.launches[0].blocks) == ("write_binned", 3 * members)
        assert_same(result, oracle.topk(x, k, **order), is_sorted=False)


def test_a_cluster_takes_rows_of_any_length(run, with_clusters):
    rng, rows, n, k = np.random.default_rng(0), 6, 4000, 300
    for x, named in variety(4, (rows, n)):
        starts, lengths, competes = draw_extents(rng, rows, n, k, np.int32)
        order = order_for(x.dtype, **named)
        bits = order.bits(x).copy()[None]
        problem = Problem(bits.shape, bits.strides, order, k, sorted=False, limits=Limits(4, 4))
        recipe = strategy.choose(problem, with_clusters, TUNING._replace(**CLUSTERS))
        assert recipe.launches[0].blocks == 4 * rows
        found, indices, _ = run(recipe, bits, starts=starts, lengths=lengths)
        result = order.values(found[0]), indices[0]
        assert_same(result, best_among(x, competes, k, named), is_sorted=False)


def hard_rows(n, k):
    rng, places = np.random.default_rng(0), np.arange(n)
    yield places % (n // k) == 0  # every group of keys has a winner
    yield 2.0 ** rng.integers(-120, 120, n) * (1 + rng.integers(0, 3, n) * 2**-20)
    yield np.where(places == 7, 1e30, 1 + rng.integers(0, 50, n) * 2**-23)  # all share one bin
    yield np.where(rng.random(n) < k / n / 2, rng.random(n), np.nan)  # the least key wins too
    yield np.where(rng.random(n) < k / n / 2, rng.random(n), -np.inf)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_data_that_one_round_does_not_settle(run, is_sorted):
    check_hard_rows(run, 2048, 200, BINNED, SMALL_DEVICE, is_sorted)


def test_the_same_in_a_cluster(run, with_clusters):
    check_hard_rows(run, 16383, 700, CLUSTERS, with_clusters, is_sorted=False)


def check_hard_rows(run, n, k, changes, device, is_sorted):
    x = np.array(list(hard_rows(n, k)), np.float32)
    *result, recipe, _ = solve(run, x, k, {}, changes, device=device, sorted=is_sorted)
    assert kernels_of(recipe).endswith("binned")
    assert_same(result, oracle.topk(x, k), is_sorted)
