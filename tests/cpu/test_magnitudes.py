"""Orders by magnitude on every path of the CPU back end, against the oracle."""

import pickle
from itertools import cycle, product

import numpy as np
import pytest

from dtopk import cpu
from dtopk.core.order import NAN_RULES, order_for
from dtopk.core.windows import Windows
from dtopk.cpu import ragged
from tests import oracle
from tests.strategies import CPU_DTYPES, PATTERNS, make

DTYPES = [dtype for dtype in CPU_DTYPES if dtype.kind != "M"]
OPTIONS = [
    {"largest": largest, "nan": nan, "by_magnitude": True}
    for largest, nan in product([True, False], NAN_RULES)
]
slow = pytest.mark.slow  # since each path compiles anew for each width


@pytest.fixture(params=[0, 4, *(pytest.param(width, marks=slow) for width in (1, 2, 8))])
def width(request, monkeypatch):
    """Of the compiled kernels, or 0 for every width in plain NumPy."""
    monkeypatch.setattr(cpu, "SMALL", 0 if request.param else 1 << 30)
    return request.param


def samples(width, shape):
    dtypes = [d for d in DTYPES if not width or (d.itemsize == width and d.kind not in "bu")]
    for seed, ((dtype, options), pattern) in enumerate(
        zip(product(dtypes, OPTIONS), cycle([*PATTERNS, "edges", "edges", "edges"]))
    ):
        x, order = make(pattern, shape, dtype, seed), order_for(dtype, **options)
        yield x, order.bits(x)[None], order, options


def check(found, order, expected):
    bits, indices = (array.reshape(expected[1].shape) for array in found)
    oracle.assert_same((order.values(bits), indices), expected)


def test_opposites_tie_and_the_least_integer_is_the_greatest():
    x, order = np.int8([3, -128, -3, 127, 3, 0]), order_for(np.dtype("i1"), by_magnitude=True)
    bits, indices = cpu.select(order.bits(x)[None, None], 5, order, True)
    assert order.values(bits).tolist() == [[[-128, 127, 3, -3, 3]]]
    assert indices.tolist() == [[[1, 3, 0, 2, 4]]]
    assert pickle.loads(pickle.dumps(order)) is order


def test_dates_have_no_magnitude():
    with pytest.raises(TypeError, match="by_magnitude needs numbers or durations"):
        order_for(np.dtype("M8[D]"), by_magnitude=True)


@pytest.mark.parametrize("by_magnitude", [False, True])
def test_the_worst_value_has_the_least_key(by_magnitude):
    for dtype, options in product(DTYPES, OPTIONS):
        order = order_for(dtype, **options | {"by_magnitude": by_magnitude})
        assert order.keys(np.array([order.worst], order.unsigned)) == order.floor
        assert order.keys(order.bits(make("edges", (200,), dtype))).min() >= order.floor


@pytest.mark.parametrize(
    ("shape", "k", "layout"),
    [
        ((2, 90), 90, "C"),
        ((2, 1003), 200, "C"),
        ((2, 5001), 20, "C"),
        ((1, 5001), 600, "C"),
        pytest.param((17, 130), 8, "C", marks=slow),
        pytest.param((19, 700), 10, "F", marks=slow),
    ],
)
def test_rows(width, shape, k, layout):
    for x, rows, order, options in samples(width, shape):
        found = cpu.select(np.asarray(rows[0], order=layout)[None], k, order, True)
        check(found, order, oracle.topk(x, k, **options))


@slow
@pytest.mark.parametrize(("shape", "k"), [((17, 130), 8), ((3, 3000), 40)])
def test_rows_that_are_not_full(width, shape, k):
    rng = np.random.default_rng(0)
    for x, rows, order, options in samples(width, shape):
        where = rng.random(shape) < rng.random((len(x), 1)) ** 4
        found = ragged.select_within(rows, k, order, True, None, None, where[None])
        check(found, order, oracle.topk_among(x, where, k, **options))


@slow
@pytest.mark.parametrize("arrange", [np.sort, np.asarray], ids=["consecutive", "shuffled"])
def test_groups(width, arrange):
    groups = arrange(np.random.default_rng(0).geometric(0.5, 900) - 1)
    for x, rows, order, options in samples(width, (2, 900)):
        found = ragged.select_groups(rows, 5, order, True, groups, 12)
        check(found, order, oracle.group_topk(x, 5, groups, 12, **options))


@slow
@pytest.mark.parametrize("k", [None, 10, 100])
def test_windows(width, k):
    for x, rows, order, options in samples(width, (2, 1000)):
        found = cpu.select_windows(rows, k, order, Windows(128, 7), 3)
        check(found, order, oracle.approx_topk(x, k, 128, seed=7, start=3, **options))
