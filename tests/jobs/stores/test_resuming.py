"""Stores that a job left unfinished, and inputs that change under a job."""

import json
import os
import shutil
from pathlib import Path

import dask
import numpy as np
import pytest
import zarr

import dtopk.local
from tests import oracle
from tests.commands import ROOT, RUN, X, contents, fail, read_store, succeed

pytestmark = pytest.mark.usefixtures("small_job")


@pytest.fixture
def half_done(interrupt):
    """The arguments of a job that has failed after four of its six blocks."""
    zarr.create_array("x.zarr", data=X, chunks=X[:4].shape)
    interrupt(arguments := ("run", "x.zarr", "-k", 5, "-o", "o.zarr"), 4)
    return arguments


def test_a_second_run_writes_only_the_missing_blocks(half_done):
    assert "has not finished" in fail("run", "o.zarr", "--key", "values", "-k", 1)
    assert "no Zarr array" in fail("run", "o.zarr/values", "-k", 1)
    written = {file: file.stat().st_mtime_ns for file in Path("o.zarr").glob("*/c/*/*")}
    assert "wrote 2 of 6 blocks" in succeed(*half_done).err
    assert written == {file: file.stat().st_mtime_ns for file in written}
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))
    assert {path.name for path in Path("o.zarr").iterdir()} == {"values", "indices", "zarr.json"}
    assert "nothing was left to do" in succeed(*half_done).err
    shutil.rmtree("o.zarr/indices")
    assert "has lost indices/" in fail(*half_done)


def test_a_job_resumes_with_chunks_of_another_size(half_done):
    with dask.config.set({"dtopk.chunk-size": X[:12].nbytes}):
        assert "wrote 2 of 6 blocks" in succeed(*half_done).err
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))


def test_another_job_is_refused_until_it_overwrites(half_done):
    before = contents("o.zarr")
    assert "largest was True, and is now False" in fail(*half_done, "--smallest")
    assert "recall_target was None" in fail(*half_done, "--recall-target", 0.9)
    assert "its input was different" in fail(*RUN, "-o", "o.zarr")
    assert "k=99999" in fail("run", "x.zarr", "-k", 99999, "-o", "o.zarr", "--overwrite")
    zarr.open_array("x.zarr")[0, 0] = 99
    assert "has changed" in fail(*half_done)
    assert contents("o.zarr") == before
    succeed(*RUN, "--smallest", "-o", "o.zarr", "--overwrite")
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5, largest=False))
    assert not list(Path().glob(".*"))


def test_a_store_of_format_version_1_is_understood():
    """The fixture is two of three blocks of this job, with its input's path and stamp blanked."""
    x = np.arange(60, dtype=np.float32).reshape(6, 10) % 7
    np.save("x.npy", x)
    arguments = "run", "x.npy", "-k", 2, "-o"
    succeed(*arguments, "now.zarr")
    (now,) = zarr.open_group("now.zarr").attrs["dtopk"]["job"]["inputs"]
    shutil.copytree(ROOT / "tests/data/result-v1.zarr", "old.zarr")
    metadata = json.loads(Path("old.zarr/zarr.json").read_text())
    metadata["attributes"]["dtopk"]["job"]["inputs"][0] |= {n: now[n] for n in ("path", "stamp")}
    Path("old.zarr/zarr.json").write_text(json.dumps(metadata))
    assert "wrote 1 of 3 blocks" in succeed(*arguments, "old.zarr").err
    oracle.assert_same(read_store("old.zarr"), oracle.topk(x, 2))

    metadata["attributes"]["dtopk"]["format_version"] = 4
    Path("old.zarr/zarr.json").write_text(json.dumps(metadata))
    assert "format version 4" in fail(*arguments, "old.zarr")


@pytest.mark.parametrize("swap", [Path.replace, shutil.copy2])
def test_an_input_swapped_for_one_of_the_same_size_and_time(swap):
    np.save("other.npy", -X)
    shutil.copystat("x.npy", "other.npy")
    succeed(*RUN, "-o", "o.zarr")
    swap(Path("other.npy"), "x.npy")
    assert "has changed" in fail(*RUN, "-o", "o.zarr")


def test_a_resumed_store_is_the_same_to_the_byte(half_done):
    succeed(*half_done)
    succeed(*half_done[:-1], "calm.zarr")
    assert contents("o.zarr") == contents("calm.zarr")


@pytest.fixture
def meanwhile(monkeypatch):
    """Has something happen once, when a job has read its first part."""

    def arrange(event):
        select, events = dtopk.local.select, [event]

        def select_after(*arguments):
            if events:
                events.pop()()
            return select(*arguments)

        monkeypatch.setattr(dtopk.local, "select", select_after)

    with dask.config.set({"dtopk.threads": 1}):
        yield arrange


@pytest.mark.parametrize("output", ["o.zarr", "o.npz"])
@pytest.mark.parametrize("rows", [24, 3])
def test_an_input_that_is_replaced_during_the_job(meanwhile, output, rows):
    np.save("other.npy", -X[:rows])
    os.utime("other.npy", (0, 0))
    meanwhile(lambda: Path("other.npy").replace("x.npy"))
    assert "x.npy changed during the job" in fail(*RUN, "-o", output)
    assert not Path("o.npz").exists()
    assert output == "o.npz" or "has not finished" in fail("run", output, "-k", 1)


def test_blocks_from_missing_chunks_do_not_count_once_those_are_back(meanwhile):
    zarr.create_array("x.zarr", data=X, chunks=X[:4].shape)
    arguments = "run", "x.zarr", "-k", 5, "-o", "o.zarr"
    meanwhile(lambda: Path("x.zarr/c").rename("aside"))
    assert "changed during the job" in fail(*arguments)
    Path("aside").rename("x.zarr/c")
    assert "wrote 6 of 6 blocks" in succeed(*arguments).err
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))
