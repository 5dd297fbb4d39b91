"""A program that follows the docs of release one (fcc93f4), and must keep working. Never edit it.

python release_one.py FOLDER           # uses what the release stored there
python release_one.py FOLDER --store   # how that release made the folder
"""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr

import dtopk
import dtopk.xarray
from dtopk import SelectK, TopK, knn, patch_dask, take_along_axis, topk

X = (np.arange(6 * 300, dtype=np.float32).reshape(6, 300) * 37) % 101
BEST = np.argsort(-X, stable=True)[:, :4]
COMMANDS = {
    "exact.zarr": "run x.npy -k 4",
    "smallest.npz": "run x.npy x.npy -k 2 --axis 0 --smallest --nan largest",
    "whole.csv": "run x.npz --key x -k 3 --axis all",
    "about.npz": "run x.npy -k 9 --recall-target 0.5 --seed 7 --reduction-input-size-override 600",
    "nearest.npz": "knn x.npz x.npy --queries-key x -k 2 --metric ip --exclude-self",
}


def calls():
    options = {"largest": True, "sorted": True, "nan": "last", "split_every": 2}
    values, indices = result = topk(X, 4, -1, **options)
    assert isinstance(result, TopK)
    assert (indices == BEST).all()
    assert (take_along_axis(X, indices, axis=-1) == values).all()
    assert (dask.compute(*dtopk.topk(da.from_array(X, (2, 70)), 4))[1] == BEST).all()
    halves = [dtopk.topk(half, 4) for half in np.split(X, 2, 1)]
    assert (dtopk.merge(halves, 4, -1, offsets=[0, 150], largest=True, nan="last")[1] == BEST).all()
    assert (dtopk.approx_topk(X, 4, recall_target=1.0, aggregate_to_topk=True)[1] == BEST).all()
    assert (dtopk.xla.top_k(X, 4, axis=-1)[1] == BEST).all()
    assert (dtopk.xla.approx_min_k(-X, 4, -1, 1.0, -1, True)[1] == BEST).all()
    assert (dtopk.xla.approx_top_k([X], [-np.inf], 4, 1, "gt", 1.0)[0] == values).all()
    assert dtopk.xla.approx_top_k_reduction_output_size(10**5, 2, 100, 0.95, False) == (3200, 5)
    assert knn(X, X, 1, metric="l2", exclude_self=False)[1].ravel().tolist() == list(range(6))
    with patch_dask():
        assert (da.from_array(X, 100).argtopk(4).compute() == BEST).all()
    labelled = xr.DataArray(X, dims=("row", "day")).dtopk.topk(4, "day", rank_dim="place")
    assert (labelled.day.values == BEST).all()
    assert (dtopk.read_array("x.npz", "x", device="cpu").compute() == X).all()


def objects():
    plan = SelectK(6, 300, 4, "float32", sorted=True, index_dtype="int32", device="cpu")
    out = np.empty((6, 4), "float32"), np.empty((6, 4), "int32")
    assert (plan(X, out, None, None).indices == BEST).all()
    assert plan.workspace_bytes == 0
    return plan, dtopk.topk(X, 4), dtopk.approx_topk(X, 9, aggregate_to_topk=False, seed=3)


def contents(path):
    if path.suffix == ".csv":
        return path.read_text()
    arrays = np.load(path) if path.suffix == ".npz" else zarr.open_group(path, mode="r")
    return [(x.dtype, x.tolist()) for x in (arrays["values"][...], arrays["indices"][...])]


def main(folder, store=False):
    np.save("x.npy", X)
    np.savez("x.npz", x=X, other=X[0])
    calls()
    for name, words in COMMANDS.items():
        command = f"{words} -o {name} --overwrite --device cpu".split()
        subprocess.run([sys.executable, "-m", "dtopk", *command], check=True)
        if store:
            shutil.move(name, folder / name)
        else:
            assert contents(Path(name)) == contents(folder / name), name
    if store:
        (folder / "objects.pickle").write_bytes(pickle.dumps(objects()))

    plan, *results = pickle.loads((folder / "objects.pickle").read_bytes())
    assert plan == objects()[0] == SelectK.from_json(plan.to_json(), device="cpu")
    assert (plan(X).indices == BEST).all()
    for stored, result in zip(results, objects()[1:], strict=True):
        assert type(stored) is dtopk.TopK
        np.testing.assert_equal(stored._asdict(), result._asdict())
    assert (dtopk.read_array(folder / "exact.zarr", "indices").compute() == BEST).all()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), "--store" in sys.argv)
