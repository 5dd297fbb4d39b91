"""The defaults, which live in Dask's config under `dtopk`."""

from contextlib import suppress
from typing import Any

import dask.config
from dask.utils import parse_bytes

DEFAULTS = {
    # How many partial results one task merges. A task costs milliseconds, so the tree is wide.
    "split-every": 32,
    # Threads for a direct call on the CPU. None means every core that the process may use.
    "threads": None,
    # Where commands work unless `--device` says: "auto", "cpu" or "gpu".
    "device": "auto",
    # How much of a file one task reads. A GPU needs far more to outweigh the cost of the task.
    "chunk-size": {"cpu": "64 MiB", "gpu": "512 MiB"},
    # Threads that feed one GPU from files, if the process may use as many cores.
    "reader-threads": 16,
    # How much of a variable of dates, or of 64-bit integers with a fill value, is read to choose
    # its dtype.
    "lookahead": "256 MiB",
    "cluster": {
        # Where the scheduler of `dtopk cluster up` listens unless `--host` says.
        "host": "127.0.0.1",
        # Workers that `up` and `join` start unless `--workers` says. None fills the machine.
        "workers": None,
        # Threads of each worker. None shares out the cores, or is 1 for a GPU.
        "threads": None,
        # Host memory of each worker, such as "16 GiB". "auto" shares out the machine's.
        "memory-limit": "auto",
        # Where workers spill. None is Dask's `temporary-directory`.
        "local-directory": None,
        # The dashboard's port, on loopback. 0 takes a free one.
        "dashboard-port": 0,
        # How long a scheduler may take to answer before it counts as gone.
        "connect-timeout": "5s",
        # How long workers may take to start, and a job waits for the first of them.
        "start-timeout": "120s",
    },
    # True has commands show tracebacks and Dask's own log.
    "debug": False,
}

# Dask would replace a user's single size by the default for each device.
_ONE_SIZE = isinstance(dask.config.get("dtopk.chunk-size", None), str | int | float)
dask.config.update_defaults(
    {"dtopk": {key: DEFAULTS[key] for key in DEFAULTS if not (_ONE_SIZE and key == "chunk-size")}}
)


def get(name: str) -> Any:
    # The defaults vanish with a `dask.config.set` block inside which this module was first loaded.
    return dask.config.get(f"dtopk.{name}", dask.config.get(name, config=DEFAULTS))


def chunk_bytes(device: str) -> int:
    """`dtopk.chunk-size` is one size for both devices, or a size for each."""
    size = get("chunk-size")
    if isinstance(size, dict):
        size = get(f"chunk-size.{device}")
    with suppress(ValueError, TypeError, AttributeError):
        if (parsed := parse_bytes(size)) > 0:
            return parsed
    raise ValueError(f"dtopk.chunk-size must be a size such as '64 MiB', got {size!r}")
