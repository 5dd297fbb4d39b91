from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests.strategies import CPU_DTYPES, GPU_DTYPES

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@cache
def why_no_gpu():
    try:
        import cupy

        cupy.zeros(1)
    except (ImportError, RuntimeError) as error:
        return f"needs a GPU: {error}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


class Device(NamedTuple):
    name: str
    put: Callable  # moves a NumPy array there
    dtypes: list


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on both back ends."""
    if request.param == "cpu":
        return Device("cpu", np.asanyarray, CPU_DTYPES)
    import cupy

    return Device("gpu", cupy.asarray, GPU_DTYPES)
