"""The path in plain NumPy, and when it is taken."""

import subprocess
import sys

import pytest

from dtopk.core.order import order_for
from dtopk.cpu import small
from tests import oracle
from tests.strategies import PATTERNS, make


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("k", [1, 7, 100])
def test_tiles_of_any_pattern(monkeypatch, dtype, k):
    monkeypatch.setattr(small, "TILE", 1000)
    for pattern in PATTERNS:
        x = make(pattern, (2, 300, 5), dtype).swapaxes(1, 2)
        order = order_for(x.dtype, largest=False)
        bits, indices = small.select(order.bits(x), k, order, True)
        oracle.assert_same((order.values(bits), indices), oracle.topk(x, k, largest=False))


def test_a_brief_process_loads_numba_only_once_that_would_have_paid():
    script = """
import sys, numpy, dtopk
dtopk.cpu.LOADING_COST = 250_000
x = numpy.arange(100_000, dtype="float32")[::-1].reshape(-1, 10).T
with dtopk.cpu.briefly(x.size):
    for _ in range(3):
        print(dtopk.topk(x, 1).values[0, 0], "numba" in sys.modules)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["99999.0 False", "99999.0 False", "99999.0 True"]
