"""Sizes that only a real GPU reaches, with the real tuning table."""

import numpy as np
import pytest

import dtopk
from dtopk.core.order import NAN_RULES
from tests import oracle
from tests.strategies import GPU_DTYPES, PATTERNS, make

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    import cupy

    if cupy.cuda.Device().mem_info[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize(("dtype", "n"), [("uint8", 2**32 + 1001), ("float32", 2**31 + 1001)])
def test_a_row_past_2_to_the_31(cupy, dtype, n):
    x = cupy.zeros(n, dtype)
    places = [n - 1, 2**31 + 5, 7, 2**31 - 1]
    for value, place in zip([9, 8, 8, 3], places, strict=True):
        x[place : place + 1] = value
    planted = [n - 1, 7, 2**31 + 5, 2**31 - 1]
    for k in (1, 6, 5000):
        values, indices = dtopk.topk(x, k)
        assert indices.tolist() == [*planted, *(i for i in range(k) if i != 7)][:k]
        assert values.tolist() == [9, 8, 8, 3, *[0] * k][:k]
    assert dtopk.approx_topk(x, 4, recall_target=0.9999).indices.tolist() == planted


@pytest.mark.parametrize("n", [128, 8192, 2**24])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_array_past_2_to_the_31(cupy, n, axis):
    batch = 2**32 // n + 3
    x = cupy.zeros((batch, n) if axis else (n, batch), "int8")
    row = cupy.arange(batch)
    best = 1 + row * 7919 % (n - 1)
    x[(row, best) if axis else (best, row)] = 5
    first, second = cupy.moveaxis(dtopk.topk(x, 2, axis).indices, axis, 0)
    assert (first == best).all()
    assert (second == 0).all()


@pytest.mark.parametrize("pattern", ["normal", "ties", "ascending", "half-nan"])
@pytest.mark.parametrize(
    ("shape", "counts", "dtype"),
    [
        ((1, 3_000_001), [1, 100, 2049, 7000, 200_000, 3_000_001], "float32"),
        ((3, 500_003), [50, 2048, 250_000], "float64"),
        ((500, 6001), [10, 600, 3000], "float16"),
        ((40, 70_001), [64, 5000], "int8"),
        ((7, 131_071), [3, 2048, 100_000], "float32"),
        ((300, 16_384), [2048, 5400], "float32"),
    ],
)
def test_large_inputs(cupy, pattern, shape, counts, dtype):
    x = make(pattern, shape, dtype)
    values, indices = oracle.topk(x, max(counts))
    for k in counts:
        expected = values[:, :k], indices[:, :k]
        oracle.assert_same(dtopk.topk(cupy.asarray(x), k), expected)
        transposed = dtopk.topk(cupy.asarray(np.ascontiguousarray(x.T)), k, axis=0)
        oracle.assert_same([array.T for array in transposed], expected)
        unsorted = dtopk.topk(cupy.asarray(x), k, sorted=False)
        oracle.assert_same(oracle.by_index(unsorted), oracle.by_index(expected))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_shape(cupy, seed):
    rng = np.random.default_rng(seed)
    n = int(2 ** rng.uniform(2, 22))
    batch, k = max(2**22 // n - seed, 1), max(int(n * 2 ** -rng.uniform(0, min(np.log2(n), 9))), 1)
    x = make(rng.choice(PATTERNS), (batch, n), GPU_DTYPES[rng.integers(len(GPU_DTYPES))], seed)
    order = {"largest": bool(seed % 3), "nan": NAN_RULES[seed // 3 % 3]}
    expected = oracle.topk(x, k, **order)
    oracle.assert_same(dtopk.topk(cupy.asarray(x), k, **order), expected)
    transposed = dtopk.topk(cupy.asarray(np.ascontiguousarray(x.T)), k, axis=0, **order)
    oracle.assert_same([array.T for array in transposed], expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize(("shape", "axis"), [((700, 3001), 0), ((5, 900, 30, 21), -3)])
def test_a_large_result_of_a_tensor_is_contiguous(shape, axis, dtype):
    torch = pytest.importorskip("torch")
    x = make("normal", shape, dtype)
    result = dtopk.topk(torch.as_tensor(x).cuda(), 600, axis)
    assert all(a.is_contiguous() for a in result)
    oracle.assert_same([a.cpu().numpy() for a in result], oracle.topk(x, 600, axis))
