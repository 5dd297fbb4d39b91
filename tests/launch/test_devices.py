"""Which cards get work, given what CUDA and NVML say of machines that no test can have."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from dtopk.launch import devices
from dtopk.launch.workers import Workers

V100, T4, A100 = (b"V100", 7, 0), (b"T4", 7, 5), (b"A100", 8, 0)
SEVEN = [f"MIG-{number}" for number in range(7)]


@pytest.fixture
def machine(monkeypatch):
    def install(cards, cuda=13000, mig=(), visible=""):
        def properties(ordinal):
            return dict(zip(("name", "major", "minor"), cards[ordinal], strict=True))

        runtime = SimpleNamespace(
            getDeviceCount=cards.__len__,
            getDeviceProperties=properties,
            runtimeGetVersion=lambda: cuda,
        )
        modules = {
            "cupy": {"cuda": SimpleNamespace(runtime=runtime)},
            "pynvml": {"NVMLError": OSError},
            "dask_cuda": {"CUDAWorker": cuda_worker},
            "dask_cuda.utils": {"get_gpu_count_mig": lambda return_uuids: (len(mig), mig)},
        }
        for name, members in modules.items():
            module = SimpleNamespace(__spec__=ModuleSpec(name, None), **members)
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return install


def cuda_worker(address, **options):
    return SimpleNamespace(nannies=os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def gpus_of_workers(count=None):
    return Workers.plan("auto", count, None, "auto", None).nannies("tls://127.0.0.1:1", None)


def test_a_card_too_old_for_this_cuda_leaves_the_work_to_the_cpu(machine):
    machine([V100])
    assert devices.resolve("auto") == "cpu"
    with pytest.raises(RuntimeError, match=r"V100 is sm_70, older than sm_75.*cuda12"):
        devices.resolve("gpu")
    machine([V100], cuda=12090)
    assert devices.resolve("auto") == "gpu"


def test_an_old_card_among_others_gets_no_worker(machine):
    machine([A100, V100, T4])
    assert gpus_of_workers() == ["0", "2"]
    machine([A100, V100, T4], visible="5, 3,GPU-1")
    assert gpus_of_workers() == ["5", "GPU-1"]


def test_each_mig_instance_gets_a_worker(machine):
    machine([A100], mig=SEVEN)
    assert gpus_of_workers() == SEVEN
    machine([A100], mig=SEVEN, visible=",".join(SEVEN[3:]))
    assert gpus_of_workers(2) == SEVEN[3:5]
    with pytest.raises(ValueError, match="has 2"):
        gpus_of_workers(3)


def test_one_gpu_needs_no_dask_cuda(machine, monkeypatch):
    machine([T4])
    monkeypatch.setitem(sys.modules, "dask_cuda", None)
    assert devices.why_no_gpu() is None
    assert devices.gpus_for_workers() == []
