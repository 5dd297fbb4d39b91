"""`--append` gives the store of a fresh run, from the data of the new shards, or says why not."""

import itertools
import json
import random
import shutil
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from dtopk.graph import capacity
from dtopk.io.formats.parquet_columns import ParquetColumn
from dtopk.jobs import leaves
from tests import oracle, strategies
from tests.commands import DTOPK, Process, contents, eventually, fail, invoke, read_store, succeed
from tests.jobs.stores.reads import counted
from tests.jobs.stores.test_publishing import failing_from
from tests.s3 import s3, s3_endpoint
from tests.strategies import fewer_cases

__all__ = ["s3", "s3_endpoint"]

pytestmark = pytest.mark.usefixtures("small_job")
X = strategies.make("ties", (12, 30), "f4")
JOB = "run", "part-*.npy", "--axis", 0, "-k", 3, "-o", "o.zarr"
APPEND = *JOB, "--append"


def save(*shards, first=0, name="part"):
    for number, shard in enumerate(shards, first):
        np.save(f"{name}-{number}.npy", shard)


def appended(job):
    """Appends, compares the store with a fresh run's, and returns the entries read, by file."""
    job = job.split() if isinstance(job, str) else job
    with counted() as reads:
        succeed(*job, "-o", "o.zarr", "--append")
    succeed(*job, "-o", "fresh.zarr", "--overwrite")
    ours, fresh = (xr.open_zarr(name, chunks=None) for name in ("o.zarr", "fresh.zarr"))
    assert ours.attrs.pop("dtopk")["job"] == fresh.attrs.pop("dtopk")["job"]
    xr.testing.assert_identical(ours, fresh)
    assert ours.dtypes == fresh.dtypes
    return reads


@fewer_cases(percent=15)
@given(st.data(), st.integers(0, 2), st.sampled_from([0, 1, 2, None]), strategies.orders)
def test_shards_along_any_axis(data, joined, axis, order):
    dtypes = [dtype for dtype in strategies.CPU_DTYPES if dtype.isnative]
    x = data.draw(strategies.arrays((7, 8, 9), dtypes))
    cuts = sorted(data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=2)))
    shards = np.split(x, cuts, joined)
    k = data.draw(st.integers(0, oracle.as_rows(shards[0], axis)[0].shape[-1]))
    job = ["run", "part-*.npy", "-k", k, "--axis", "all" if axis is None else axis, "-o", "o.zarr"]
    job += [
        "--concat-axis",
        joined,
        "--nan",
        order["nan"],
        *["--smallest"] * (not order["largest"]),
    ]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for number, shard in enumerate(shards):
            save(shard, first=number)
            config = {"dtopk.chunk-size": data.draw(st.integers(50, 600)) * x.itemsize}
            with dask.config.set(config), counted() as reads:
                succeed(*job, "--append")
            assert reads == ({f"part-{number}.npy": shard.size} if k and shard.size else {})
        oracle.assert_same(read_store("o.zarr"), oracle.topk(x, k, axis, **order))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_result_that_no_task_can_hold(monkeypatch, is_large):
    x = strategies.make("ties", (9000,), "f4")
    monkeypatch.setattr(capacity, "LARGE_BYTES", 1 if is_large else 1 << 30)
    monkeypatch.setattr(
        capacity.Capacity, "of_process", lambda *_: capacity.Capacity("cpu", 1, 2, 200_000)
    )
    save(x[:6000])
    with dask.config.set({"dtopk.chunk-size": 2000}):
        succeed("run", "part-*.npy", "-k", 4000, "-o", "o.zarr")
        save(x[6000:], first=1)
        assert appended("run part-*.npy -k 4000").keys() == {"part-1.npy"}
    oracle.assert_same(read_store("o.zarr"), oracle.topk(x, 4000))


def test_a_nightly_line():
    save(*np.split(x := np.tile(X, (8, 1))[:93], 31)[:30])
    succeed(*APPEND)
    before = contents("o.zarr")
    assert "nothing was left to do" in succeed(*APPEND).err
    assert contents("o.zarr") == before
    save(x[90:] + 1, first=30)
    assert "--append" in fail(*JOB)
    with counted() as reads:
        outcome = succeed(*APPEND, "--json")
    assert reads == {"part-30.npy": 90}
    assert json.loads(outcome.out)["read_bytes"] == x[90:].nbytes
    oracle.assert_same(read_store("o.zarr"), oracle.topk(np.vstack([x[:90], x[90:] + 1]), 3, 0))


def save_days(number, days, dtype):
    time = pd.Timestamp("2001-10-05") + pd.to_timedelta(9 * np.asarray(days), "D")
    x = strategies.make("ties", (len(days), 3, 4), dtype, seed=number)
    blank = {"_FillValue": x[0, 0, 0]} if dtype == "i2" else {}
    cube = xr.Dataset({"v": (("time", "y", "x"), x, blank)}, {"time": time, "y": list("abc")})
    cube.to_netcdf(f"day-{number}.nc")


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ("--dim time -k 4", "f4"),
        ("--dim time -k 9 --by-magnitude", "i2"),
        ("--dim y -k 2", "i2"),
        ("--dim time,x -k 5 --smallest", "i4"),
        ("--dim time --groupby time.year -k 12", "i4"),
        ("--dim time --groupby time.month -k 4", "f4"),  # January comes before the old groups
        ("--dim time --groupby time.season -k 3", "i2"),
        ("--dim y --groupby y -k 1", "f4"),
    ],
)
def test_labelled_results(options, dtype):
    save_days(0, range(9), dtype)
    succeed("run", "day-*.nc", *options.split(), "-o", "o.zarr")
    for number, days in (1, range(9, 20)), (2, range(20, 60)):
        save_days(number, days, dtype)
        assert appended(f"run day-*.nc {options}").keys() == {f"day-{number}.nc"}


@pytest.mark.parametrize("joined", [0, 1])
def test_sparse_shards(joined):
    job = f"run part-*.npz -k 9 --concat-axis {joined}"
    for number, shard in enumerate(
        np.split(X * (strategies.make("normal", X.shape, "f4") > 0.8), 2, joined)
    ):
        scipy.sparse.save_npz(f"part-{number}.npz", scipy.sparse.csr_array(shard))
        assert appended(job).keys() == {f"part-{number}.npz"}


@pytest.mark.parametrize("options", ["", "--metric ip --exclude-self", "--exclude seen-*.npy"])
def test_knn(options):
    vectors = strategies.make("ties", (60, 3), "f4")
    job = f"knn queries-*.npy base-*.npy -k 9 {options}"
    save(vectors[:8], name="queries"), save(vectors[:10], name="base")
    save(np.arange(16).reshape(8, 2) % 10, name="seen")
    appended(job)
    save(vectors[10:40], first=1, name="base")
    assert "base-0.npy" not in appended(job)
    save(vectors[8:45], first=1, name="queries"), save(np.full((37, 2), 20), first=1, name="seen")
    assert "queries-0.npy" not in appended(job)
    save(vectors[45:], first=2, name="queries"), save(np.full((15, 2), -1), first=2, name="seen")
    save(vectors[40:], first=2, name="base")
    appended(job)


def test_knn_orders_scores_that_float32_cannot_tell_apart():
    np.save("q.npy", np.float32([[1, 1]]))
    for number, small in enumerate([2e-9, 1e-9, 3e-9, 1.5e-9]):
        save(np.float32([[1, small], [0, 0], [0, 0], [0, 0]]), first=number)
        succeed("knn", "q.npy", "part-*.npy", "-k", 4, "--metric", "ip", "-o", "o.zarr", "--append")
    assert [x.tolist() for x in read_store("o.zarr")] == [[[1, 1, 1, 1]], [[8, 0, 12, 4]]]


def save_table(number, name="part"):
    random, count = np.random.default_rng(number), 12
    table = {
        "score": random.integers(0, 9, count).astype("f4"),
        "vector": list(random.integers(0, 9, (count, 4)).astype("f4")),
        "id": [f"{name} {number}.{row}" if row % 5 else None for row in range(count)],
        "day": pd.to_datetime(random.integers(0, 999, count), unit="D"),
        "count": pd.array([None if number > 1 else 7, *range(1, count)], "Int32"),
        "shop": random.choice(list("zyxwvu"[: 2 * number + 2]), count),
    }
    pd.DataFrame(table).to_parquet(f"{name}-{number}.parquet")


@pytest.mark.parametrize(
    "job",
    [
        "run part-*.parquet --key score -k 10 --keep id,day,count",
        "run part-*.parquet --key score -k 5 --keep id,day,count --groupby shop",
        "run part-*.parquet --key vector -k 2 --keep id,day,count",
        "run part-*.parquet --key vector -k 9 --keep id,count --axis all",
        "knn query-0.parquet part-*.parquet -k 9 --keep id,count --queries-keep day "
        "--queries-key vector --base-key vector",
    ],
)
def test_kept_columns_of_old_winners_come_from_the_store(monkeypatch, job):
    taken, take = [], ParquetColumn.take

    def spy(column, positions):
        taken.extend(positions.tolist() if column.name in ("id", "day") else [])
        return take(column, positions)

    save_table(0), save_table(0, "query")
    appended(job)
    for number in 1, 2:  # the last gives "count" a null, and so another dtype
        save_table(number)
        with monkeypatch.context() as patch:
            patch.setattr(ParquetColumn, "take", spy)
            succeed(*job.split(), "-o", "o.zarr", "--append")
        assert min(taken, default=99) >= 12 * number
        taken.clear()
        assert not appended(job)


def test_kept_variables_along_either_axis():
    for number, shard in enumerate(np.split(X, 3)):
        ids = [f"id {number}.{row}" for row in range(4)]
        np.savez(f"part-{number}.npz", x=shard, id=ids, weight=np.arange(30) / 7)
        appended("run part-*.npz --key x --axis all -k 25 --keep id,weight")


def test_log_probabilities_of_more_rows():
    save(X[:5])
    appended("run part-*.npy -k 3 --logprobs")
    save(X[5:], first=1)
    assert appended("run part-*.npy -k 3 --logprobs").keys() == {"part-1.npy"}


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ("", lambda: save(-X[:4]), "part-0.npy has changed"),
        ("", lambda: save(X, first=1), "part-1.npy comes before"),
        ("", lambda: Path("part-2.npy").unlink(), "part-2.npy is no longer among the inputs"),
        ("", lambda: shutil.rmtree("o.zarr/indices/c"), "has lost indices/"),
        ("-k 50%", None, "-k 50% is a percentage"),
        ("--recall-target 0.5", None, "the windows of --recall-target"),
        ("--logprobs", None, "computed from whole rows"),
        ("--dim dim_0", lambda: shutil.rmtree("o.zarr/value/state"), "has lost value/state/"),
    ],
)
def test_what_cannot_be_right_is_refused(options, change, reason):
    save(X[:4]), save(X[4:8], first=2)
    job = [*APPEND[:2], *APPEND[4 if "dim" in options else 2 :], *options.split()]
    succeed(*job)
    save(X[8:], first=3), change and change()
    before = contents("o.zarr")
    assert reason in fail(*job)
    assert contents("o.zarr") == before


def test_other_options_and_outputs_are_refused():
    save(X, X)
    succeed(*JOB)
    save(X, first=2)
    assert "largest was True" in fail(*APPEND, "--smallest")
    assert "joined along axis 0" in fail(*APPEND, "--concat-axis", 1)
    assert "--overwrite" in fail(*APPEND, "--overwrite")
    assert ".zarr" in fail(*APPEND, "-o", "o.npz")
    assert ".zarr" in fail(*JOB[:-2], "--append")


@pytest.mark.parametrize("job", ["run part-*.npy -k 3 --axis 0", "knn x.npy part-*.npy -k 3"])
def test_a_store_without_a_kept_state_serves_only_if_its_arrays_are_enough(job):
    save(X[:6]), np.save("x.npy", X)
    appended(job)
    root = json.loads(Path("o.zarr/zarr.json").read_text())
    del root["attributes"]["dtopk"]["state"]
    root["attributes"]["dtopk"]["format_version"] = 2
    Path("o.zarr/zarr.json").write_text(json.dumps(root))
    save(X[6:], first=1)
    if job.startswith("knn"):
        assert "did not keep what that needs" in fail(*job.split(), "-o", "o.zarr", "--append")
    else:
        assert appended(job).keys() == {"part-1.npy"}


def test_an_append_that_stops_anywhere_is_finished_with_yet_another_shard(monkeypatch):
    monkeypatch.setattr(leaves, "WORK_PER_SAVE", 0)
    monkeypatch.setattr(leaves, "LEAST_SECONDS", 0)
    x = np.random.default_rng(0).normal(size=(300, 2)).cumsum(0)
    shards, config = iter(enumerate(np.split(x, 60))), {"dtopk.chunk-size": 48, "dtopk.threads": 1}

    def grow():
        number, shard = next(shards)
        save(shard, first=number)
        return oracle.topk(x[: 5 * number + 5], 3, 0)

    old = grow()
    succeed(*APPEND)
    with dask.config.set(config):
        for moment in itertools.count():
            new = grow()
            with failing_from(moment):
                if invoke(*APPEND).status == 0:
                    break
            assert any(np.array_equal(read_store("o.zarr")[1], own[1]) for own in (old, new))
            old = grow() if moment % 2 else new
            succeed(*APPEND)
            oracle.assert_same(read_store("o.zarr"), old)
    assert moment > 8


def test_a_first_run_that_never_ended_starts_over_with_more_shards(interrupt):
    save(X[:6])
    interrupt(APPEND, 0)
    save(X[6:], first=1)
    succeed(*APPEND)
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 3, 0))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_twenty_kills_each_leave_the_old_result_or_the_new(request, monkeypatch, place):
    """A labelled result has hidden arrays. Each shard is greater than those before it."""
    output = request.getfixturevalue("s3").url("o.zarr") if place == "s3" else "o.zarr"
    filesystem, path = fsspec.url_to_fs(output)
    x = np.random.default_rng(0).normal(size=(4000, 64)) + np.arange(4000)[:, None] / 20
    job = "run", "part-*.npy", "--dim", "dim_0", "-k", 5, "-o", output, "--append"
    monkeypatch.setenv("DASK_DTOPK__CHUNK_SIZE", "2048")

    def files():
        filesystem.invalidate_cache()
        with suppress(FileNotFoundError):
            return filesystem.find(path)

    def shards_in_result():
        filesystem.invalidate_cache()
        result = xr.open_zarr(output, chunks=None)
        count = len(result.attrs["dtopk"]["job"]["inputs"])
        found = result["value"].values, result["dim_0"].values.astype(np.int64)
        oracle.assert_same(found, oracle.topk(x[: 40 * count], 5, 0))
        return count

    save(x[:40])
    succeed(*job)
    moments, seen, span = random.Random(0), [], 0
    for number in range(1, 100):
        save(x[40 * number : 40 * number + 40], first=number)
        before = files()
        with Process(*DTOPK, *job, quiet=True) as run:
            eventually(lambda before=before: files() != before, "the job to write")
            began = time.monotonic()
            if not span:  # the first run shows how long they write
                run.wait_for("wrote")
                span = time.monotonic() - began
                continue
            time.sleep(moments.uniform(0, span))
            was_running = "wrote" not in run.log
            run.popen.kill()
        count = shards_in_result()
        assert count in (number, number + 1)
        seen += [count - number] * was_running
        succeed(*job)
        assert shards_in_result() == number + 1
        assert not any("draft" in file for file in files())
        if len(seen) == 20:
            break
    print(f"{seen.count(0)} kills left the old result, and {seen.count(1)} the new")
    assert len(seen) == 20
