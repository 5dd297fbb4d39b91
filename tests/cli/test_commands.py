"""`dtopk run`, `knn` and `info` on one machine: answers, outputs, resuming and mistakes."""

import json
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
import dtopk.jobs.job
from dtopk.cli.common import ProgressBar
from dtopk.cli.knn import knn
from dtopk.cli.run import run
from tests import oracle
from tests.commands import ROOT, RUN, X, fail, output_of, read_npz, read_store, succeed
from tests.strategies import make

pytestmark = pytest.mark.usefixtures("small_job")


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
    np.save("x.npy", x := X[:, :3000])
    succeed("run", "x.npy", "-k", 30, "--recall-target", 0.5, "-o", "o.npz", *flags.split())
    oracle.assert_same(read_npz("o.npz"), oracle.approx_topk(x, 30, windows, seed=seed))


def test_approximate_shard_of_a_longer_row():
    flags = "--recall-target", 0.95, "--reduction-input-size-override", 30_000
    np.save("x.npy", x := X[:, :3000])
    succeed("run", "x.npy", "-k", 30, *flags, "-o", "o.npz")
    oracle.assert_same(read_npz("o.npz"), oracle.approx_topk(x, 30, 128))


def test_approximate_over_a_whole_array_that_is_stored_in_tiles():
    zarr.create_array("x.zarr", data=X, chunks=(24, 1000))
    succeed("run", "x.zarr", "-k", 30, "--axis", "all", "--recall-target", 0.5, "-o", "o.npz")
    oracle.assert_same(read_npz("o.npz"), dtopk.approx_topk(X, 30, None, recall_target=0.5))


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


@pytest.mark.parametrize("shape", [(24, 16384), (4, 2, 49152), (393216,)])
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
    assert summary.startswith("1.50 MiB in ")
    assert summary.endswith("B/s, on the CPU; wrote 6 of 6 blocks to o.zarr")


def test_quiet_and_json(monkeypatch):
    monkeypatch.setattr(ProgressBar, "QUIET_SECONDS", 0)
    _, out, err = succeed(*RUN, "-o", "o.npz", "--quiet", "--json", "--device", "auto")
    expected = {"device": "cpu", "input_bytes": X.nbytes, "output": "o.npz", "shape": [24, 5]}
    assert not err
    assert json.loads(out).items() >= expected.items()
    _, out, err = succeed(*RUN, "--quiet", "--json")
    *table, summary = out.splitlines()
    assert (len(table), err, json.loads(summary)["output"]) == (26, "", None)


def test_version_and_help():
    assert succeed("--version").out == f"dtopk {dtopk.__version__}\n"
    for command in run, knn:
        text = " ".join(succeed(command.name, "--help").out.split())
        optional = [p for p in command.params if not (p.required or p.is_flag)]
        assert text.count("[default: ") == len(optional)
        assert f": dtopk {command.name} " in text.partition("Example")[2]


def test_a_fault_of_ours_is_not_blamed_on_the_input(monkeypatch):
    monkeypatch.setattr(dtopk.local, "select", lambda *_: {}["oops"])
    assert "KeyError('oops'), which is a fault of dtopk" in fail(*RUN)


def test_shards_join_along_any_axis_and_warn_of_their_order():
    for number, part in enumerate(np.array_split(X, 3, axis=1), 9):
        np.save(f"part-{number}.npy", part)
    flags = "-k", 5, "--concat-axis", 1, "--quiet"
    assert not succeed("run", "part-*.npy", *flags, "-o", "o.zarr").err
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))
    (line,) = succeed("run", *sorted(Path().glob("part-*")), *flags).err.splitlines()
    assert line.startswith("dtopk: warning: ")


def test_small_shards_share_blocks():
    for number, row in enumerate(X):
        np.save(f"part-{number}.npy", row[None])
    assert "wrote 6 of 6 blocks" in succeed("run", "part-*.npy", "-k", 5, "-o", "o.zarr").err
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))


@pytest.mark.parametrize("output", ["o.npz", "o.zarr", "o.csv", "o.nc"])
def test_endless_rows_without_entries_take_no_time(output):
    np.save("x.npy", np.empty((10**15, 0), "f4"))
    assert "larger than the row length" in fail("run", "x.npy", "-k", 1, "-o", output)
    succeed("run", "x.npy", "-k", 0, "-o", output)
    succeed("run", "x.npy", "-k", 0)


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "u8", "?", "M8[D]", "m8[ms]"])
def test_netcdf_and_parquet_hold_the_bare_result(dtype):
    pytest.importorskip("pyarrow")
    x = make("normal", (3, 40, 2), dtype)
    np.save("x.npy", x := (x.view("i8") % 10**5).view(dtype) if x.dtype.kind in "mM" else x)
    values, indices = oracle.topk(x, 5, 1)
    for output in "o.nc", "o.parquet":
        succeed(*RUN, "--axis", 1, "-o", output)
    saved, table = xr.load_dataset("o.nc", decode_timedelta=True), pd.read_parquet("o.parquet")
    assert list(table) == ["row", "rank", "index", "value"]
    for name, column, expected in ("values", "value", values), ("indices", "index", indices):
        np.testing.assert_array_equal(saved[name].values.astype(expected.dtype), expected)
        found = table[column].to_numpy().astype(expected.dtype)
        np.testing.assert_array_equal(found, np.moveaxis(expected, 1, -1).ravel())


@pytest.mark.parametrize("flags", ["", "-o o.npz", "-o o.csv", "-o o.zarr"])
def test_a_small_job_loads_nothing_heavy(flags):
    arguments = ["run", "x.npy", "-k", "5", *flags.split()]
    script = f"import sys, dtopk.cli; dtopk.cli.main({arguments}); print(*sys.modules)"
    heavy = {"dask.array", "distributed", "rich", "xarray", "numba", "cupy", "ml_dtypes", "h5py"}
    assert not heavy.intersection(output_of(sys.executable, "-c", script).split())


def test_a_store_opens_in_xarray_and_as_an_input():
    np.save("x.npy", x := make("normal", (24, 3000), ml_dtypes.bfloat16))
    succeed(*RUN, "-o", "o.zarr")
    stored = [dtopk.read_array("o.zarr", key) for key in ("values", "indices")]
    oracle.assert_same(stored, oracle.topk(x, 5))
    assert xr.open_zarr("o.zarr", consolidated=False)["indices"].shape == (24, 5)


@pytest.mark.parametrize("output", ["o.npz", "o.csv"])
def test_a_result_too_large_for_memory_is_refused(monkeypatch, output):
    monkeypatch.setattr(dtopk.jobs.job, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(distributed.system, "MEMORY_LIMIT", 1000)
    assert "write a .zarr instead" in fail(*RUN, "-o", output)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Missing option '-k'"),
        ("-k -3", "--smallest"),
        ("-k 16385", "k=16385 is larger than the row length n=16384"),
        ("-k 1 --axis 2", "axis 2 is out of bounds"),
        ("-k 1 --axis rows", "'rows' is neither an integer nor 'all'"),
        ("-k 1 --nan first", "'first' is not one of"),
        ("-k 1 --recall-target 95", "recall_target=95"),
        ("-k 1 --recall-target nan", "recall_target=nan"),
        ("-k 1 --recall-target 0.9 --reduction-input-size-override 7", "override=7 is below"),
        ("-k 1 --seed 3", "need --recall-target"),
        ("-k 1 -o o.txt", "must end in .zarr, .npz, .nc, .parquet or .csv"),
        ("-k 1 -o absent/o.zarr", "absent: No such file or directory"),
        ("-k 1 -o /dev/null/o.csv", "/dev/null: Not a directory"),
        ("-k 1 -o memory://o.npz", "only a .zarr can be written to a URL"),
        (f"-k 1 --axis {10**30}", "is out of bounds"),
        (f"-k {10**30}", "is larger than the row length"),
        ("-k 1 --axis 1 --dim dim_1", "--axis and --dim"),
        ("-k 1 --dim time", "'time'"),
        ("-k 1 --groupby time.year", "no array or column 'time.year'"),
        ("-k 1 --format csv", "'csv' is not one of"),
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


def test_demo():
    out = output_of(sys.executable, ROOT / "examples/demo.py", DASK_DTOPK__DEVICE="cpu")
    assert "All 512 rows agree with a full sort" in out
