"""`dtopk run`, `knn` and `info` on one machine: answers, outputs, resuming and mistakes."""

import json
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import dask
import distributed.system
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import dtopk
import dtopk.io.sources
from dtopk.cli.common import ProgressBar
from tests import oracle
from tests.commands import ROOT, fail, invoke, output_of, read_store, succeed
from tests.strategies import make

X = make("half-nan", (24, 3000), "f4")
RUN = ("run", "x.npy", "-k", 5)


@pytest.fixture(autouse=True)
def small_job(monkeypatch, tmp_path):
    """`x.npy` in the working directory, to be read in six blocks of four rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ProgressBar, "QUIET_SECONDS", 1000)
    monkeypatch.setattr(dtopk.io.sources, "SHORTEST_READ", 1000)
    np.save("x.npy", X)
    with dask.config.set({"dtopk.chunk-size.cpu": X[:4].nbytes, "dtopk.device": "cpu"}):
        yield


def read_npz(path):
    with np.load(path) as arrays:
        values, indices = arrays["values"], arrays["indices"]
    return values.view(ml_dtypes.bfloat16) if values.dtype == "V2" else values, indices


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


@pytest.mark.parametrize(("output", "read"), [("o.zarr", read_store), ("o.npz", read_npz)])
@pytest.mark.parametrize(
    ("dtype", "flags", "options"),
    [
        ("f4", "", {}),
        ("f4", "--axis 0 --smallest", {"axis": 0, "largest": False}),
        ("f4", "--axis all --nan total", {"axis": None, "nan": "total"}),
        (ml_dtypes.bfloat16, "--axis -2 --nan largest", {"axis": -2, "nan": "largest"}),
        ("M8[ns]", "--device auto", {}),
        ("?", "", {}),
    ],
)
def test_exact(output, read, dtype, flags, options):
    x = make("edges", (7, 9, 500), dtype)
    np.save("a.npy", x[:2])
    np.save("b.npy", np.asfortranarray(x[2:]))
    succeed("run", "a.npy", "b.npy", "-k", 6, "-o", output, *flags.split())
    oracle.assert_same(read(output), oracle.topk(x, 6, **options))


@pytest.mark.parametrize(("rows", "k"), [(0, 2), (3, 0)])
def test_empty_results(rows, k):
    np.save("x.npy", X[:rows])
    for output in ("o.zarr", "o.npz", "o.csv"):
        succeed("run", "x.npy", "-k", k, "-o", output)
    assert read_store("o.zarr")[0].shape == read_npz("o.npz")[1].shape == (rows, k)
    assert Path("o.csv").read_text() == "row,rank,index,value\n"
    assert succeed("run", "x.npy", "-k", k).out.split() == ["row", "rank", "index", "value"]


@pytest.mark.parametrize(("flags", "windows", "seed"), [("", 256, 0), ("--seed 7", 256, 7)])
def test_approximate(flags, windows, seed):
    succeed("run", "x.npy", "-k", 30, "--recall-target", 0.5, "-o", "o.npz", *flags.split())
    oracle.assert_same(read_npz("o.npz"), oracle.approx_topk(X, 30, windows, seed=seed))


def test_approximate_shard_of_a_longer_row():
    flags = "--recall-target", 0.95, "--reduction-input-size-override", 30_000
    succeed("run", "x.npy", "-k", 30, *flags, "-o", "o.npz")
    oracle.assert_same(read_npz("o.npz"), oracle.approx_topk(X, 30, 128))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ml_dtypes.bfloat16, "u8"])
def test_csv_reads_back_exactly(dtype):
    x = make("normal", (3, 40, 2), dtype)
    np.save("x.npy", x)
    succeed(*RUN, "--axis", 1, "-o", "o.csv")
    table = pd.read_csv("o.csv", dtype={"value": str})
    values, indices = (np.moveaxis(array, 1, -1).ravel() for array in oracle.topk(x, 5, 1))
    assert list(table) == ["row", "rank", "index", "value"]
    assert table[["row", "rank"]].to_numpy().tolist() == [list(at) for at in np.ndindex(6, 5)]
    oracle.assert_same(
        (np.array([json.loads(text) for text in table["value"]], dtype), table["index"].to_numpy()),
        (values, indices),
    )


@pytest.mark.parametrize("shape", [(24, 3000), (4, 2, 9000), (72000,)])
def test_first_rows_are_printed(shape):
    x = X.reshape(shape)
    np.save("x.npy", x)
    _, out, err = succeed(*RUN)
    table = np.loadtxt(out.splitlines()[1:])
    values, indices = (array.reshape(-1, 5)[:5].ravel() for array in oracle.topk(x, 5))
    oracle.assert_same((table[:, 3].astype("f4"), table[:, 2].astype(int)), (values, indices))
    assert ("first 5 of" in err) == (x.ndim > 1)


def test_progress_and_summary_go_to_standard_error(monkeypatch):
    monkeypatch.setattr(ProgressBar, "QUIET_SECONDS", 0)
    _, out, err = succeed(*RUN, "-o", "o.zarr")
    *progress, summary = err.splitlines()
    assert not out
    assert progress[-1].startswith("[##########] 100%")
    assert summary.startswith("281.25 kiB in ")
    assert summary.endswith("B/s, on the CPU; wrote 6 of 6 blocks to o.zarr")


def test_a_store_opens_in_xarray_and_as_an_input():
    np.save("x.npy", x := make("normal", (24, 3000), ml_dtypes.bfloat16))
    succeed(*RUN, "-o", "o.zarr")
    stored = [dtopk.read_array("o.zarr", key) for key in ("values", "indices")]
    oracle.assert_same(stored, oracle.topk(x, 5))
    assert xr.open_zarr("o.zarr", consolidated=False)["indices"].shape == (24, 5)


@pytest.fixture
def half_done(monkeypatch):
    """The arguments of a job that has failed after four of its six blocks."""
    zarr.create_array("x.zarr", data=X, chunks=(4, 3000))
    arguments = "run", "x.zarr", "-k", 5, "-o", "o.zarr"
    fetch = dtopk.io.sources.Zarr.fetch

    def flaky(source, box):
        if len(list(Path("o.zarr").glob("finished-*/*"))) == 4:
            raise OSError("the disk went away")
        return fetch(source, box)

    with monkeypatch.context() as patch, dask.config.set(num_workers=1):
        patch.setattr(dtopk.io.sources.Zarr, "fetch", flaky)
        assert "the disk went away" in fail(*arguments)
    return arguments


def test_a_second_run_writes_only_the_missing_blocks(half_done):
    assert "has not finished" in fail("run", "o.zarr", "--key", "values", "-k", 1)
    assert "has not finished" in fail("run", "o.zarr/values", "-k", 1)
    written = {file: file.stat().st_mtime_ns for file in Path("o.zarr").glob("*/c/*/*")}
    assert "wrote 2 of 6 blocks" in succeed(*half_done).err
    assert written == {file: file.stat().st_mtime_ns for file in written}
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))
    assert {path.name for path in Path("o.zarr").iterdir()} == {"values", "indices", "zarr.json"}
    assert "nothing was left to do" in succeed(*half_done).err
    shutil.rmtree("o.zarr/indices")
    assert "has lost its indices" in fail(*half_done)


def test_a_job_resumes_with_chunks_of_another_size(half_done):
    with dask.config.set({"dtopk.chunk-size.cpu": X[:12].nbytes}):
        assert "wrote 2 of 6 blocks" in succeed(*half_done).err
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))


def test_another_job_is_refused_until_it_overwrites(half_done):
    before = contents("o.zarr")
    assert "largest was True, and is now False" in fail(*half_done, "--smallest")
    assert "recall_target was None" in fail(*half_done, "--recall-target", 0.9)
    assert "its input is another" in fail(*RUN, "-o", "o.zarr")
    assert "k=9999" in fail("run", "x.zarr", "-k", 9999, "-o", "o.zarr", "--overwrite")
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

    metadata["attributes"]["dtopk"]["format_version"] = 2
    Path("old.zarr/zarr.json").write_text(json.dumps(metadata))
    assert "format version 2" in fail(*arguments, "old.zarr")


@pytest.mark.parametrize("output", ["theirs.zarr", "file.zarr", "file.npz", "file.csv"])
def test_what_is_not_ours_is_kept_without_overwrite(output):
    zarr.create_array("theirs.zarr", data=X)
    for name in ("file.zarr", "file.npz", "file.csv"):
        Path(name).write_text("precious")
    before = contents(".")
    assert "--overwrite" in fail(*RUN, "-o", output)
    assert contents(".") == before
    succeed(*RUN, "-o", output, "--overwrite")


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("in.npz", "./in.npz"),
        ("in.npz", "soft.npz"),
        ("in.npz", "hard.npz"),
        ("in.zarr", "in.zarr/"),
        ("in.zarr/x", "in.zarr"),
        ("in.zarr", "in.zarr/x/best.zarr"),
        ("file://{}/in.zarr", "in.zarr"),
        ("links.zarr", "in.zarr"),
    ],
)
def test_an_input_is_never_overwritten(tmp_path, source, output):
    np.savez("in.npz", X)
    zarr.create_array("in.zarr", name="x", data=X)
    Path("soft.npz").symlink_to("in.npz")
    Path("hard.npz").hardlink_to("in.npz")
    zarr.create_group("links.zarr")
    Path("links.zarr/x").symlink_to("../in.zarr/x")
    before = contents(".")
    line = fail("run", source.format(tmp_path), "-k", 5, "-o", output, "--overwrite")
    assert "overwrite the input" in line
    assert contents(".") == before


@pytest.mark.parametrize("output", ["folder.zarr", "link.zarr", "mixed.zarr", "linking.zarr"])
def test_overwrite_spares_what_is_not_a_store(output):
    Path("folder.zarr").mkdir()
    Path("link.zarr").symlink_to("folder.zarr")
    for store in "mixed.zarr", "linking.zarr":
        zarr.create_array(store, name="x", data=X)
    for folder in "folder.zarr", "mixed.zarr/x":
        Path(folder, "thesis.tex").write_text("precious")
    Path("linking.zarr/y").symlink_to("../mixed.zarr/x")
    before = contents(".")
    assert "no part of a Zarr store" in fail(*RUN, "-o", output, "--overwrite")
    assert contents(".") == before


@pytest.mark.parametrize("link", ["c", "c/0/0"])
def test_overwrite_spares_what_an_input_links_to(link):
    for store in "in.zarr", "o.zarr":
        zarr.create_array(store, data=X, chunks=X.shape)
    Path("in.zarr", link).rename("aside")
    Path("in.zarr", link).symlink_to(Path("o.zarr", link).absolute())
    before = contents(".")
    assert "overwrite the input" in fail("run", "in.zarr", "-k", 5, "-o", "o.zarr", "--overwrite")
    assert contents(".") == before


def test_a_failed_write_leaves_the_earlier_file():
    Path("o.csv").write_text("earlier")
    script = "import resource, dtopk.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    np.save("x.npy", X[:2, :200])
    command = "; dtopk.cli.main('run x.npy -k 200 -o o.csv --overwrite --device cpu'.split())"
    with pytest.raises(AssertionError, match=r"dtopk: cannot write .*o.csv: File too large"):
        output_of(sys.executable, "-B", "-c", script + command)
    assert {path.name for path in Path().iterdir()} == {"x.npy", "o.csv"}
    assert Path("o.csv").read_text() == "earlier"


def test_sigterm_during_a_write_leaves_no_draft(monkeypatch):
    monkeypatch.setattr(np, "savez", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert invoke(*RUN, "-o", "O.NPZ").status == 130
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


@pytest.mark.parametrize("output", ["o.npz", "o.csv"])
def test_a_result_too_large_for_memory_is_refused(monkeypatch, output):
    monkeypatch.setattr(distributed.system, "MEMORY_LIMIT", 1000)
    assert "write a .zarr instead" in fail(*RUN, "-o", output)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Missing option '-k'"),
        ("-k -3", "--smallest"),
        ("-k 3001", "k=3001 is larger than the row length n=3000"),
        ("-k 1 --axis 2", "axis 2 is out of bounds"),
        ("-k 1 --axis rows", "'rows' is neither an integer nor 'all'"),
        ("-k 1 --nan first", "'first' is not one of"),
        ("-k 1 --recall-target 95", "recall_target=95"),
        ("-k 1 --recall-target nan", "recall_target=nan"),
        ("-k 1 --recall-target 0.9 --reduction-input-size-override 7", "override=7 is below"),
        ("-k 1 --seed 3", "need --recall-target"),
        ("-k 1 -o o.txt", "must end in .zarr, .npz or .csv"),
        ("-k 1 -o absent/o.zarr", "absent: No such file or directory"),
        ("-k 1 -o /dev/null/o.csv", "/dev/null: Not a directory"),
        ("-k 1 -o memory://o.zarr", "not a URL"),
        ("-k 1 --cluster nowhere", "no cluster is up in nowhere"),
    ],
)
def test_a_mistake_gets_one_line(flags, cause):
    assert cause in fail("run", "x.npy", *flags.split())
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


@pytest.mark.skipif(find_spec("cupy") is not None, reason="needs a machine without CuPy")
def test_a_missing_gpu_comes_with_the_remedy():
    assert "CuPy" in (line := fail(*RUN, "--device", "gpu"))
    assert "pip install 'dtopk[cuda13]'" in line
    assert "pip install 'dtopk[cuda13]'" in succeed("info").out


def test_info_has_the_versions():
    assert ["dask", dask.__version__] in [line.split() for line in succeed("info").out.splitlines()]


@pytest.mark.parametrize("metric", ["l2", "ip", "cosine"])
def test_knn(metric):
    x = make("normal", (500, 40), "f8")
    np.savez("vectors.npz", queries=x[:200], base=x)
    files = "vectors.npz", "vectors.npz", "--queries-key", "queries", "--base-key", "base"
    arguments = "knn", *files, "-k", 4, "--metric", metric, "-o", "o.zarr"
    succeed(*arguments, "--exclude-self")
    unit = x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x
    scores = np.linalg.norm(x[:200, None] - x, axis=2) if metric == "l2" else unit[:200] @ unit.T
    np.fill_diagonal(scores, np.nan)
    expected = oracle.topk(scores, 4, largest=metric != "l2")
    np.testing.assert_allclose(read_store("o.zarr")[0], expected[0])
    np.testing.assert_array_equal(read_store("o.zarr")[1], expected[1])
    assert "nothing was left to do" in succeed(*arguments, "--exclude-self").err
    assert "exclude_self was True" in fail(*arguments)


def test_demo():
    out = output_of(sys.executable, ROOT / "examples/demo.py", DASK_DTOPK__DEVICE="cpu")
    assert "All 512 rows agree with a full sort" in out
