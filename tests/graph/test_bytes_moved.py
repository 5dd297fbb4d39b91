"""Counts what the real graph sends, with each task placed where most of its input is.

This is a simulation of placement: it all runs in one process. `-s` prints the counts.
"""

import pickle
from collections import ChainMap, Counter
from functools import partial

import dask.array as da
import numpy as np
import pytest
import xarray
from dask._task_spec import convert_legacy_graph
from dask.core import flatten, toposort
from dask.sizeof import sizeof
from dask.utils import key_split

import dtopk
import dtopk.xarray
from dtopk.graph import capacity, placement
from dtopk.graph.capacity import Capacity

K = 350_000  # a result of 4 MiB
PATTERNS = "random", "sorted", "equal", "on one worker"


def simulate(result, holders):
    """The arrays, the bytes sent between workers, and the longest chain of sends."""
    wanted = [list(flatten(x.__dask_keys__())) for x in result]
    graph = convert_legacy_graph({key: task for x in result for key, task in x.dask.items()})
    values, places, hops, copies, moved = {}, {}, {}, set(), 0
    for key in toposort(graph):
        needs, sizes = [need for need in graph[key].dependencies if places[need]], Counter()
        for need in sorted(needs, key=str):
            sizes[places[need]] += sizeof(values[need])
        # A lane that computes its chunks has a worker of its own. Constants are everywhere.
        unplaced = key if key_split(key) == "fold" else None
        places[key] = here = holders.get(key) or max(sizes, key=sizes.get, default=unplaced)
        sent = {(need, here) for need in needs if places[need] != here}
        moved += sum(sizeof(values[need]) for need, _ in sent - copies)
        copies |= sent
        hops[key] = max((hops[need] + (places[need] != here) for need in needs), default=0)
        arrived = {need: pickle.loads(pickle.dumps(values[need])) for need, _ in sent}
        values[key] = graph[key](ChainMap(arrived, values))
    arrays = [np.concatenate([values[key] for key in keys]) for keys in wanted]
    return arrays, moved, max(hops.values())


def spread(monkeypatch, x, workers):
    """`x` as if it were persisted, with two chunks of each row for each worker."""
    lazy = da.from_array(x, (*x.shape[:-1], x.shape[-1] // (2 * workers)), name=False)
    keys = enumerate(flatten(lazy.__dask_keys__()))
    holders = {key: f"worker-{number % workers}" for number, key in keys}
    monkeypatch.setattr(placement, "holders", lambda *arrays: holders)
    monkeypatch.setattr(Capacity, "current", lambda *_: Capacity("cpu", workers, workers))
    return lazy, holders


def patterned(pattern, shape, workers):
    x = np.random.default_rng(0).random(shape, np.float32)
    x = {"sorted": np.sort, "equal": np.ones_like}.get(pattern, np.asarray)(x)
    x.reshape(*shape[:-1], 2 * workers, -1)[..., 1::workers, :] += pattern == "on one worker"
    return x


def ratio_of(result, holders, expected):
    """The bytes sent over those of the result, and the number of rounds."""
    found, moved, hops = simulate(result, holders)
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-6)
    return moved / sum(array.nbytes for array in found), hops


@pytest.mark.parametrize("workers", [2, 16, pytest.param(1024, marks=pytest.mark.slow)])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_little_more_than_the_result_moves(monkeypatch, workers, pattern):
    x = patterned(pattern, (1 << (26 if workers > 16 else 22),), workers)
    lazy, holders = spread(monkeypatch, x, workers)
    ratio, hops = ratio_of(dtopk.topk(lazy, K), holders, dtopk.topk(x, K))
    print(f"{workers} workers, {pattern}: {ratio:.2f} times the result, in {hops} rounds")
    assert 0 < ratio <= 1.5
    assert hops <= 3


def of_unknown_length(x, k):
    if isinstance(x, da.Array):
        x = da.Array(x.dask, x.name, (x.chunks[0], (np.nan,) * x.numblocks[1]), meta=x._meta)
    return dtopk.topk(x, k)


def patched(x, k):
    with dtopk.patch_dask():
        return (x.topk(k), x.argtopk(k)) if isinstance(x, da.Array) else dtopk.topk(x, k)


def by_the_accessor(x, k):
    found = xarray.DataArray(x, dims=["row", "n"], name="x").dtopk.topk(k, "n")
    return found.data, found["n"].data


CALLS = {
    "topk": dtopk.topk,
    "approx_topk": partial(dtopk.approx_topk, recall_target=0.8),
    "topk_logprobs": dtopk.topk_logprobs,
    "unknown length": of_unknown_length,
    "group_topk": lambda x, k: dtopk.group_topk(x, k // 2, np.arange(x.shape[1]) % 2),
    "merge": lambda x, k: dtopk.merge([(x, np.broadcast_to(np.arange(x.shape[1]), x.shape))], k),
    "knn": lambda x, k: dtopk.knn(np.ones((len(x), len(x)), "f4").cumsum(0), x.T, k),
    "patch_dask": patched,
    "accessor": by_the_accessor,
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("name", CALLS)
def test_every_operation_moves_little(monkeypatch, name, pattern):
    x, call = patterned(pattern, (4, 1 << 15), 8), partial(CALLS[name], k=2000)
    lazy, holders = spread(monkeypatch, x, 8)
    monkeypatch.setattr(capacity, "LARGE_BYTES", 0)
    ratio, hops = ratio_of(call(lazy), holders, call(x))
    print(name, pattern, f"{ratio:.2f}", hops)
    assert 0 < ratio <= 1.5


@pytest.mark.parametrize("pattern", PATTERNS)
def test_ladders_do_not_outweigh_a_small_k(monkeypatch, pattern):
    x = patterned(pattern, (400, 12_800), 16)
    lazy, holders = spread(monkeypatch, x, 16)
    monkeypatch.setattr(capacity, "LARGE_BYTES", 0)
    ratio, _ = ratio_of(dtopk.topk(lazy, 100), holders, dtopk.topk(x, 100))
    print(pattern, f"{ratio:.2f}")
    assert 0 < ratio <= 1.5
