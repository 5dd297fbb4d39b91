"""Operands in memory beside a lazy array."""

import dask.array as da
import numpy as np
import pytest

import dtopk
from tests import oracle, strategies
from tests.api.drawing import computed


@pytest.mark.parametrize(
    "call",
    [
        lambda x, own: dtopk.topk(x, 3, lengths=own[0]),
        lambda x, own: dtopk.group_topk(x, 3, offsets=own[0], axis=0),
        lambda x, own: dtopk.knn(own, x, 3),
        lambda x, own: dtopk.merge(
            [dtopk.topk(x[:1], 3), (own.astype("f4"), own)], 6, offsets=[0, 4]
        ),
    ],
)
def test_the_caller_may_reuse_a_small_operand_before_computing(call):
    x, own = strategies.make("normal", (4, 4), "f4"), np.array([[1, 2, 3, 4]])
    expected, lazy = call(x, own), call(da.from_array(x, (4, 2)), own)
    own[:] = 0
    oracle.assert_same(computed(lazy), expected)
