"""The accessor's `quantile` and `dtopk quantile`, against xarray and NumPy."""

import os
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dtopk
import dtopk.xarray
from tests.commands import fail, succeed
from tests.strategies import make

Q = [0.5, 0.9, 0.1]
X = make("half-nan", (60, 4, 5), "f4")
REAL_FILES = sorted(Path(os.environ.get("REAL_FILES", "/nonexistent")).glob("*.nc"))
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")


def weather():
    days = xr.date_range("2000-01-01", periods=60, calendar="noleap")
    variables = {
        "rain": (("lat", "time"), make("bits", (4, 60), "i4") // 2),
        "land": ("lat", [True, False, True, True]),
        "tas": (("time", "lat", "lon"), X, {"units": "K"}),
        "scale": 2.0,
    }
    coords = {"time": days, "lat": [10, 20, 30, 40], "height": 2, "day": ("time", np.arange(60))}
    return xr.Dataset(variables, coords, {"title": "weather"})


def assert_agrees(ours, theirs):
    """xarray has float64 throughout, but subtracts neighbours in their own dtype."""
    ours = ours.compute(scheduler="sync")
    xr.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)
    assert ours.attrs.keys() == theirs.attrs.keys()


@pytest.mark.parametrize("chunks", [None, {"time": 25, "lat": 3}])
@pytest.mark.parametrize(
    ("q", "dim", "options"),
    [
        (Q, "time", {}),
        (0.3, ["lon", "time"], {"method": "nearest"}),
        ([0.3], "time", {"skipna": False}),
    ],
)
def test_the_accessor_gives_what_xarray_does(chunks, q, dim, options):
    dataset = weather()
    ours = dataset.chunk(chunks) if chunks else dataset
    result = ours.dtopk.quantile(q, dim, **options)
    assert (bool(result.chunks), list(result)) == (bool(chunks), list(dataset))
    assert_agrees(result, dataset.quantile(q, dim, **options))
    tas = ours.tas.dtopk.quantile(q, dim, **options)
    assert tas.name == "tas"
    assert_agrees(tas, dataset.tas.quantile(q, dim, **options))


def test_the_accessor_refuses_bad_input():
    with pytest.raises(ValueError, match="must name some of the dimensions"):
        weather().dtopk.quantile(0.5, "depth")
    with pytest.raises(ValueError, match="got q=50"):
        weather().tas.dtopk.quantile(50, "time")


@pytest.mark.parametrize("output", ["q.nc", "q.zarr"])
def test_the_command_on_labelled_files(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    tas = weather().tas
    for part in range(3):
        tas[20 * part : 20 * part + 20].to_netcdf(f"tas_{part}.nc")
    with dask.config.set({"dtopk.chunk-size": 400}):
        succeed("quantile", "tas_*.nc", "--dim", "time", "-q", "0.5,0.9,0.1", "-o", output)
    options = {"engine": "zarr", "consolidated": False} if "zarr" in output else {}
    with xr.open_dataset(output, **options) as result:
        assert_agrees(result.tas, tas.quantile(Q, "time"))


@pytest.mark.parametrize("chunk_size", [200, 1 << 20])
def test_the_command_on_bare_arrays(tmp_path, monkeypatch, chunk_size):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", x := X.reshape(4, 300))
    with dask.config.set({"dtopk.chunk-size": chunk_size}):
        succeed("quantile", "x.npy", "-q", "0.5,0.9", "-q", "0.1", "-o", "q.npz")
        succeed("quantile", "x.npy", "-q", "0.5,0.9,0.1", "--method", "lower", "-o", "q.csv")
        printed = succeed("quantile", "x.npy", "--axis", "all", "-q", "1").out
    with np.load("q.npz") as arrays:
        assert list(arrays) == ["values"]
        np.testing.assert_array_equal(arrays["values"], dtopk.quantile(x, Q))
    table = pd.read_csv("q.csv", dtype={"value": "f4"}).to_dict("list")
    values = np.nanquantile(x, Q, 1, method="lower").T.ravel().tolist()
    assert table == {"row": np.repeat(range(4), 3).tolist(), "quantile": Q * 4, "value": values}
    assert str(np.nanmax(x)) in printed


def test_the_command_along_earlier_quantiles(tmp_path):
    earlier = weather().tas.quantile(Q, "time")
    earlier.to_netcdf(path := tmp_path / "earlier.nc")
    succeed("quantile", path, "--dim", "quantile", "-q", "0.25,1", "-o", tmp_path / "q.nc")
    assert_agrees(xr.load_dataset(tmp_path / "q.nc").tas, earlier.quantile([0.25, 1], "quantile"))


def test_the_command_refuses_bad_input(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    assert "from 0 to 1, got q=99" in fail("quantile", path, "-q", "99")
    assert "not a list of numbers" in fail("quantile", path, "-q", "half")
    assert "out of bounds" in fail("quantile", path, "-q", "0.5", "--axis", "3")


@pytest.mark.parametrize("path", REAL_FILES, ids=lambda path: path.name)
def test_real_files(path, tmp_path):
    with xr.open_dataset(path) as dataset:
        for name, array in dataset.data_vars.items():
            if array.dtype.kind not in "fiu" or not array.ndim:
                continue
            dim, output = array.dims[0], tmp_path / f"{name}.nc"
            theirs = array.astype(np.float64).quantile(Q, dim)
            chunked = array.chunk({dim: -(-array.shape[0] // 3)})
            succeed(
                "quantile", path, "--key", name, "--dim", dim, "-q", "0.5,0.9,0.1", "-o", output
            )
            with xr.open_dataset(output) as written:
                for ours in (
                    array.dtopk.quantile(Q, dim),
                    chunked.dtopk.quantile(Q, dim),
                    written[name],
                ):
                    xr.testing.assert_allclose(ours, theirs, rtol=2e-7, atol=0)


def test_skipna_may_be_none_as_in_xarray():
    x = xr.DataArray([1, np.nan, 4], dims="time")
    assert x.dtopk.quantile(0.5, "time", skipna=None) == x.quantile(0.5, "time", skipna=None)


def test_a_variable_of_text_is_named():
    dataset = xr.Dataset({"heat": ("day", [1.0, 2.0]), "note": ("day", ["a", "b"])})
    with pytest.raises(TypeError, match="the variable 'note' holds text"):
        dataset.dtopk.quantile(0.5, "day")
