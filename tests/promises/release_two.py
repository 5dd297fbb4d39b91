"""A program that follows the docs of release two (5a2a96c), and must keep working. Never edit it.

python release_two.py FOLDER           # uses what the release stored there
python release_two.py FOLDER --store   # how that release made the folder
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
import zarr

import dtopk
import dtopk.xarray

X = (np.arange(6 * 40, dtype=np.float32).reshape(6, 40) * 37) % 101
BEST = np.argsort(-X, stable=True)[:, :3]
DAYS = xr.date_range("2020-01-01", periods=40)
HEAT = xr.DataArray(X, {"site": list(range(6)), "time": DAYS}, ["site", "time"], "heat")
JOBS = {"bare": "--key heat -k 3", "labelled": "--key heat --dim time -k 3"}


def calls():
    assert dtopk.__version__
    assert dtopk.topk(X, 2, lengths=np.ones(6, int)).indices.tolist() == [[0, -1]] * 6
    assert (dtopk.topk(X, 1, starts=np.full(6, 39)).values[:, 0] == X[:, 39]).all()
    padded = dtopk.topk(X, 2, where=np.arange(40) == 7).indices
    assert (dtopk.take_along_axis(X, padded, fill_value=0)[:, 1] == 0).all()
    by_label = dtopk.group_topk(X.ravel(), 3, np.arange(240) // 40, num_groups=6)
    by_offset = dtopk.group_topk(X.ravel(), 3, offsets=np.arange(7) * 40)
    assert (by_label.indices % 40 == BEST).all()
    assert (by_offset.values == by_label.values).all()

    index, own = dtopk.Index(X, metric="l2"), np.arange(6)[:, None]
    assert index.nbytes >= 0
    assert (index.search(X, 1).indices == own).all()
    assert (index.search(X, 1, exclude=own).indices != own).all()
    assert (dtopk.knn(X, X, 1, where=np.arange(6) == 4).indices == 4).all()

    assert (dtopk.xla.approx_max_k(X, 3, recall_target=1.0)[1] == BEST).all()
    (values,) = dtopk.xla.approx_top_k_fallback([X], [-np.inf], 3, 1, "gt", 1.0)
    assert (values == by_label.values).all()
    monthly = HEAT.dtopk.topk(1, "time", groupby="time.month")
    assert (monthly.sel(month=1).values[:, 0] == X[:, :31].max(1)).all()
    hottest = dtopk.xarray.encode_dates(HEAT.to_dataset().dtopk.topk(3, "time", by="heat"))
    assert (hottest.heat.values == values).all()

    np.save("part-2.npy", X[:, :10])
    np.save("part-10.npy", X[:, 10:])
    x = dtopk.read_array("part-*.npy", format="npy", concat_axis=1, storage_options=None)
    assert isinstance(x, da.Array)
    assert (dtopk.topk(x, 3).indices.compute() == BEST).all()
    assert callable(dtopk.connect)


def objects():
    plan = dtopk.SelectK(6, 40, 3, "float32", index_dtype="int32", device="cpu")
    return plan, dtopk.topk(X, 3), dtopk.topk(X, 3, lengths=np.arange(6))


def run(job, output):
    """How many blocks the command wrote, or None if it failed. A block is two rows."""
    command = f"run x.zarr {JOBS[job]} -o {output} --device cpu --json".split()
    config = {"DASK_DTOPK__CHUNK_SIZE": str(X[:2].nbytes), "DASK_DTOPK__THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "dtopk", *command], env=os.environ | config, stdout=subprocess.PIPE
    )
    return None if done.returncode else json.loads(done.stdout)["blocks_written"]


def reset_times():
    """Git keeps no times, and a store records those of its input."""
    for file in Path("x.zarr").rglob("*"):
        os.utime(file, (0, 0))


def copy(source, target, old_path, new_path):
    """A store also records the full path of its input."""
    root = shutil.copytree(source, target) / "zarr.json"
    root.write_text(root.read_text().replace(old_path, new_path))


def store(folder):
    HEAT.to_zarr("x.zarr", encoding={"heat": {"chunks": (2, 40)}}, consolidated=False)
    shutil.copytree("x.zarr", folder / "x.zarr")
    for state in "complete", "unfinished":
        if state == "unfinished":
            (chunk := Path("x.zarr/heat/c/1/0")).write_bytes(bytes(chunk.stat().st_size))
        reset_times()
        for job in JOBS:
            run(job, name := f"{job}-{state}.zarr")
            copy(name, folder / name, str(Path.cwd()), "FOLDER")
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects()))
    (folder / "plan.json").write_text(objects()[0].to_json())


def use(folder):
    plan, *results = pickle.loads((folder / "objects.pickle").read_bytes())
    from_json = dtopk.SelectK.from_json((folder / "plan.json").read_text(), device="cpu")
    assert plan == from_json == objects()[0]
    assert (plan(X).indices == BEST).all()
    for stored, result in zip(results, objects()[1:], strict=True):
        assert type(stored) is dtopk.TopK
        np.testing.assert_equal(stored._asdict(), result._asdict())

    shutil.copytree(folder / "x.zarr", "x.zarr")
    reset_times()
    values = np.take_along_axis(X, BEST, 1)
    for state, blocks in ("complete", 0), ("unfinished", 2):
        for job in JOBS:
            name = Path(f"{job}-{state}.zarr")
            copy(folder / name, name, "FOLDER", str(Path.cwd()))
            assert run(job, name) == blocks, name
        bare, labelled = f"bare-{state}.zarr", f"labelled-{state}.zarr"
        assert zarr.open_group(bare).attrs["dtopk"]["complete"]
        assert (zarr.open_group(bare)["values"][...] == values).all()
        assert (dtopk.read_array(bare, "indices").compute() == BEST).all()
        assert (dtopk.read_array(labelled, "heat").compute() == values).all()
        heat = xr.open_zarr(labelled).heat
        assert (heat.values == values).all()
        assert (heat.time.values == DAYS.values[BEST]).all()
        assert heat.site.values.tolist() == list(range(6))


if __name__ == "__main__":
    calls()
    (store if "--store" in sys.argv else use)(Path(sys.argv[1]).resolve())
