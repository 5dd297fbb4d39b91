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
        """`mig` are the instances of the first card."""

        def properties(ordinal):
            return dict(zip(("name", "major", "minor"), cards[ordinal], strict=True))

        def instance(card, slot):
            if card or slot >= len(mig):
                raise OSError("not found")
            return mig[slot]

        runtime = SimpleNamespace(
            getDeviceCount=lambda: 1 if mig else len(cards),
            getDeviceProperties=properties,
            runtimeGetVersion=lambda: cuda,
        )
        modules = {
            "cupy": {"cuda": SimpleNamespace(runtime=runtime)},
            "pynvml": {
                "NVMLError": OSError,
                "nvmlInit": lambda: None,
                "nvmlDeviceGetCount": cards.__len__,
                "nvmlDeviceGetHandleByIndex": int,
                "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
                "nvmlDeviceGetMigDeviceHandleByIndex": instance,
                "nvmlDeviceGetCudaComputeCapability": lambda card: cards[card][1:],
                "nvmlDeviceGetUUID": lambda card: card if card in mig else f"GPU-{card}abc",
            },
            "dask_cuda": {"CUDAWorker": cuda_worker},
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


def test_whole_cards_get_workers_beside_mig_instances(machine):
    machine([A100, T4, A100], mig=SEVEN[:1], visible="GPU-1a,GPU-2abc,MIG-0")
    assert gpus_of_workers() == ["GPU-1a", "GPU-2abc", "MIG-0"]
    machine([A100, V100, T4], mig=SEVEN[:2])
    assert gpus_of_workers() == ["MIG-0", "MIG-1", "GPU-2abc"]
    machine([A100, V100, T4], mig=SEVEN[:2], visible="MIG-1,1,2")
    assert gpus_of_workers() == ["MIG-1", "2"]


def test_one_gpu_needs_no_dask_cuda(machine, monkeypatch):
    machine([T4])
    monkeypatch.setitem(sys.modules, "dask_cuda", None)
    assert devices.why_no_gpu() is None
    assert devices.gpus_for_workers() == []
