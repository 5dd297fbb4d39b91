"""Jobs on a GPU: on a cluster of two workers that share the card, and on `dtopk run`'s own."""

import json
import sys
from unittest import mock

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import zarr
from distributed import wait

import dtopk
from dtopk.jobs import leaves
from dtopk.jobs.stores.checkpoints import Shelf
from tests import oracle
from tests.commands import (
    DTOPK,
    cluster_in,
    invoke,
    listening_hosts,
    output_of,
    read_store,
    succeed,
)
from tests.strategies import make

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]
SAMPLE = [0, 1, 100, 255, 256, 511]


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """256 MiB in a file, and in memory."""
    x = np.random.default_rng(0).standard_normal((512, 131072), np.float32)
    np.save(path := tmp_path_factory.mktemp("scores") / "x.npy", x)
    return path, x


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("gpu") / "cluster", "gpu") as cluster:
        yield cluster


@pytest.fixture
def cluster(started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dask.config.set({"dtopk.chunk-size.gpu": "48 MiB"}):
        yield started
    print(started.up.log, started.join.log)  # which pytest shows after a failure


def sampled(result):
    return [array[SAMPLE] for array in result]


def random_chunk(block_id, shape):
    import cupy

    return cupy.random.default_rng(block_id[0] << 20 | block_id[1]).random(shape, cupy.float32)


@pytest.mark.parametrize("job", ["run part-*.npy --axis 0 -k 9", "knn q.npy part-*.npy -k 9"])
def test_checkpoints_and_appending_on_a_gpu(tmp_path, monkeypatch, job):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(leaves, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(leaves, "LEAST_SECONDS", 0)
    x, job = make("ties", (30_000, 64), "f4"), [*job.split(), "--device", "gpu", "-o"]
    np.save("q.npy", x[:5]), np.save("part-0.npy", x[:1000])
    with dask.config.set({"dtopk.chunk-size": "256 KiB"}):
        succeed(*job, "o.zarr")
        np.save("part-1.npy", x[1000:] + np.arange(29_000, dtype="f4")[:, None] % 3)
        save, left = Shelf.save, iter(range(5))
        with mock.patch.object(
            Shelf, "save", lambda *own: save(*own) if next(left, 5) < 5 else 1 / 0
        ):
            assert invoke(*job, "o.zarr", "--append").status
        assert "checkpoints cover" in succeed(*job, "o.zarr", "--append").err
    succeed(*job, "fresh.zarr", "--device", "cpu")
    oracle.assert_same(read_store("o.zarr"), read_store("fresh.zarr"))


def test_status_shows_the_gpus_and_all_listens_on_loopback(cluster):
    assert succeed("cluster", "status", cluster.folder).out.count("NVIDIA") == 2
    assert listening_hosts(cluster.up.family() + cluster.join.family()) <= {"127.0.0.1"}


def test_exact_and_approximate_jobs_from_a_file(cluster, scores):
    path, x = scores
    job = "run", path, "-k", 50, "--cluster", cluster.folder
    assert "on the GPU" in succeed(*job, "-o", "exact.zarr").err
    oracle.assert_same(sampled(read_store("exact.zarr")), oracle.topk(x[SAMPLE], 50))
    succeed(*job, "--recall-target", 0.95, "--seed", 4, "-o", "approximate.zarr")
    expected = oracle.approx_topk(x[SAMPLE], 50, 1024, seed=4)
    oracle.assert_same(sampled(read_store("approximate.zarr")), expected)
    succeed(*job, "--axis", 0, "-o", "columns.zarr")
    columns = [array[:, ::999] for array in read_store("columns.zarr")]
    oracle.assert_same(columns, oracle.topk(x[:, ::999], 50, axis=0))


def test_knn_from_files(cluster):
    x = np.random.default_rng(0).standard_normal((3000, 16))
    np.save("queries.npy", x[:50])
    zarr.create_array("base.zarr", data=x, chunks=(500, 16))
    succeed("knn", "queries.npy", "base.zarr", "-k", 5, "-o", "o.zarr", "--cluster", cluster.folder)
    _, expected = oracle.topk(np.linalg.norm(x[:50, None] - x, axis=2), 5, largest=False)
    np.testing.assert_array_equal(read_store("o.zarr")[1], expected)


def test_bfloat16_survives_files_and_workers(cluster):
    np.save("x.npy", x := make("normal", (4, 400_000), ml_dtypes.bfloat16))
    expected = oracle.topk(x, 20)
    with dask.config.set({"dtopk.chunk-size.gpu": "128 KiB"}):
        succeed("run", "x.npy", "-k", 20, "-o", "o.zarr", "--cluster", cluster.folder)
        lazy = dtopk.read_array("x.npy", device="gpu")
    oracle.assert_same(read_store("o.zarr"), expected)
    with dtopk.connect(cluster.folder) as client:
        oracle.assert_same(dask.compute(*dtopk.topk(lazy, 20)), expected)
        wait(held := lazy.persist())
        client.replicate(held)  # every chunk travels
        oracle.assert_same(dask.compute(*dtopk.topk(held, 20)), expected)


def test_a_client_without_a_gpu_gets_numpy_arrays(cluster, scores):
    path, x = scores
    script = (
        "import sys, dtopk; client = dtopk.connect(sys.argv[1]);"
        "result = dtopk.topk(dtopk.read_array(sys.argv[2], device='gpu'), 3, axis=None);"
        "indices = result.indices.compute(); print(type(indices).__module__, indices.tolist())"
    )
    out = output_of(sys.executable, "-c", script, cluster.folder, path, CUDA_VISIBLE_DEVICES="")
    high = np.flatnonzero(x > 4)
    assert f"numpy {json.dumps(high[oracle.topk(x.ravel()[high], 3)[1]].tolist())}" in out


def test_a_lazy_array_of_256_gib(cluster):
    import cupy

    shape, grid = (2048, 131072), (32, 8)  # chunks of 1 GiB
    chunks = [(size,) * count for size, count in zip(shape, grid, strict=True)]
    x = da.map_blocks(
        random_chunk, shape=shape, chunks=chunks, meta=cupy.empty((0, 0), np.float32), name="random"
    )
    assert x.nbytes == 256 << 30
    with dtopk.connect(cluster.folder) as client:
        workers = sorted(client.nthreads())
        values, indices = map(oracle.to_host, dask.compute(*dtopk.topk(x, 100)))
        pools = client.run(lambda: sys.modules["cupy"].get_default_memory_pool().total_bytes())
        assert sorted(client.nthreads()) == workers
    assert max(pools.values()) < 8 << 30
    for band, row in (0, 0), (17, 1234), (31, 2047):
        whole = np.concatenate([random_chunk((band, i), shape)[row].get() for i in range(grid[1])])
        at = band * shape[0] + row
        oracle.assert_same((values[at], indices[at]), oracle.topk(whole, 100))


def test_down_leaves_no_process(cluster):
    succeed("cluster", "down", cluster.folder)
    assert (cluster.up.finish(30), cluster.join.finish(30)) == (0, 0)


def test_several_gpus_get_one_cluster_for_the_job(scores, tmp_path, monkeypatch):
    """The job is told of two GPUs, and its cluster takes as many as there are."""
    import dask_cuda

    started = mock.Mock(wraps=dask_cuda.LocalCUDACluster)
    monkeypatch.setattr(dask_cuda, "LocalCUDACluster", started)
    monkeypatch.setattr("dtopk.jobs.device._usable_gpus", lambda: 2)
    path, x = scores
    succeed("run", path, "-k", 50, "--device", "gpu", "-o", tmp_path / "o.zarr")
    oracle.assert_same(sampled(read_store(tmp_path / "o.zarr")), oracle.topk(x[SAMPLE], 50))
    started.assert_called_once()


def test_a_job_on_the_gpus_of_this_machine(scores, tmp_path):
    path, x = scores
    job = "run", path, "-k", 50, "--device", "gpu", "-o", tmp_path / "o.zarr"
    assert "on the GPU" in output_of(*DTOPK, *job, DASK_DTOPK__DEBUG="True")
    oracle.assert_same(sampled(read_store(tmp_path / "o.zarr")), oracle.topk(x[SAMPLE], 50))
    assert "GPU 0" in succeed("info").out
