"""How worker processes are started, for a cluster that stays up and for a single job."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Nanny, Security
from distributed.comm.addressing import get_address_host
from distributed.deploy.utils import nprocesses_nthreads
from distributed.utils import get_ip

from dtopk import config
from dtopk.launch import devices
from dtopk.launch.clients import seconds

# TLS does not cover Dask's HTTP servers, which listen on every interface unless told otherwise.
HTTP_ON_LOOPBACK = "127.0.0.1:0"
# A terminal sends it to the workers too, which should wait to be stopped in good order.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"


def worker_count(device: str, wanted: int | None) -> int:
    if device == "cpu":
        return int(nprocesses_nthreads()[0]) if wanted is None else wanted
    if (wanted or 0) > (gpus := devices.gpu_count()):
        raise ValueError(f"--workers {wanted} needs a GPU for each, but this machine has {gpus}")
    return gpus if wanted is None else wanted


def make_workers(address: str, security: Security, device: str, count: int) -> list[Any]:
    """Supervisors of `count` worker processes, which start when they are awaited."""
    if count == 0:
        return []
    options: dict[str, Any] = {
        # The interface that leads to the scheduler. Left to itself, a worker listens on all.
        "host": get_ip(get_address_host(address)),
        "security": security,
        "dashboard": False,
        "dashboard_address": HTTP_ON_LOOPBACK,
        "death_timeout": seconds("start"),
        "preload": [*dask.config.get("distributed.worker.preload"), _IGNORE_CTRL_C],
        "silence_logs": log_level(logging.WARNING),
    }
    if device == "cpu":
        threads = max(1, CPU_COUNT // count)
        return [Nanny(address, nthreads=threads, **options) for _ in range(count)]
    from dask_cuda import CUDAWorker

    # dask-cuda starts a worker for each GPU that this variable names.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])
    return list(CUDAWorker(address, **options).nannies)


def local_cluster_options() -> dict[str, Any]:
    """Loopback is open to every user of a machine, so even a job's own cluster uses TLS."""
    return {
        "host": "127.0.0.1",
        "security": Security.temporary(),
        "dashboard_address": HTTP_ON_LOOPBACK,
        "scheduler_kwargs": {"dashboard": False},
        "death_timeout": seconds("start"),
        "silence_logs": log_level(logging.CRITICAL),
    }


def log_level(usually: int) -> int:
    return logging.INFO if config.get("debug") else usually


@contextmanager
def main_script_hidden() -> Iterator[None]:
    """Keeps new workers from running the caller's script again, so that it needs no main guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
