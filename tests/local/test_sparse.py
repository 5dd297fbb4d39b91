"""Sparse matrices whose indices are out of order, as SciPy's products give them."""

import numpy as np
import pytest
import scipy.sparse

import dtopk
from dtopk import cpu
from tests import oracle


def shuffled(entries, rng, width=60):
    """Rows of any length, with stored entries drawn from `entries`."""
    rows = [rng.permutation(width)[:n] for n in rng.integers(0, width, 200)]
    indices, bounds = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    return scipy.sparse.csr_array(
        (rng.choice(entries, len(indices)), indices, bounds), (200, width)
    )


@pytest.fixture(autouse=True)
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(cpu, "SMALL", 0)


@pytest.mark.parametrize(
    "entries",
    [np.arange(400.0), np.array([0.0, -0.0, np.nan, np.inf, -np.inf]), np.array([2.0])],
    ids=["few ties", "special", "all equal"],
)
@pytest.mark.parametrize("k", [0, 1, 7, 70])
@pytest.mark.parametrize("axis", [0, 1])
def test_ties_go_to_the_lower_index_and_nothing_is_sorted(entries, k, axis, monkeypatch):
    matrix = shuffled(entries, np.random.default_rng(k))
    ordered = matrix.sorted_indices()
    monkeypatch.setattr(type(matrix), "sum_duplicates", None)
    for options in {}, {"largest": False}, {"nan": "largest"}, {"nan": "total"}:
        expected = dtopk.topk(ordered, k, axis, **options)
        oracle.assert_same(dtopk.topk(matrix, k, axis, **options), expected)
        oracle.assert_same([a.T for a in dtopk.topk(matrix.T, k, 1 - axis, **options)], expected)


def test_duplicates_are_still_summed():
    matrix = scipy.sparse.csr_array(([2.0, 3.0, 2.0, 1.0], [4, 1, 4, 4], [0, 3, 4]), (2, 5))
    values, indices = dtopk.topk(matrix, 1)
    assert (values.tolist(), indices.tolist()) == ([[4], [1]], [[4], [4]])
