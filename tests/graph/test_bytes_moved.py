"""Counts what the real graph sends, with each task placed where most of its input is.

This is a simulation of placement: it all runs in one process. `-s` prints the counts.
"""

from collections import Counter

import dask.array as da
import numpy as np
import pytest
from dask._task_spec import convert_legacy_graph
from dask.core import flatten, toposort
from dask.sizeof import sizeof

import dtopk
from dtopk.graph import placement
from dtopk.graph.capacity import Capacity
from tests import oracle

K = 350_000  # a result of 4 MiB


def simulate(result, holders):
    """The arrays, the bytes sent between workers, and the longest chain of sends."""
    wanted = [list(flatten(x.__dask_keys__())) for x in result]
    graph = convert_legacy_graph({key: task for x in result for key, task in x.dask.items()})
    values, places, hops, copies, moved = {}, {}, {}, set(), 0
    for key in toposort(graph):
        needs, sizes = graph[key].dependencies, Counter()
        for need in sorted(needs, key=str):
            sizes[places[need]] += sizeof(values[need])
        places[key] = here = holders.get(key) or max(sizes, key=sizes.get)
        sent = {(need, here) for need in needs if places[need] != here}
        moved += sum(sizeof(values[need]) for need, _ in sent - copies)
        copies |= sent
        hops[key] = max((hops[need] + (places[need] != here) for need in needs), default=0)
        values[key] = graph[key](values)
    arrays = [np.concatenate([values[key] for key in keys]) for keys in wanted]
    return arrays, moved, max(hops.values())


@pytest.mark.parametrize("workers", [2, 16, pytest.param(1024, marks=pytest.mark.slow)])
@pytest.mark.parametrize("pattern", ["random", "sorted", "equal", "on one worker"])
def test_little_more_than_the_result_moves(monkeypatch, workers, pattern):
    count, n = 2 * workers, 1 << (26 if workers > 16 else 22)
    x = np.random.default_rng(0).random(n, np.float32)
    x = {"sorted": np.sort, "equal": np.ones_like}.get(pattern, np.asarray)(x)
    x.reshape(count, -1)[1::workers] += pattern == "on one worker"
    lazy = da.from_array(x, n // count, name=False)
    holders = {(lazy.name, number): f"worker-{number % workers}" for number in range(count)}
    monkeypatch.setattr(placement, "holders", lambda *arrays: holders)
    monkeypatch.setattr(Capacity, "current", lambda *_: Capacity("cpu", workers, workers))

    found, moved, hops = simulate(dtopk.topk(lazy, K), holders)
    oracle.assert_same(found, dtopk.topk(x, K))
    ratio = moved / sum(array.nbytes for array in found)
    print(f"{workers} workers, {pattern}: {ratio:.2f} times the result, in {hops} rounds")
    assert 0 < ratio <= 1.5
    assert hops <= 3
