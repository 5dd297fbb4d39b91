"""Groups the chunks of a persisted array by the worker that holds them.

Selecting in a chunk that is already in memory often takes less time than Dask spends on a task, so
one task takes a whole group. Placement is only a hint: a chunk that has moved since is fetched.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence

from dtopk.arrays import Array, is_cupy
from dtopk.core.boxes import Block

# Past these sizes a task's own cost is lost in its work. Larger groups would only leave a worker's
# other threads idle, and call more spilled chunks back into memory at once.
HOST_GROUP_BYTES = 256 << 20
DEVICE_GROUP_BYTES = 4 << 30
# Blocks of rows share one chunk of the result while that stays under this many entries.
JOINED_ENTRIES = 1 << 20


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


def groups(x: Array, blocks: Sequence[Block], held: dict[Block, str]) -> list[list[Block]]:
    """`blocks` in groups that lie on one worker, each in the order given."""
    budget = DEVICE_GROUP_BYTES if is_cupy(x._meta) else HOST_GROUP_BYTES
    most = max(1, budget // max(1, math.prod(x.chunksize) * x.dtype.itemsize))
    by_worker: dict[str | Block, list[Block]] = defaultdict(list)
    for block in blocks:
        by_worker[held.get(block, block)].append(block)
    return [mine[i : i + most] for mine in by_worker.values() for i in range(0, len(mine), most)]


def runs(batch_chunks: Sequence[Sequence[int]], length: int) -> list[list[range]]:
    """For each axis of the batch, the runs of its chunks that become one chunk of the result."""
    entries = length * math.prod(max(sizes) for sizes in batch_chunks)
    found = []
    for sizes in reversed(batch_chunks):
        run = min(len(sizes), max(1, JOINED_ENTRIES // max(1, entries)))
        entries *= run
        starts = range(0, len(sizes), run)
        found.append([range(start, min(start + run, len(sizes))) for start in starts])
    return found[::-1]
