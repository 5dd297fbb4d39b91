"""The tree on a real cluster of two processes, for lazy and for persisted arrays."""

from unittest import mock

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import psutil
import pytest
from distributed import Client, Event, LocalCluster, futures_of, get_task_stream, wait
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from dtopk.graph import arrays, lanes
from dtopk.launch.workers import Workers
from dtopk.local import transport
from tests import commands, oracle, strategies
from tests.graph.test_large_results import pretending
from tests.strategies import CPU_DTYPES, fewer_cases, make


@pytest.fixture(scope="module")
def client():
    """With the options of the cluster that `dtopk run` starts for GPUs."""
    cluster = LocalCluster(n_workers=2, **Workers().local_cluster_options())
    with cluster, Client(cluster) as client:
        yield client


def compute(client, result):
    found = client.compute(list(result), sync=True)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in result]
    return found


def persisted(client, x, chunks):
    """`x` with its chunks dealt out to the workers in turn, so that neighbours lie apart."""
    lazy = da.from_array(x, chunks, name=False, asarray=False)
    workers = sorted(client.nthreads())
    graph = {
        (lazy.name, *block): lazy.blocks[block].compute(scheduler="sync")
        for block in np.ndindex(lazy.numblocks)
    }
    futures = {}
    for number, (key, chunk) in enumerate(graph.items()):
        futures[key] = client.submit(
            np.copy, chunk, subok=True, key=key, workers=workers[number % 2]
        )
    wait(list(futures.values()))
    return da.Array(futures, lazy.name, lazy.chunks, meta=lazy._meta)


def test_a_cluster_of_our_own_is_private(client):
    assert client.scheduler.address.startswith("tls://127.0.0.1:")
    pids = [None, *(nanny.pid for nanny in client.cluster.workers.values())]
    assert commands.listening_hosts(map(psutil.Process, pids)) == {"127.0.0.1"}


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16, "M8[ns]"])
def test_topk_approx_topk_and_merge(client, dtype):
    x = make("edges", (6, 4000), dtype)
    lazy = da.from_array(x, (4, 700))
    oracle.assert_same(compute(client, dtopk.topk(lazy, 9, split_every=2)), oracle.topk(x, 9))
    approximate = dtopk.approx_topk(lazy, 9, recall_target=0.5, seed=3)
    oracle.assert_same(compute(client, approximate), oracle.approx_topk(x, 9, 256, seed=3))
    parts = [dtopk.topk(lazy[:, 1500:], 9), oracle.topk(x[:, :1500], 9)]
    oracle.assert_same(compute(client, dtopk.merge(parts, 9, offsets=[1500, 0])), oracle.topk(x, 9))


@pytest.mark.filterwarnings("ignore:Do not use the `random` module")  # the scheduler's threads do
@given(st.data(), strategies.orders, st.sampled_from([1, 8, 2**20]), st.sampled_from([2, None]))
@fewer_cases(percent=40)
def test_persisted_in_any_chunking(client, data, order, limit, split_every):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple))
    x = data.draw(strategies.arrays(shape, [dtype for dtype in CPU_DTYPES if dtype.isnative]))
    axis = data.draw(strategies.axes(x.ndim))
    k = data.draw(strategies.counts(oracle.as_rows(x, axis)[0].shape[-1]))
    held = persisted(client, x, data.draw(strategies.chunkings(shape, most=3)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "STACKED_ENTRIES", limit)
        patch.setitem(lanes.LEAF_BYTES, "cpu", 16 * limit)
        result = dtopk.topk(held, k, axis, split_every=split_every, **order)
    oracle.assert_same(compute(client, result), oracle.topk(x, k, axis, **order))


def test_a_merge_of_persisted_parts_in_several_blocks_of_rows(client):
    x, offsets = make("normal", (8, 400), "f4"), [0, 100, 200, 300]
    parts = [
        [persisted(client, found, (2, 5)) for found in oracle.topk(x[:, at : at + 100], 5)]
        for at in offsets
    ]
    oracle.assert_same(compute(client, dtopk.merge(parts, 5, offsets=offsets)), oracle.topk(x, 5))


def test_a_large_k_of_chunks_that_each_come_from_a_shuffle(client):
    x = make("normal", (3, 1200), "f4")
    parts = [da.from_array(row.reshape(30, 40), (10, 40)) for row in x]
    shuffled = [part.rechunk((30, 10), method="p2p").rechunk(-1, method="tasks") for part in parts]
    with pretending(threads=2):
        result = dtopk.topk(da.concatenate(shuffled), 900, axis=None)
    oracle.assert_same(compute(client, result), oracle.topk(x.ravel(), 900))


@pytest.mark.parametrize("k", [1, 7, 30])
def test_padding_of_uneven_blocks_loses_to_the_worst_value(client, k):
    """With an odd number of chunks in a row, each worker holds more of every other block."""
    x = np.zeros((6, 3, 30), np.uint8)
    result = dtopk.topk(persisted(client, x, (2, 1, 10)), k, axis=(1, 2))
    oracle.assert_same(compute(client, result), oracle.topk(x, k, axis=(1, 2)))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("chunks", [(16, 250), (16, 2000), (4, 1000), (1, 4000)])
def test_a_persisted_array_takes_one_task_on_each_worker(client, chunks, masked):
    x = make("ties", (16, 4000), "f4")
    x = np.ma.masked_array(x, make("bits", x.shape, "u1") > 0) if masked else x
    held = persisted(client, x, chunks)
    with get_task_stream(client) as stream:
        oracle.assert_same(compute(client, dtopk.topk(held, 20)), oracle.topk(x, 20))
    selecting = [t["worker"] for t in stream.data if t["key"][0].startswith(("select", "fold"))]
    assert sorted(selecting) == sorted(client.nthreads())
    assert len(stream.data) < 12
    for aggregate, k in (True, 20), (False, None):
        result = dtopk.approx_topk(held, 20, recall_target=0.5, aggregate_to_topk=aggregate)
        oracle.assert_same(compute(client, result), oracle.approx_topk(x, k, 256))


def test_chunks_may_be_unfinished_at_the_call_or_move_after_it(client):
    def last_waits(chunk, block_id):
        if block_id == (0, 7):
            Event("go").wait()
        return chunk

    x = make("ties", (3, 800), "i2")
    held = client.persist(da.from_array(x, (3, 100)).map_blocks(last_waits, meta=x[:0, :0]))
    commands.eventually(lambda: sum(f.done() for f in futures_of(held)) >= 2, "two chunks")
    result = dtopk.topk(held, 5)
    Event("go", client).set()
    wait(held)
    client.replicate(held)
    oracle.assert_same(compute(client, result), oracle.topk(x, 5))


def test_the_defaults_outlive_a_config_block():
    with dask.config.set(dtopk={}):
        assert dtopk.topk(da.arange(9, chunks=2), 1).values.compute(scheduler="sync") == 8


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_masked_results_of_narrow_integers_travel(client, dtype):
    x = np.ma.masked_equal(np.arange(64, dtype=dtype).reshape(8, 8), 7)
    lazy, expected = da.from_array(x, (1, 4)), oracle.topk(x, 8)
    values, indices = dtopk.topk(lazy, 8)
    compared = dtopk.xla.approx_top_k([lazy], [0], 8, 1, np.greater)
    for found in values, dtopk.take_along_axis(lazy, indices), *compared:
        oracle.assert_same(compute(client, (found, indices)), expected)


def test_persisted_empty_rows(client):
    held = persisted(client, np.zeros((4, 0)), ((2, 2), (0, 0)))
    values, _ = compute(client, dtopk.approx_topk(held, 0, aggregate_to_topk=False))
    assert values.shape == (4, 0)


@pytest.mark.parametrize("is_persisted", [False, True])
def test_a_large_result_survives_a_lost_worker(client, is_persisted):
    def last_waits(block_id):
        if block_id == (7,):
            Event(f"waiting-{is_persisted}").set()
            Event(f"killed-{is_persisted}").wait()
        return make("ties", (100_000,), "f4", seed=block_id[0])

    x = np.concatenate([make("ties", (100_000,), "f4", seed=seed) for seed in range(8)])
    lazy = da.map_blocks(last_waits, chunks=((100_000,) * 8,), meta=x[:0])
    if is_persisted:
        Event("killed-True", client).set()
        wait(lazy := client.persist(lazy))
    futures = client.compute(list(dtopk.topk(lazy, 300_000)))
    Event(f"waiting-{is_persisted}", client).wait()
    client.restart_workers(sorted(client.nthreads())[:1])
    Event(f"killed-{is_persisted}", client).set()
    oracle.assert_same(client.gather(futures), oracle.topk(x, 300_000))


def test_only_a_worker_sends_the_states_of_a_gpu_whole(client):
    def kind_of_state():
        with mock.patch.object(transport, "is_cupy", return_value=True):
            return type(transport.parcelled((np.arange(3), np.arange(3))))

    assert kind_of_state() is tuple
    assert client.submit(kind_of_state).result() is transport.Parcel
