"""`dtopk run` with `--by-magnitude` and `--logprobs`."""

import dask
import numpy as np
import pytest
import xarray as xr

from tests import oracle
from tests.commands import fail, read_store, succeed
from tests.strategies import make

X = make("normal", (6, 900), np.float16)


@pytest.fixture(autouse=True)
def in_small_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    with dask.config.set({"dtopk.chunk-size": 1000}):
        yield


def test_both_options_reach_a_store_and_its_record(device):
    run = "run", "x.npy", "-k", 5, "--device", device.name, "-o", "best.zarr"
    succeed(*run, "--by-magnitude")
    oracle.assert_same(read_store("best.zarr"), oracle.topk(X, 5, by_magnitude=True))
    assert "--overwrite" in fail(*run, "--logprobs")
    succeed(*run, "--logprobs", "--overwrite")
    oracle.assert_logprobs(read_store("best.zarr"), oracle.topk_logprobs(X, 5), X.dtype)


def test_logprobs_keep_the_labels_but_not_the_units():
    coords, attributes = {"token": np.arange(900) * 2}, {"units": "K", "valid_min": -9}
    xr.DataArray(X.astype("f4"), coords, ("row", "token"), "x", attributes).to_netcdf("x.nc")
    succeed("run", "x.nc", "--dim", "token", "-k", 5, "--logprobs", "-o", "best.nc")
    best = xr.load_dataset("best.nc").x
    assert not best.attrs
    found = best.values, best.token.values // 2
    oracle.assert_logprobs(found, oracle.topk_logprobs(X, 5), X.dtype)


@pytest.mark.parametrize(
    "options",
    [
        "--logprobs --smallest",
        "--logprobs --by-magnitude",
        "--logprobs --nan total",
        "--logprobs --recall-target 0.9",
        "--by-magnitude --recall-target 0.9",
    ],
)
def test_options_that_do_not_go_together_are_named(options):
    first, second, *_ = words = options.split()
    assert f"{first} cannot be combined with {second}" in fail("run", "x.npy", "-k", 5, *words)
