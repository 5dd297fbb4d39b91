"""Which GPUs a process can use, and what is missing where it can use none."""

import sys
from importlib.util import find_spec
from typing import Any

DEVICES = ("auto", "cpu", "gpu")
_INSTALL = "pip install 'dtopk[cuda13]', or 'dtopk[cuda12]' with a CUDA 12 driver"


def why_no_gpu() -> str | None:
    """What keeps this process from working on a GPU. Asking creates no CUDA context."""
    packages = {"cupy": "CuPy", "dask_cuda": "dask-cuda"}
    if missing := [name for module, name in packages.items() if not find_spec(module)]:
        return f"{' and '.join(missing)} must be installed: {_INSTALL}"
    try:
        gpu_count()
    except ImportError as error:
        return f"CuPy does not load ({error}): {_INSTALL}"
    except RuntimeError as error:
        return f"CUDA finds no GPU ({error}): check nvidia-smi, the driver and CUDA_VISIBLE_DEVICES"
    return None


def resolve(device: str) -> str:
    """Turns a choice of device into "cpu" or "gpu", for this machine."""
    if device == "cpu":
        return device
    problem = why_no_gpu()
    if problem and device == "gpu":
        raise RuntimeError(f"--device gpu needs a usable GPU, but {problem}")
    return "cpu" if problem else "gpu"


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
