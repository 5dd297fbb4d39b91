"""Where the chunks of a persisted array lie."""

import math
import sys

from dtopk.arrays import Array
from dtopk.core.boxes import Block


def holders(x: Array) -> dict[Block, str]:
    """The worker of each chunk of `x` that a cluster holds. It never waits for the others."""
    distributed = sys.modules.get("distributed")
    if distributed is None or len(x.dask.layers) > 1 or math.isnan(x.size):
        return {}
    (layer,) = x.dask.layers.values()
    if not layer.is_materialized():
        return {}
    futures = [f for f in layer.values() if isinstance(f, distributed.Future) and f.done()]
    client = futures[0].client if len(futures) > 1 else None
    if client is None or client.asynchronous or client.status != "running":
        return {}
    held = client.who_has(futures).items()
    return {key[1:]: min(workers) for key, workers in held if workers and key[0] == x.name}
