"""Where the chunks of a persisted array lie."""

import sys
from typing import Any

from dtopk.arrays import Array


def holders(*arrays: Array) -> dict[Any, str]:
    """The worker of each finished future behind `arrays`, by its key. It never waits for others."""
    if (distributed := sys.modules.get("distributed")) is None:
        return {}
    graphs = [x.dask for x in arrays]
    firsts = [g.layers[name] for g in graphs for name, needs in g.dependencies.items() if not needs]
    values = (value for layer in firsts if layer.is_materialized() for value in layer.values())
    futures = [f for f in values if isinstance(f, distributed.Future) and f.done()]
    client = futures[0].client if futures else None
    if client is None or client.asynchronous or client.status != "running":
        return {}
    return {key: min(workers) for key, workers in client.who_has(futures).items() if workers}


def is_persisted(x: Array) -> bool:
    return len(x.dask.layers) == 1 and bool(holders(x))
