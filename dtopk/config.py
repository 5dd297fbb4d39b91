"""The defaults, which live in Dask's config under `dtopk`."""

from typing import Any

import dask.config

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
    "cluster": {
        # Where the scheduler of `dtopk cluster up` listens unless `--host` says.
        "host": "127.0.0.1",
        # Workers that `up` and `join` start unless `--workers` says. None fills the machine.
        "workers": None,
        # How long a scheduler may take to answer before it counts as gone.
        "connect-timeout": "5s",
        # How long workers may take to start, and a job waits for the first of them.
        "start-timeout": "120s",
    },
    # True has commands show tracebacks and Dask's own log.
    "debug": False,
}

dask.config.update_defaults({"dtopk": DEFAULTS})


def get(name: str) -> Any:
    # The defaults vanish with a `dask.config.set` block inside which this module was first loaded.
    return dask.config.get(f"dtopk.{name}", dask.config.get(name, config=DEFAULTS))
