"""A user's own dask-cuda cluster, with UCX and an RMM pool, as docs/clusters.md starts it."""

import sys
from contextlib import ExitStack

import dask
import dask.array as da
import pytest
from distributed import Client, LocalCluster, wait

import dtopk
from tests import oracle
from tests.commands import Process
from tests.strategies import make

pytestmark = pytest.mark.gpu


def test_small_and_large_results(monkeypatch):
    pytest.importorskip("distributed_ucxx")
    pytest.importorskip("rmm")
    import cupy

    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    x = make("ties", (8, 1 << 20), "f4")
    cluster = LocalCluster(n_workers=0, protocol="ucx", host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client, ExitStack() as workers:
        command = sys.executable, "-m", "dask", "cuda", "worker", cluster.scheduler_address
        options = "--rmm-pool-size", "2GiB", "--set-rmm-allocator-for-libs", "cupy"
        for name in "first", "second":  # which share a GPU
            own = "--name", name, "--host", "127.0.0.1", "--no-dashboard"
            workers.enter_context(Process(*command, *options, *own, CUDA_VISIBLE_DEVICES="0"))
        client.wait_for_workers(2, timeout=60)
        allocators = client.run(lambda: cupy.cuda.get_allocator().__module__)
        assert [name.partition(".")[0] for name in allocators.values()] == ["rmm", "rmm"]

        lazy = da.from_array(x, (8, 1 << 17)).map_blocks(cupy.asarray)
        wait(held := lazy.persist())
        for array in lazy, held:
            for k in 100, 100_000:
                oracle.assert_same(dask.compute(*dtopk.topk(array, k)), oracle.topk(x, k))
