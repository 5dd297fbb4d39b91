"""A job with a single block goes on from its checkpoints, and reads only what they do not cover."""

import json
import signal
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

from dtopk import cpu
from dtopk.graph import capacity
from dtopk.jobs import leaves, planning
from dtopk.jobs.stores.checkpoints import Shelf
from tests import oracle, strategies
from tests.commands import (
    DTOPK,
    Process,
    cluster_in,
    contents,
    eventually,
    fail,
    invoke,
    read_store,
    succeed,
)
from tests.jobs.stores.reads import counted
from tests.strategies import fewer_cases

pytestmark = pytest.mark.usefixtures("small_job")
X = strategies.make("normal", (40, 6, 50), "f4")
JOB = "run", "x.zarr", "--axis", "all", "-k", 7, "-o", "o.zarr"


@pytest.fixture
def eager(small_job, monkeypatch):
    """Has jobs save after every part, of which `x.zarr` has twenty."""
    zarr.create_array("x.zarr", data=X, chunks=X[:2].shape)
    monkeypatch.setattr(leaves, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(leaves, "LEAST_SECONDS", 0)
    with dask.config.set({"dtopk.chunk-size": X[:2].nbytes, "dtopk.threads": 1}):
        yield


def interrupted(job, entries):
    """How many entries it had read by then."""
    with counted(fail_after=entries) as reads:
        assert "the input went away" in fail(*job, "--quiet")
    return reads.total()


def finished(job):
    with counted() as reads:
        succeed(*job)
    return reads.total()


def checkpoints():
    return list(Path("o.zarr").glob("draft-*/*/*.npz"))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("large_bytes", [1, 1 << 20], ids=["large states", "small states"])
def test_no_entry_is_read_twice(monkeypatch, large_bytes):
    monkeypatch.setattr(capacity, "LARGE_BYTES", large_bytes)
    read = interrupted(JOB, X.size // 4)
    assert large_bytes > 1 or len(checkpoints()) == 1, "a lane keeps only its latest"
    read += interrupted(JOB, X.size // 4)
    with dask.config.set({"dtopk.threads": 3}), counted() as reads:
        outcome = succeed(*JOB, "--json")
    assert read == reads.total() == X.size // 2
    assert "checkpoints cover 50% of the input" in outcome.err
    assert json.loads(outcome.out)["read_bytes"] == X.nbytes // 2
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 7, None))
    succeed(*JOB[:-1], "calm.zarr")
    assert contents("o.zarr") == contents("calm.zarr")


@pytest.mark.usefixtures("eager")
@fewer_cases(percent=10)
@given(st.data(), st.sampled_from([0, 1, 2, None]), st.integers(1, 30), st.booleans())
def test_reruns_with_any_threads_chunks_and_memory(data, axis, k, is_large):
    x = data.draw(strategies.arrays((30, 31, 32), [np.dtype("f4"), np.dtype("i2")]))
    job = "run", "x.zarr", "--axis", "all" if axis is None else axis, "-k", k, "-o", "o.zarr"
    with tempfile.TemporaryDirectory() as folder, chdir(folder), pytest.MonkeyPatch.context() as p:
        zarr.create_array("x.zarr", data=x, chunks=data.draw(st.tuples(*[st.integers(10, 32)] * 3)))
        p.setattr(capacity, "LARGE_BYTES", 1 if is_large else 1 << 30)
        p.setattr(planning, "LEAST_PART_BYTES", 1)
        for share in 0.3, 0.3, 2:
            size, threads = data.draw(st.integers(4000, 30_000)), data.draw(st.integers(1, 9))
            p.setattr(capacity, "STATES_IN_MEMORY", data.draw(st.sampled_from([12, 1 << 19])))
            config = {"dtopk.chunk-size": size, "dtopk.threads": threads}
            with dask.config.set(config), counted(fail_after=share * x.size):
                outcome = invoke(*job)
            assert outcome.status == 0 or "the input went away" in outcome.err
        oracle.assert_same(read_store("o.zarr"), oracle.topk(x, k, axis))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    "job",
    [
        "run x.nc --dim time -k 3",
        "run x.nc --key gaps --dim time -k 39",
        "run x.nc --dim time --groupby time.month -k 3",
        "run x.zarr --axis all -k 3 --logprobs",
        "run x.zarr --axis all -k 9 --recall-target 0.5",
        "knn q.npy base.zarr -k 3 --exclude-self",
    ],
)
def test_every_ranking_resumes(job):
    time, flat = np.arange(40).astype("M8[W]").astype("M8[ns]"), X.reshape(-1, 20)
    cube = xr.Dataset({"v": (("time", "y", "x"), X)}, {"time": time})
    cube["gaps"] = cube.v.dims, np.where(X < 0, -1, 100 * X).astype("i2"), {"_FillValue": -1}
    cube = cube[["gaps" if "gaps" in job else "v"]]
    cube.to_netcdf("x.nc", encoding={name: {"chunksizes": (2, 6, 50)} for name in cube})
    np.save("q.npy", flat[:2]), zarr.create_array("base.zarr", data=flat, chunks=(30, 20))
    whole = finished([*job.split(), "-o", "calm.zarr"])
    read = interrupted(job := [*job.split(), "-o", "o.zarr"], whole // 2)
    assert read + finished(job) == whole
    compare = xr.testing.assert_allclose if "--logprobs" in job else xr.testing.assert_identical
    compare(xr.open_zarr("o.zarr"), xr.open_zarr("calm.zarr"))


@pytest.mark.usefixtures("eager")
def test_a_state_that_was_saved_unsorted_meets_an_exchange(monkeypatch):
    """Lanes that pool their parts leave them unsorted where a merge follows."""
    x, job = np.tile(X.ravel(), 10), ("run", "long.zarr", "-k", 3000, "-o", "o.zarr")
    zarr.create_array("long.zarr", data=x, chunks=(5000,))
    monkeypatch.setattr(capacity, "LARGE_BYTES", 1)
    monkeypatch.setattr(cpu, "avoids_compiler", lambda: False)
    with dask.config.set({"dtopk.threads": 3}):
        interrupted(job, x.size // 2)
    cluster = capacity.Capacity("cpu", workers=24, threads=24)
    monkeypatch.setattr(capacity.Capacity, "of_process", lambda *_: cluster)
    assert finished(job) < x.size
    oracle.assert_same(read_store("o.zarr"), oracle.topk(x, 3000))


@pytest.mark.usefixtures("eager")
def test_checkpoints_of_a_changed_input_or_another_job_are_not_used():
    interrupted(JOB, X.size // 2)
    zarr.open_array("x.zarr")[...] = -X
    assert "has changed" in fail(*JOB)
    assert finished([*JOB, "--overwrite"]) == X.size
    oracle.assert_same(read_store("o.zarr"), oracle.topk(-X, 7, None))


@pytest.mark.usefixtures("eager")
def test_a_damaged_checkpoint_is_named_and_dropped():
    interrupted(JOB, X.size // 2)
    data = bytearray((file := checkpoints()[0]).read_bytes())
    data[data.index(b"\n") + 3] ^= 1  # in the first array, past its header
    file.write_bytes(data)
    assert f"{file.name} was lost or damaged" in fail(*JOB, "--quiet")
    succeed(*JOB)
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 7, None))


def test_checkpoints_take_a_small_share_of_the_time(monkeypatch):
    """On a clock of its own, a part takes a tenth of a second and a checkpoint a fiftieth."""
    zarr.create_array("x.zarr", data=np.arange(50_000), chunks=(500,))
    saves = []
    with counted() as reads, dask.config.set({"dtopk.chunk-size": 4000, "dtopk.threads": 1}):
        clock = SimpleNamespace(perf_counter=lambda: reads.total() / 5000 + len(saves) / 50)
        monkeypatch.setattr(leaves, "time", clock)
        monkeypatch.setattr(Shelf, "save", lambda *arguments: saves.append(arguments))
        succeed(*JOB)
    assert 0.03 < len(saves) / 50 / 10 <= 0.05


# The command, with a disk that takes a twentieth of a second for each part. Its saves count as
# free, since on a busy machine one slow save would put off the next until after the kill.
SLOWLY = """
import sys, time
from dtopk.cli import main
from dtopk.io.shards.concatenated import Concatenated
from dtopk.jobs import leaves
leaves.WORK_PER_SAVE = 0
def read(*arguments, read=Concatenated.read):
    time.sleep(0.05)
    print("read", flush=True)
    return read(*arguments)
Concatenated.read = read
main(sys.argv[1:])
"""


def test_a_job_that_is_killed_halfway():
    zarr.create_array("x.zarr", data=(x := np.tile(X, (3, 1, 1))), chunks=X[:2].shape)
    with Process(
        sys.executable, "-c", SLOWLY, *JOB, DASK_DTOPK__CHUNK_SIZE="2400", DASK_DTOPK__THREADS="1"
    ) as run:
        eventually(lambda: run.log.count("read") >= 30, "half of the job")
        run.popen.kill()
        assert run.popen.wait() == -signal.SIGKILL
    assert finished(JOB) < 0.75 * x.size
    oracle.assert_same(read_store("o.zarr"), oracle.topk(x, 7, None))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("k", [7, 200_000])
def test_a_job_that_is_killed_on_a_cluster_ends_in_threads(tmp_path, monkeypatch, k):
    x = np.random.default_rng(0).integers(0, 9999, 50_000_000, "i2")
    zarr.create_array(
        "x.zarr", data=x, chunks=(250_000,), compressors=zarr.codecs.GzipCodec(level=1)
    )
    job = "run", "x.zarr", "-k", k, "-o", "o.zarr"
    monkeypatch.setenv("DASK_DTOPK__CHUNK_SIZE", "500000")
    with cluster_in(folder := tmp_path / "c"), Process(*DTOPK, *job, "--cluster", folder) as run:
        eventually(checkpoints, "a checkpoint", 300)
        run.popen.kill()
    assert finished(job) < x.size
    best = np.argsort(-x, kind="stable")[:k]
    oracle.assert_same(read_store("o.zarr"), (x[best], best))
