"""The defaults, which live in Dask's config under `dtopk`."""

from typing import Any

import dask.config

DEFAULTS = {
    # How many partial results one task merges. A task costs milliseconds, so the tree is wide.
    "split-every": 32,
    # Threads for a direct call on the CPU. None means every core that the process may use.
    "threads": None,
}

dask.config.update_defaults({"dtopk": DEFAULTS})


def get(name: str) -> Any:
    return dask.config.get(f"dtopk.{name}")
