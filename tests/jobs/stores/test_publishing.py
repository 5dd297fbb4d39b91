"""A store holds one whole result, whenever a run is killed and whatever another run does."""

import itertools
import random
import signal
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import dask
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr

import dtopk
from dtopk.cli import report
from dtopk.cli.run import run as command
from dtopk.jobs.outputs.contents import Bare
from dtopk.jobs.stores.draft import Draft
from dtopk.jobs.stores.folders import LocalFolder, RemoteFolder
from dtopk.jobs.stores.store import Store
from tests import oracle
from tests.commands import RUN, Process, contents, fail, read_store, succeed
from tests.s3 import s3, s3_endpoint

__all__ = ["s3", "s3_endpoint"]

SMALL = np.random.default_rng(0).permutation(6 * 8192).reshape(6, 8192).astype("f4")
ANSWERS = {
    "": oracle.topk(SMALL, 5),
    "--smallest": oracle.topk(SMALL, 5, largest=False),
    "-k4": oracle.topk(SMALL, 4),
}


@pytest.fixture(autouse=True)
def three_blocks(small_job, monkeypatch):
    np.save("x.npy", SMALL)
    monkeypatch.setattr(report, "_sigterm_as_ctrl_c", nullcontext)  # for runs in threads
    with dask.config.set({"dtopk.chunk-size": SMALL[:2].nbytes, "dtopk.threads": 1}):
        yield


@pytest.fixture
def new_output(request):
    """Makes the name of an output on disk, at a URL in memory, or on S3."""
    if request.param == "s3":
        start = request.getfixturevalue("s3").url()
    else:
        start = {"disk": "", "memory": "memory://"}[request.param]
    return lambda: f"{start}{uuid.uuid4().hex}.zarr"


def on(*places):
    return pytest.mark.parametrize("new_output", places, indirect=True)


def run(output, flag, overwrite=True):
    """Whether the job succeeds. Any thread may call this."""
    words = [*RUN[1:], *flag.split(), "-o", output, "--quiet", *["--overwrite"] * overwrite]
    try:
        command.main(list(map(str, words)), standalone_mode=False)
    except OSError:
        return False
    return True


def answer_in(output, everyone=False):
    """The flag of the job whose whole result a store holds."""
    readings = [read_store(output)]
    if everyone:
        dataset = xr.open_zarr(output, chunks=None)
        readings.append([dataset[name].values for name in ("values", "indices")])
        readings.append(
            [dtopk.read_array(output, name).compute() for name in ("values", "indices")]
        )
    (flag,) = (f for f, answer in ANSWERS.items() if np.array_equal(answer[1], readings[0][1]))
    for reading in readings:
        oracle.assert_same(reading, ANSWERS[flag])
    return flag


def files_of(output):
    filesystem, path = fsspec.url_to_fs(output)
    filesystem.invalidate_cache()
    return filesystem.find(path)


@contextmanager
def before_each_change(event):
    """Calls `event` with the number of each write or deletion in a store, just before it."""
    numbers = itertools.count()

    def announced(change):
        def announcing(*arguments, **options):
            event(next(numbers))
            return change(*arguments, **options)

        return announcing

    with pytest.MonkeyPatch.context() as patch:
        for kind, name in itertools.product([LocalFolder, RemoteFolder], ["write", "delete"]):
            patch.setattr(kind, name, announced(getattr(kind, name)))
        yield


def failing_from(moment):
    def event(number):
        if number >= moment:
            raise OSError("the disk is full")

    return before_each_change(event)


@on("disk")
def test_an_overwrite_that_stops_anywhere_leaves_the_old_result_or_the_new(new_output):
    output, seen = new_output(), []
    for moment in itertools.count():
        assert run(output, "-k4")
        with failing_from(moment):
            if run(output, "--smallest"):
                break
        seen.append(answer_in(output, everyone=True))
        assert run(output, "--smallest", overwrite=False) == (moment > 0)
        if moment:
            assert answer_in(output) == "--smallest"
            assert len(files_of(output)) == 3 + 2 * 3
            oracle.assert_same(
                [zarr.load(f"{output}/{n}") for n in ("values", "indices")], ANSWERS["--smallest"]
            )
    assert [flag for flag, _ in itertools.groupby(seen)] == ["-k4", "--smallest"]


@on("disk", "s3")
def test_a_damaged_input_leaves_the_old_result(new_output):
    output = new_output()
    assert run(output, "")
    zarr.create_array("x.zarr", data=-SMALL, chunks=SMALL[:2].shape)
    Path("x.zarr/c/1/0").write_bytes(b"damaged")
    assert "cannot read" in fail("run", "x.zarr", "-k", 5, "-o", output, "--overwrite")
    assert answer_in(output, everyone=True) == ""
    assert "nothing was left to do" in succeed(*RUN, "-o", output).err


@on("disk", "s3")
def test_an_unfinished_store_opens_in_no_reader(new_output, interrupt):
    days = xr.date_range("2020-01-01", periods=SMALL.shape[1])
    xr.DataArray(SMALL, {"time": days}, ["site", "time"], "heat").to_netcdf("x.nc")
    interrupt(job := ("run", "x.nc", "--dim", "time", "-k", 2, "-o", output := new_output()), 1)
    for reader in xr.open_zarr, zarr.open_group, zarr.open, dtopk.read_array:
        with pytest.raises((TypeError, ValueError), match=r"has.not.finished"):
            reader(output)
    with pytest.raises(FileNotFoundError):
        zarr.open_array(f"{output}/heat", mode="r")
    assert "resuming: 1 of" in succeed(*job).err
    np.testing.assert_equal(xr.open_zarr(output).heat.values, ANSWERS[""][0][:, :2])


def test_the_labels_of_the_old_result_stay_with_it():
    def save(number):
        labels = {"site": np.arange(6) * number, "height": 2.5 * number, "model": f"m{number}"}
        labels["issued"] = np.datetime64("2020-01-01", "ns") + np.timedelta64(number, "D")
        heat = xr.DataArray(SMALL + number, labels, ["site", "day"], "heat")
        heat.to_netcdf("x.nc")
        return heat[:, 0].copy(data=heat.max("day")).expand_dims("nth", axis=1)

    job, old = ("run", "x.nc", "--dim", "day", "-k", 1, "-o", "o.zarr", "--overwrite"), None
    for number in range(4):
        new = save(number)
        if old is not None:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("dtopk.jobs.stores.layout.StoreLayout.root", lambda *_: 1 / 0)
                fail(*job)
            xr.testing.assert_equal(xr.open_zarr("o.zarr").heat.drop_vars("day"), old)
        succeed(*(job[:-1] if number else job))
        xr.testing.assert_equal(xr.open_zarr("o.zarr").heat.drop_vars("day"), old := new)


@on("disk", "s3")
def test_a_result_that_has_lost_a_chunk(new_output):
    output = new_output()
    assert run(output, "")
    filesystem, path = fsspec.url_to_fs(output)
    filesystem.rm(f"{path}/values/c/1/0")
    for arguments in (output, "values"), (f"{output}/values",):
        with pytest.raises(OSError, match="has lost a chunk"):
            dtopk.read_array(*arguments).compute()
    assert np.isnan(read_store(output)[0][2:4]).all()
    assert "has lost values/c/1/0" in fail(*RUN, "-o", output)


@pytest.mark.parametrize(
    ("job", "name"),
    [("quantile --dim day -q 0.5", "heat"), ("run -k 1 --keep id", "id")],
)
def test_quantiles_and_kept_columns_that_have_lost_a_chunk(job, name):
    xr.Dataset({"heat": (["site", "day"], SMALL), "id": ("site", np.arange(6))}).to_netcdf("x.nc")
    succeed(*job.split(), "x.nc", "--key", "heat", "-o", "o.zarr")
    Path(f"o.zarr/{name}/c/0/0").unlink()
    with pytest.raises(OSError, match="has lost a chunk"):
        dtopk.read_array("o.zarr", name).compute()


def test_a_copy_by_xarray_may_leave_out_chunks_of_nan():
    np.save("x.npy", np.full((2, 9), np.nan))
    assert run("o.zarr", "")
    xr.open_zarr("o.zarr").to_zarr("copy.zarr", consolidated=False)
    assert not Path("copy.zarr/values/c/0/0").exists()
    assert np.isnan(dtopk.read_array("copy.zarr", "values").compute()).all()


def test_a_chunk_with_a_wrong_bit_is_refused_by_zarr():
    assert run("o.zarr", "")
    data = bytearray((chunk := Path("o.zarr/values/c/0/0")).read_bytes())
    data[len(data) // 2] ^= 1
    chunk.write_bytes(data)
    with pytest.raises(RuntimeError, match="checksum"):
        read_store("o.zarr")


def test_blocks_may_cut_the_ranks(monkeypatch, interrupt):
    begin = Store.begin
    monkeypatch.setattr(Store, "begin", lambda store, chunks: begin(store, (chunks[0], 2)))
    interrupt(job := (*RUN, "-o", "o.zarr"), 6)
    min(Path("o.zarr").glob("indices/c/*/1")).unlink()
    assert "resuming: 5 of 9 blocks" in succeed(*job).err
    assert answer_in("o.zarr", everyone=True) == ""


def test_a_result_of_one_number_is_written_beside_the_old_one(tmp_path):
    spec = SimpleNamespace(spliced=lambda *_: (), batch=(), answer=())
    spec.reduction, spec.output_axes = None, ()
    spec.outputs = [
        SimpleNamespace(name="top", dtype=SMALL.dtype, is_masked=False, is_position=False)
    ]
    for number in range(4):
        store = Store(LocalFolder(tmp_path / "o.zarr"), {}, Bare(spec))
        store.begin(())
        store.draft.write(*store.missing(), {"top": np.float32(number)})
        assert not number or zarr.open_group("o.zarr")["top"][()] == number - 1
        store.finish()
        assert zarr.open_group("o.zarr")["top"][()] == number


def test_a_foreign_store_stays_until_the_result_is_whole(interrupt):
    zarr.create_array("o.zarr", name="values", data=SMALL, zarr_format=2)
    before = contents("o.zarr")
    interrupt((*RUN, "-o", "o.zarr", "--overwrite"), 2)
    assert contents("o.zarr").items() > before.items()
    succeed(*RUN, "-o", "o.zarr")
    assert answer_in("o.zarr") == ""
    assert not contents("o.zarr").keys() & before.keys()


@pytest.mark.parametrize(
    ("new_output", "moments"),
    # Change 12 publishes. Only S3 can refuse that at the last instant.
    [("memory", [0, 3, 11, 13, 16]), ("s3", [12])],
    indirect=["new_output"],
)
def test_a_run_that_another_overtakes_spoils_nothing(new_output, moments):
    for moment in moments:
        output, second = new_output(), []
        assert run(output, "-k4")

        def overtake(number, moment=moment, output=output, second=second):
            if number == moment:
                second.append(run(output, "--smallest"))

        with before_each_change(overtake):
            assert (run(output, ""), second) == (moment > 12, [True])
        assert answer_in(output) == "--smallest"


@on("memory", "s3")
def test_a_late_write_does_not_replace_a_chunk_of_a_later_run(new_output, monkeypatch):
    """After three more runs, the names of its chunks are those of the result again."""
    output, put = new_output(), Draft.put

    def put_late(*arguments):
        monkeypatch.setattr(Draft, "put", put)
        assert all(run(output, "--smallest") for _ in range(3))
        put(*arguments)

    monkeypatch.setattr(Draft, "put", put_late)
    assert not run(output, "")
    assert answer_in(output) == "--smallest"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@on("s3")
def test_a_hundred_races(new_output, monkeypatch):
    """Both runs look at the output, and then go on after a random delay each."""
    delays, together, look = random.Random(0), threading.Barrier(2), Store.__init__

    def look_together(*arguments):
        look(*arguments)
        together.wait(60)
        time.sleep(max(0, delays.uniform(-0.1, 0.2)))

    flags, successes = ("", "--smallest"), 0
    for race in range(100):
        if race % 4 == 0:  # the other three overwrite what the last has left
            output, answer = new_output(), None
        with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
            patch.setattr(Store, "__init__", look_together)
            outcomes = list(pool.map(run, [output] * 2, flags, [race % 4 > 0] * 2))
        assert sum(outcomes) <= 1
        answer = flags[outcomes.index(True)] if any(outcomes) else answer
        assert answer is None or answer_in(output) == answer
        successes += sum(outcomes)
    print(f"{successes} of 100 races had a winner")
    assert successes >= 90


KILLED = """
import os, signal, sys, threading, dtopk.cli
from tests.jobs.stores.test_publishing import before_each_change

moment, delay, *command = sys.argv[1:]
kill = threading.Timer(float(delay), os.kill, [os.getpid(), signal.SIGKILL])
with before_each_change(lambda number: number == int(moment) and kill.start()):
    dtopk.cli.main(command)
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
@on("disk", "s3")
def test_twenty_kills_during_an_overwrite(new_output):
    """Each comes within a millisecond of one of the run's 18 changes to the store."""
    output, delays, seen = new_output(), random.Random(0), []
    config = {"DASK_DTOPK__CHUNK_SIZE": str(SMALL[:2].nbytes), "DASK_DTOPK__DEVICE": "cpu"}
    for moment in range(20):
        assert run(output, "-k4")
        job = moment % 18, delays.uniform(0, 0.001), *RUN, "-o", output, "--overwrite"
        with Process(sys.executable, "-c", KILLED, *job, quiet=True, **config) as process:
            assert process.finish(300) == -signal.SIGKILL
        seen.append(answer_in(output, everyone=True))
    print(f"{seen.count('-k4')} kills left the old result, and {seen.count('')} the new")
    assert set(seen) == {"-k4", ""}
