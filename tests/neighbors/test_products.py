"""The CPU's two products for many queries: through BLAS, and on x86 in integers."""

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from dtopk.cpu import neighbors, threads
from dtopk.cpu.neighbors import panels, proposals
from dtopk.cpu.neighbors.frames import Frame
from dtopk.cpu.vectors import processor_has
from tests import oracle, strategies
from tests.neighbors import vectors
from tests.neighbors.test_exactness import dtypes, kinds, metrics

needs_avx2 = pytest.mark.skipif(not processor_has("avx2"), reason="needs AVX2")


@pytest.mark.parametrize("in_integers", [False, pytest.param(True, marks=needs_avx2)])
@given(st.data(), kinds, dtypes, metrics, strategies.seeds)
def test_any_tiles_on_any_threads(in_integers, data, kind, dtype, metric, seed):
    count, n, width = (data.draw(st.integers(*ends)) for ends in ((9, 60), (5, 300), (1, 70)))
    queries, base = vectors.make(kind, count, n, width, dtype, seed)
    with (
        pytest.MonkeyPatch.context() as patch,
        dask.config.set({"dtopk.threads": data.draw(st.integers(1, 3))}),
    ):
        patch.setattr(proposals, "processor_has", lambda feature: in_integers)
        patch.setattr(neighbors, "SMALL", 0)
        patch.setattr(neighbors, "TILE_BYTES", data.draw(st.sampled_from([1 << 14, 1 << 20])))
        patch.setattr(threads, "BYTES_PER_THREAD", 1)
        found = dtopk.knn(queries, base, 5, metric=metric)
    oracle.assert_same(found, vectors.nearest(queries, base, 5, metric))


@needs_avx2
@pytest.mark.parametrize("width", [401, proposals.WIDEST_IN_INTEGERS])
@pytest.mark.parametrize("length", [2.0**-120, 2.0**-90, 2.0**-76, 2.0**-60, 1, 2.0**45])
def test_integers_come_near_their_bound_and_stay_within_it(width, length):
    """Every entry but the first is rounded by nearly half a step: down, up, or with its sign."""
    steps = panels.UNIT // width**0.5 - 1 + np.array([0.49, 0.51, 0.49, 0.51])
    units = np.outer(steps * [1, 1, -1, -1] / panels.UNIT, np.ones(width))
    units[:, 0] = np.sqrt(1 - (units[:, 1:] ** 2).sum(1))
    units = np.concatenate([units, np.eye(1, width), -np.eye(1, width)])  # the largest integers
    frame = Frame("ip", np.zeros(width + -width % 16), 1.0)
    proposer = proposals.InIntegers(length * units, frame, neighbors.TILE_BYTES)
    products, _, margins = proposer.tile(proposer.directions(units)[0], slice(0, len(units)))
    errors = abs(products[: len(units)] - length * units @ units.T)
    assert (errors <= margins).all()
    assert length < 1 or (errors > 0.95 * margins).any()


@needs_avx2
@pytest.mark.parametrize(
    ("count", "kind"), [(1, proposals.InIntegers), (16, proposals.ThroughBlas)]
)
def test_many_threads_are_left_to_blas(count, kind):
    _, base = vectors.make("normal", 0, 2000, 64)
    with dask.config.set({"dtopk.threads": count}):
        assert type(proposals.proposer_for(10**5, base, "l2", None, 1 << 20)) is kind


def test_near_copies_whose_squares_underflow():
    """They win by inner product, since the long rows point away and keep the centre at zero."""
    rng = np.random.default_rng(0)
    queries, base = 1 + rng.random((12, 200), np.float32), -np.eye(200, dtype=np.float32)
    copies = 2.0**-85 * (1 + 1e-4 * rng.standard_normal((150, 200))) * (1 + rng.random(200))
    base = np.concatenate([base, base, copies], dtype=np.float32)
    found = dtopk.knn(queries, base, 5, metric="ip")
    oracle.assert_same(found, vectors.nearest(queries, base, 5, "ip"))
