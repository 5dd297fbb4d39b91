"""What the choice of strategy promises for every card, checked without one."""

import re
import struct

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dtopk.gpu import nvrtc, strategy
from dtopk.gpu.params import KernelParams
from dtopk.gpu.recipe import Problem
from dtopk.gpu.tuning import Device
from dtopk.order import order_for
from dtopk.windows import Windows

CARDS = {
    "sm_75": Device(40, 1024, 64 * 1024, 75),
    "sm_80": Device(108, 2048, 163 * 1024, 80),
    "sm_86": Device(82, 1536, 99 * 1024, 86),
    "sm_90": Device(132, 2048, 227 * 1024, 90),
    "sm_100": Device(148, 2048, 227 * 1024, 100),
    "sm_120": Device(170, 1536, 99 * 1024, 120),
}
# Between them these launch every kernel: (batch, n, k, strided, windows).
PROBLEMS = [
    (10**6, 200, 8, False, None),
    (10**5, 4000, 8, False, None),
    (2, 10**5, 50, False, None),
    (5000, 3000, 10, True, None),
    (1, 10**5, 10**4, False, None),
    (1, 2**33, 10**7, False, None),
    (1, 2**24, 100, False, 4096),
]


def recipe_for(card, dtype, batch, n, k, strided, windows):
    order = order_for(np.dtype(dtype))
    size = order.dtype.itemsize
    strides = (0, size, batch * size) if strided else (0, n * size, size)
    problem = Problem((1, batch, n), strides, order, k, windows=windows and Windows(windows, 0))
    return strategy.choose(problem, CARDS[card])


def static_shared_bytes(cubin, name):
    """The size of a kernel's shared section, from the section headers of its ELF file."""
    (table,), (size, count, names) = (
        struct.unpack_from("Q", cubin, 40),
        struct.unpack_from("3H", cubin, 58),
    )
    sections = [struct.unpack_from("2I4Q", cubin, table + i * size) for i in range(count)]
    wanted, start = f".nv.shared.{name}\0".encode(), sections[names][4]
    return sum(s[5] for s in sections if cubin.startswith(wanted, start + s[0]))


@pytest.mark.parametrize(
    ("card", "dtype"),
    [("sm_75", "f8"), ("sm_80", "f2"), ("sm_86", "i1"), ("sm_90", "f4"), ("sm_120", "f8")],
)
def test_every_kernel_compiles_and_fits_shared_memory(card, dtype):
    core = pytest.importorskip("cuda.core", reason="needs NVRTC, from the dev extra")
    launches = {
        launch.kernel: launch
        for problem in PROBLEMS
        for launch in recipe_for(card, dtype, *problem).launches
    }
    assert {kernel.name for kernel in launches} == {p.stem for p in nvrtc.DIRECTORY.glob("*.cu")}
    options = core.ProgramOptions(
        arch=card, std="c++17", device_int128=True, include_path=str(nvrtc.DIRECTORY)
    )
    for kernel, launch in launches.items():
        cubin = bytes(core.Program(nvrtc.source_of(kernel), "c++", options).compile("cubin").code)
        needed = static_shared_bytes(cubin, kernel.name) + launch.shared_bytes
        assert needed <= CARDS[card].shared_bytes, kernel


def sizes(bits):
    return st.floats(0, bits).map(lambda exponent: int(2**exponent))


@given(st.data(), st.sampled_from(list(CARDS)), st.sampled_from(["u1", "f2", "f4", "f8"]))
@settings(max_examples=1500)
def test_any_problem_gets_launches_that_its_card_can_run(data, card, dtype):
    n = data.draw(sizes(34))
    batch, k = data.draw(sizes(35 - n.bit_length())), min(data.draw(sizes(n.bit_length())), n)
    windows = data.draw(st.sampled_from([None, None, max(k, 128), 20 * k]))
    assume(batch * k < 2**34)  # a larger result fits on no card
    assume(not windows or windows < n)  # or the call is an exact one
    recipe = recipe_for(card, dtype, batch, n, k, data.draw(st.booleans()), windows)
    for launch in recipe.launches:
        assert (
            0 < launch.blocks <= (CARDS[card].multiprocessors if launch.cooperative else 2**31 - 1)
        )
        assert launch.threads in (32, 64, 128, 256, 512, 1024)
        assert launch.shared_bytes <= CARDS[card].shared_bytes

    size = np.dtype(dtype).itemsize
    if batch * n * size >= 2**29 and not windows:
        assert recipe.workspace_bytes <= 0.05 * batch * n * size + 4 * batch * k * (size + 8)


def test_python_and_cuda_agree_on_the_job():
    text = (nvrtc.DIRECTORY / "params.cuh").read_text()
    body = text[text.index("*labels;") : text.index("template <class T> __device__ T*")]
    assert re.findall(r"(\w+)[,;]", body) == ["labels", *KernelParams._fields]
