"""Which GPUs a process can use, and what is missing where it can use none."""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

DEVICES = ("auto", "cpu", "gpu")
_INSTALL = "pip install 'dtopk[cuda13]', or 'dtopk[cuda12]' with a CUDA 12 driver"


class _Card(NamedTuple):
    number: int
    uuid: str
    capability: int
    instances: list[str]  # into which MIG has split it

    def is_called(self, name: str) -> bool:
        return name == str(self.number) or self.uuid.startswith(name)


def why_no_gpu(for_workers: bool = False) -> str | None:
    """What keeps this process, or its workers, off a GPU. Asking creates no CUDA context."""
    packages = {"cupy": "CuPy"} | ({"dask_cuda": "dask-cuda"} if for_workers else {})
    if missing := [name for module, name in packages.items() if not find_spec(module)]:
        return f"{' and '.join(missing)} must be installed: {_INSTALL}"
    try:
        problems = [_why_too_old(ordinal) for ordinal in range(gpu_count())]
    except ImportError as error:
        return f"CuPy does not load ({error}): {_INSTALL}"
    except RuntimeError as error:
        return f"CUDA finds no GPU ({error}): check nvidia-smi, the driver and CUDA_VISIBLE_DEVICES"
    return None if for_workers and not all(problems) else problems[0]


def resolve(device: str) -> str:
    """Turns a choice of device into "cpu" or "gpu", for workers on this machine."""
    if device == "cpu":
        return device
    problem = why_no_gpu(for_workers=True)
    if problem and device == "gpu":
        raise RuntimeError(f"--device gpu needs a usable GPU, but {problem}")
    return "cpu" if problem else "gpu"


def gpus_for_workers() -> list[str]:
    """The GPUs that can each have a worker, as CUDA_VISIBLE_DEVICES names them."""
    if why_no_gpu(for_workers=True):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else []
    if not names or any(name.startswith("MIG-") for name in names):
        # Once MIG has split a card, CUDA shows a process only some GPUs. NVML shows all.
        cards = _cards_in_nvml()
        names = names or [name for card in cards for name in card.instances or [card.uuid]]
        if any(name.startswith("MIG-") for name in names):
            unfit = [card for card in cards if card.instances or card.capability < _oldest()]
            return [name for name in names if not any(card.is_called(name) for card in unfit)]
    names = names if visible else [str(ordinal) for ordinal in range(gpu_count())]
    return [name for ordinal, name in enumerate(names[: gpu_count()]) if not _why_too_old(ordinal)]


def gpu_count() -> int:
    import cupy

    return int(cupy.cuda.runtime.getDeviceCount())


def describe_gpu(ordinal: int) -> dict[str, Any]:
    import cupy

    found = cupy.cuda.runtime.getDeviceProperties(ordinal)
    return {"name": found["name"].decode(), "memory": found["totalGlobalMem"]}


def gpu_of_worker() -> dict[str, Any] | None:
    """Runs on a worker. Only dask-cuda gives a worker a GPU of its own, as its first."""
    if "dask_cuda" not in sys.modules:
        return None
    import cupy

    free, total = cupy.cuda.runtime.memGetInfo()
    return describe_gpu(0) | {"used": total - free}


def _why_too_old(ordinal: int) -> str | None:
    import cupy

    card = cupy.cuda.runtime.getDeviceProperties(ordinal)
    capability = 10 * card["major"] + card["minor"]
    if capability >= (oldest := _oldest()):
        return None
    remedy = "; 'dtopk[cuda12]' still compiles for it" if capability >= 70 else ""
    return f"the {card['name'].decode()} is sm_{capability}, older than sm_{oldest}{remedy}"


def _oldest() -> int:
    import cupy

    return 75 if cupy.cuda.runtime.runtimeGetVersion() >= 13000 else 70


def _cards_in_nvml() -> list[_Card]:
    import pynvml  # which comes with dask-cuda

    cards = []
    with suppress(pynvml.NVMLError):  # a container may have CUDA without NVML
        pynvml.nvmlInit()
        for number in range(pynvml.nvmlDeviceGetCount()):
            card, instances = pynvml.nvmlDeviceGetHandleByIndex(number), []
            with suppress(pynvml.NVMLError):  # not every card has MIG
                for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                    with suppress(pynvml.NVMLError):  # nor is every slot in use
                        instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
            uuid, *uuids = map(pynvml.nvmlDeviceGetUUID, [card, *instances])
            cards.append(_Card(number, uuid, 10 * major + minor, uuids))
    return cards
