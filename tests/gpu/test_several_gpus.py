"""Every path that names a device, on a stand-in machine whose two cards differ.

Most tests work on GPU 1, as one rank of a training job does, and must leave GPU 0 untouched.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest

import dtopk
from dtopk import cuda_driver
from dtopk.core.order import order_for
from dtopk.core.query import Query, Within
from dtopk.core.requests import Exact
from dtopk.gpu import program
from dtopk.gpu.neighbors import card
from dtopk.gpu.recipe import Problem
from dtopk.gpu.tuning import Device
from dtopk.io import upload
from tests import oracle
from tests.emulator.machine import Machine
from tests.graph.test_large_results import labels, pretending
from tests.neighbors import vectors
from tests.strategies import make

L4, H100 = Device(58, 1536, 99 << 10, 89), Device(132, 2048, 227 << 10, 90)
REMEMBER_DEVICES = "dtopk.gpu", "dtopk.cuda_driver", "dtopk.local", "dtopk.frameworks"
X = make("ties", (3, 200), np.float32)
BEST = oracle.topk(X, 5)


def forget_devices():
    modules = [module for name, module in sys.modules.items() if name.startswith(REMEMBER_DEVICES)]
    for module in *modules, upload:
        for member in vars(module).values():
            if hasattr(type(member), "cache_clear") and member.__module__ == module.__name__:
                member.cache_clear()


@pytest.fixture
def machine(emulator):
    machine = Machine(emulator, L4, H100)
    forget_devices()
    with pytest.MonkeyPatch.context() as patch:
        for name, module in machine.modules().items():
            patch.setitem(sys.modules, name, module)
        patch.setattr(cuda_driver, "library", lambda: machine)
        patch.setattr(program, "_loaded", {})
        patch.setattr(card, "multiply", lambda a, b, out: np.matmul(a, b.T, out=out, dtype="f4"))
        yield machine
    forget_devices()


def put(x, gpu=1):
    with cuda_driver.on_gpu(gpu):
        return sys.modules["cupy"].asarray(x)


def check(machine, result, expected):
    assert [array.device.id for array in result] == [1, 1]
    assert (machine.contexts, machine.getDevice()) == ({1}, 0)
    assert {gpu for gpu, _ in machine.launches} == {1}
    oracle.assert_same(result, expected)


def test_a_first_call_compiles_only_on_its_own_gpu(machine):
    machine.setDevice(1)
    oracle.assert_same(dtopk.topk(put(X), 5), BEST)
    assert machine.contexts == {1}


def test_an_array_on_another_gpu_than_the_current(machine):
    check(machine, dtopk.topk(put(X), 5), BEST)
    check(machine, dtopk.topk(put(X), 5, where=X == X), BEST)
    values, indices = dtopk.merge([dtopk.topk(put(X), 5)], 5)
    check(machine, (values, indices), BEST)
    check(machine, (dtopk.take_along_axis(put(X), indices, -1), indices), BEST)


@pytest.mark.parametrize("axis", [-1, (1,)], ids=["prepared", "as a reduction"])
def test_logprobs(machine, axis):
    x = make("normal", X.shape, np.float32)
    with cuda_driver.on_gpu(1) if axis == -1 else nullcontext():
        found = dtopk.topk_logprobs(put(x), 5, axis, index_dtype="int32")
    assert (found.values.device.id, found.indices.dtype, machine.contexts) == (1, np.int32, {1})
    oracle.assert_logprobs([array.get() for array in found], oracle.topk_logprobs(x, 5), x.dtype)


def test_each_card_gets_its_own_kernels(machine):
    for gpu in 0, 1, 0:
        result = dtopk.topk(put(X, gpu), 5)
        assert result.values.device.id == machine.launches[-1][0] == gpu
        oracle.assert_same(result, BEST)


@pytest.mark.parametrize("exchanges", [False, True])
def test_the_threads_of_dask_start_on_gpu_0(machine, exchanges):
    lazy = da.from_array(X, chunks=(3, 50)).map_blocks(put, meta=put(X[:0, :0]))
    with pretending(threads=4) if exchanges else nullcontext():
        best = dtopk.topk(lazy, 30)
    assert labels(best)["collect"] == exchanges
    on_host = [x.map_blocks(oracle.to_host, meta=np.empty(0, x.dtype)) for x in best]
    result = da.compute(*on_host, scheduler="threads")
    assert machine.contexts == {1}
    oracle.assert_same(result, oracle.topk(X, 30))


def test_a_plan_runs_on_its_own_gpu_from_any_thread(machine):
    plan = dtopk.SelectK(3, 200, 5, "float32", device=1)
    with ThreadPoolExecutor(1) as pool:
        check(machine, pool.submit(plan, put(X)).result(), BEST)
    with pytest.raises(ValueError, match="x is on GPU 0, but the plan is for GPU 1"):
        plan(put(X, 0))


def test_a_plan_sizes_its_workspace_for_its_own_card(machine):
    plans = [dtopk.SelectK(30, 40_000, 1000, "float32", device=gpu) for gpu in (0, 1)]
    assert plans[0].workspace_bytes == 0 < plans[1].workspace_bytes


@pytest.mark.slow
def test_neighbours(machine):
    queries, base = vectors.make("normal", 3, 40, 8)
    expected = vectors.nearest(queries, base, 5, "l2")
    check(machine, dtopk.knn(put(queries), put(base), 5), expected)
    check(machine, dtopk.Index(put(base)).search(put(queries), 5), expected)
    with pytest.raises(ValueError, match="queries are on GPU 0 and base is on GPU 1"):
        dtopk.knn(put(queries, 0), put(base), 5)


def test_the_readers_upload_to_the_gpu_of_their_caller(machine, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X)
    monkeypatch.setattr(upload, "PIECE_BYTES", 500)
    machine.setDevice(1)
    found = dtopk.read_array(tmp_path / "x.npy", device="gpu").compute(scheduler="sync")
    assert (found.device.id, machine.contexts) == (1, {1})
    np.testing.assert_array_equal(found.get(), X)


def test_a_tensor_on_another_gpu_than_the_current(machine, monkeypatch):
    torch = pytest.importorskip("torch")
    from dtopk.frameworks.torch import kernels

    class OnGpu1(torch.Tensor):
        """This build of PyTorch may have no CUDA, so the memory is the host's."""

        is_cuda, device = True, torch.device("cuda", 1)

        def get_device(self):
            return 1

    monkeypatch.setattr(torch._C, "_cuda_getDevice", machine.getDevice, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "device", cuda_driver.on_gpu)
    x = torch.from_numpy(X).as_subclass(OnGpu1)
    for result in (
        dtopk.SelectK(3, 200, 5, "f4", device=1)(x),
        kernels.select(x, Exact(5, True, True, "last")),
    ):
        oracle.assert_same([a.as_subclass(torch.Tensor).numpy() for a in result], BEST)
    assert (machine.contexts, machine.getDevice()) == ({1}, 0)
    assert [gpu for gpu, _ in machine.launches] == [1, 1]


def test_xla_gets_a_workspace_for_whichever_card_runs(machine, monkeypatch):
    jax = pytest.importorskip("jax")
    from dtopk.frameworks.jax import primitive

    def on_gpu_1(callback, results):
        """As XLA would run it."""

        def run(x, within):
            out = [put(np.zeros(result.shape, result.dtype)) for result in results]
            with cuda_driver.on_gpu(1):
                callback(SimpleNamespace(stream=0), out, put(x), within)
            assert out[-1].nbytes >= program.program_for(problem, 1).workspace_bytes > 1
            return out

        return run

    cards = [SimpleNamespace(local_hardware_id=gpu) for gpu in (0, 1)]
    monkeypatch.setattr(jax, "local_devices", lambda backend: cards)
    monkeypatch.setattr(primitive, "buffer_callback", on_gpu_1)
    monkeypatch.setattr(primitive, "_address_of", lambda x: 0 if x is None else x.data.ptr)
    x = make("normal", (30, 40_000), np.float32)
    query, names = Query(order_for(x.dtype), 1000), jax.tree.structure(Within())
    problem = Problem((1, *x.shape), (0, *x.strides), query.order, 1000)
    options = {"names": names, "query": query, "index_dtype": np.dtype(np.int64), "start": 0}
    result = primitive._on_a_gpu(np.int64(0), x, **options)
    oracle.assert_same([array[-2:] for array in result], oracle.topk(x[-2:], 1000))
    assert machine.launches == [(1, "sift_parts"), (1, "sieve")]


@pytest.mark.gpu
def test_a_real_thread_gets_back_the_context_that_it_had():
    import cupy

    x = cupy.asarray(X)

    def work():
        with cuda_driver._pushed(0):
            assert cupy.cuda.driver.ctxGetCurrent()
            oracle.assert_same(dtopk.topk(x * 1, 5), BEST)
        return cupy.cuda.driver.ctxGetCurrent()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == 0
    assert work() != 0
