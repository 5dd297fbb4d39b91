"""The CPU's sums of exponentials, in NumPy and compiled, in tiles and on threads."""

import dask
import numpy as np
import pytest

from dtopk.core import softmax
from dtopk.core.order import order_for
from dtopk.cpu import softmax as on_cpu
from dtopk.cpu import threads
from tests import oracle
from tests.strategies import FLOATS, logits


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "layout"), [((3, 50), "C"), ((1, 20011), "C"), ((9, 1003), "C"), ((5, 2500), "F")]
)
def test_logprobs(shape, layout, dtype, monkeypatch):
    monkeypatch.setattr(on_cpu, "TILE_BYTES", 10_000)
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 5000)
    order = order_for(dtype)
    for x, temperature in logits(shape, dtype):
        rows = np.asarray(order.bits(x), order=layout)[None]
        with dask.config.set({"dtopk.threads": 2}):
            (bits,), (indices,), (sums,) = on_cpu.select_and_sum(rows, 30, order, temperature)
        found = softmax.logprobs(bits, sums, order, temperature), indices
        oracle.assert_logprobs(found, oracle.topk_logprobs(x, 30, -1, temperature), dtype)
