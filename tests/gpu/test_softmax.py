"""Log-probabilities under each GPU strategy, through the emulator and on a real GPU."""

import numpy as np
import pytest

from dtopk.core import softmax
from dtopk.core.order import order_for
from dtopk.gpu import strategy
from dtopk.gpu.recipe import Problem
from dtopk.gpu.tuning import TUNING
from tests import oracle
from tests.gpu.test_kernels import SMALL_DEVICE, UNBINNED, kernels_of
from tests.strategies import FLOATS, logits

HALF, BRAIN, SINGLE, DOUBLE = FLOATS
SPLIT, UNPRUNED = {"fused_row_bytes": 0, "fused_rows": 1}, {"softmax_k": 0}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "layout", "changes", "kernels"),
    [
        ((5, 9001), 40, BRAIN, "C", {}, "prune"),
        ((19, 77), 7, HALF, "C", {}, "lanes sum_exponentials"),
        slow((5, 9001), 40, SINGLE, "C", {}, "prune"),
        slow((2, 9001), 9, DOUBLE, "C", SPLIT, "row_maxima prune"),
        slow((1, 150001), 1, SINGLE, "C", {}, "row_maxima prune"),
        slow((70, 3), 3, SINGLE, "C", {}, "lanes sum_exponentials"),
        slow((35, 1100), 4, SINGLE, "F", {}, "column_maxima prune sum_exponentials"),
        slow((5, 3001), 400, BRAIN, "C", UNPRUNED | UNBINNED, "sieve sum_exponentials"),
        slow((5, 3001), 400, BRAIN, "C", UNPRUNED, "sort_binned sum_exponentials"),
    ],
)
def test_logprobs(run, shape, k, dtype, layout, changes, kernels):
    order = order_for(dtype)
    for x, temperature in logits(shape, dtype):
        rows = order.bits(x).copy() if layout == "C" else order.bits(x).T.copy().T
        problem = Problem((1, *shape), (0, *rows.strides), order, k, temperature=temperature)
        recipe = strategy.choose(problem, SMALL_DEVICE, TUNING._replace(**changes))
        assert kernels_of(recipe) == f"{kernels} normalise"
        logprobs, sums = np.ones((len(x), k), softmax.result_dtype(dtype)), np.ones(len(x))
        (bits,), (indices,), _ = run(recipe, rows[None], logprobs=logprobs, sums=sums)
        expected = oracle.topk_logprobs(x, k, temperature=temperature)
        for values in logprobs, softmax.logprobs(bits, sums, order, temperature):
            oracle.assert_logprobs((values, indices), expected, dtype)
