import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, wraps
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

from tests.emulator import Emulator
from tests.strategies import CPU_DTYPES, GPU_DTYPES

# Asks for this many cases of each property test, from fresh seeds.
LONG_CASES = int(os.environ.get("DTOPK_TEST_CASES", 0))
ROUND_CASES = 250  # a long run goes in rounds, which cores can share and no timeout cuts short

# JAX would otherwise take most of the GPU's memory away from the other tests.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long",
    settings.get_profile("seeded"),
    derandomize=False,
    max_examples=min(LONG_CASES, ROUND_CASES) or ROUND_CASES,
    print_blob=True,
)
settings.load_profile("long" if LONG_CASES else "seeded")


def pytest_generate_tests(metafunc):
    if LONG_CASES and is_hypothesis_test(metafunc.function):
        metafunc.parametrize("counted_round", range(-(-LONG_CASES // ROUND_CASES)), indirect=True)


@pytest.fixture(autouse=True)
def counted_round(request):
    """In a long run, counts the cases of a property test that ran to their end."""
    if not hasattr(request, "param"):
        yield
        return
    handle, passed = request.function.hypothesis, 0
    test = handle.inner_test

    @wraps(test)
    def counting(*arguments, **named):
        nonlocal passed
        test(*arguments, **named)
        passed += 1

    handle.inner_test = counting
    yield
    handle.inner_test = test
    device = "GPU" if request.node.get_closest_marker("gpu") else "CPU"
    request.node.user_properties.append(("cases", {device: passed}))


def pytest_terminal_summary(terminalreporter):
    if not LONG_CASES:
        return
    passed = {report.nodeid for report in terminalreporter.getreports("passed")}
    cases = Counter()
    for report in terminalreporter.getreports(""):
        if report.when == "teardown" and report.nodeid in passed:
            cases.update(dict(report.user_properties).get("cases", {}))
    for device, count in sorted(cases.items()):
        terminalreporter.write_line(f"{count:,} random cases passed on the {device}")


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


@pytest.fixture(scope="session")
def stall():
    """Keeps CuPy's current stream busy for about a second."""
    import cupy

    kernel = cupy.RawKernel(
        'extern "C" __global__ void stall() { for (int i = 0; i < 1000; ++i) __nanosleep(1e6); }',
        "stall",
    )
    kernel.compile()
    return lambda: kernel((1,), (1,), ())


@pytest.fixture(scope="session")
def launches_block(stall):
    """Whether every launch waits for its kernel, so that a test cannot tell if dtopk waits.

    `CUDA_LAUNCH_BLOCKING=1` has that effect, and a sanitizer may have it too.
    """
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        began = time.monotonic()
        stall()
        has_waited = stream.done and time.monotonic() - began > 0.1
        stream.synchronize()
    return has_waited


@pytest.fixture(scope="session")
def emulator(request, tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    cache = getattr(request.config, "cache", None)
    return Emulator(cache.mkdir("emulator") if cache else tmp_path_factory.mktemp("emulator"))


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
