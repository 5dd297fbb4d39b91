"""How worker processes are started, for a cluster that stays up and for a single job."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import dask.config
from dask.system import CPU_COUNT
from distributed import Nanny, Security
from distributed.comm.addressing import get_address_host
from distributed.deploy.utils import nprocesses_nthreads
from distributed.utils import get_ip
from distributed.worker_memory import parse_memory_limit

from dtopk.core import config
from dtopk.launch import devices
from dtopk.launch.clients import seconds
from dtopk.launch.keys import new_keys, security_of

_LEAST_MEMORY = 128 << 20  # with less, a worker would be restarted for ever
# A terminal sends it to the workers too, which should wait to be stopped in good order.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"


@dataclass(frozen=True)
class Workers:
    """Those that one machine runs."""

    device: str = "cpu"
    count: int = 0
    threads: int = 1
    memory_limit: int = 0  # of each, in bytes; 0 is none
    local_directory: str | None = None

    @classmethod
    def plan(
        cls,
        device: str,
        count: int | None,
        threads: int | None,
        memory_limit: str | float,
        local_directory: str | None,
    ) -> Self:
        """Where a number is None, or the limit "auto", the workers share out the machine."""
        if count == 0:
            return cls()
        if (device := devices.resolve(device)) == "gpu":
            gpus = len(devices.gpus_for_workers())
            count, threads = count or gpus, threads or 1
            if count > gpus:
                raise ValueError(
                    f"--workers {count} needs a GPU for each, but this machine has {gpus}"
                )
        else:
            count = count or (max(1, CPU_COUNT // threads) if threads else nprocesses_nthreads()[0])
            threads = threads or max(1, CPU_COUNT // count)
        return cls(device, count, threads, _bytes_of_each(memory_limit, count), local_directory)

    def nannies(self, address: str, security: Security) -> list[Any]:
        """Supervisors of the worker processes, which start when they are awaited."""
        if self.count == 0:
            return []
        options: dict[str, Any] = {
            # The interface that leads to the scheduler. Left to itself, a worker listens on all.
            "host": get_ip(get_address_host(address)),
            "security": security,
            "dashboard": False,
            "dashboard_address": on_loopback(),
            "preload": [*dask.config.get("distributed.worker.preload"), _IGNORE_CTRL_C],
            "silence_logs": log_level(logging.WARNING),
            "nthreads": self.threads,
            **self._common_options(),
        }
        if self.device == "cpu":
            return [Nanny(address, **options) for _ in range(self.count)]
        from dask_cuda import CUDAWorker

        # dask-cuda starts a worker for each GPU that this variable names.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices.gpus_for_workers()[: self.count])
        return list(CUDAWorker(address, **options).nannies)

    def local_gpu_cluster(self) -> Any:
        from dask_cuda import LocalCUDACluster

        gpus = devices.gpus_for_workers()[: self.count]
        return LocalCUDACluster(CUDA_VISIBLE_DEVICES=gpus, **self.local_cluster_options())

    def local_cluster_options(self) -> dict[str, Any]:
        """Loopback is open to every user of a machine, so even a job's own cluster uses TLS."""
        return {
            "threads_per_worker": self.threads,
            "host": "127.0.0.1",
            "security": security_of(*new_keys()),
            "dashboard_address": on_loopback(),
            "scheduler_kwargs": {"dashboard": False},
            "silence_logs": log_level(logging.CRITICAL),
            **self._common_options(),
        }

    def _common_options(self) -> dict[str, Any]:
        return {
            "memory_limit": self.memory_limit,
            "local_directory": self.local_directory,
            "death_timeout": seconds("start"),
        }


def on_loopback(port: int = 0) -> str:
    """TLS does not cover Dask's HTTP servers, which listen on every interface unless told."""
    return f"127.0.0.1:{port}"


def _bytes_of_each(limit: str | float, count: int) -> int:
    with suppress(ValueError, OverflowError):
        logger = logging.getLogger(__name__)
        size = parse_memory_limit(limit, 1, count, logger=logger) or 0
        if size == 0 or size >= _LEAST_MEMORY:
            return size
    raise ValueError(
        f"--memory-limit must be a size such as '16 GiB', of {_LEAST_MEMORY >> 20} MiB or more "
        f"for each worker, or 0 for none; got {limit!r}"
    )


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
