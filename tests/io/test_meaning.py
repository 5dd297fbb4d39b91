"""Nothing is misread in silence: missing entries, dates, shards that disagree, absent parts."""

import os
import warnings
from functools import partial
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import dtopk
from dtopk.io.storage.errors import InputWarning
from tests import commands
from tests.io.reading import assert_identical, read, refusal

FORMATS = ["NETCDF4", "NETCDF3_64BIT_DATA"]


def save_entries(entries, dtype, format, fill_value=None, **attributes):
    """None is an entry that is never written."""
    with netCDF4.Dataset("x.nc", "w", format=format) as file:
        file.createDimension("day", len(entries))
        variable = file.createVariable("x", dtype, "day", fill_value=fill_value)
        for place, entry in enumerate(entries):
            if entry is not None:
                variable[place] = entry
        variable.setncatts(attributes)


def winners(*arguments):
    commands.succeed("run", *arguments, "-o", "o.npz", "--overwrite")
    return commands.read_npz("o.npz")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u2"])
def test_entries_never_written_rank_last(format, dtype):
    save_entries([3, None, 7, 5, None, 1], dtype, format)
    assert winners("x.nc", "-k", 2)[1].tolist() == [2, 3]
    values, indices = winners("x.nc", "-k", 2, "--smallest")
    assert (indices.tolist(), values.dtype) == ([5, 0], dtype)


@pytest.mark.parametrize("format", FORMATS)
def test_entries_outside_the_valid_range_rank_last(format):
    save_entries([3, 900, 7, -5], "f4", format, valid_range=np.float32([0, 100]))
    assert_identical(read("x.nc"), np.float32([3, np.nan, 7, np.nan]))


@pytest.mark.parametrize("format", FORMATS)
def test_large_integers_with_a_fill_value_keep_their_precision(format):
    save_entries([2**60 + 1, 2**60 + 2, None], "i8", format, 2**62)
    assert [x.tolist() for x in winners("x.nc", "-k", 1)] == [[2**60 + 2], [1]]


@pytest.mark.parametrize("name", ["x.nc", "x.zarr"])
def test_dates_past_2262(name):
    data = xr.Dataset({"x": ("day", dates := np.array(["2000", "2500", "2100"], "M8[s]"))})
    data.to_netcdf(name) if name == "x.nc" else data.to_zarr(name, consolidated=False)
    values, indices = winners(name, "-k", 3)
    assert indices.tolist() == [1, 2, 0]
    assert (values == dates[indices]).all()


def test_days_since_the_year_one():
    attributes = {"units": "days since 0001-01-01", "calendar": "proleptic_gregorian"}
    save_entries([730119, 737424], "i4", "NETCDF4", **attributes)
    assert (read("x.nc") == np.array(["2000", "2020"], "M8[D]")).all()


@pytest.mark.parametrize(("fill", "last"), [("NaN", 3), ("3", np.nan), (3, np.nan)])
def test_spellings_of_a_fill_value_in_zarr(fill, last):
    zarr.create_array("x.zarr", data=np.array([1, np.nan, 3]), attributes={"_FillValue": fill})
    assert_identical(read("x.zarr"), np.array([1, np.nan, last]))


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_helper_variables_need_no_key(format):
    variables = {
        "heat": ("time", [1.0, 3.0], {"grid_mapping": "pole"}),
        "pole": ("one", [0.0]),
        "edges": (("time", "side"), np.zeros((2, 2))),
    }
    data = xr.Dataset(variables, {"time": ("time", [0.0, 1.0], {"bounds": "edges"})})
    data.to_netcdf("x.nc", format=format)
    assert read("x.nc").tolist() == [1, 3]


def test_a_file_with_strings_that_this_process_holds_open():
    xr.Dataset({"x": ("city", [1.0, 3.0])}, {"city": ["Iqaluit", "Montréal"]}).to_netcdf("x.nc")
    with netCDF4.Dataset("x.nc") as file:
        for _ in range(3):
            assert "Montréal" in commands.succeed("run", "x.nc", "--dim", "city", "-k", 1).out
            assert file["city"][1] == "Montréal"


def test_dimensions_in_another_order_are_transposed():
    x = xr.DataArray(np.arange(36.0).reshape(4, 3, 3), dims=("time", "y", "x"), name="x")
    x[:2].to_netcdf("a.nc")
    x[2:].transpose("time", "x", "y").to_netcdf("b.nc")
    assert_identical(read(["a.nc", "b.nc"]), x.values)
    x[2:].rename(y="row").to_netcdf("c.nc")
    assert all(word in refusal(["a.nc", "c.nc"]) for word in ("a.nc", "c.nc", "row"))


def test_coordinates_must_agree_to_rounding():
    for name, lat in ("a", [0.1, 60]), ("b", [60, 0.1]), ("c", np.float32([0.1, 60])):
        xr.DataArray([[1, 9]], {"lat": lat}, ("time", "lat")).to_netcdf(f"{name}.nc")
    assert all(word in refusal(["a.nc", "b.nc"]) for word in ("a.nc", "b.nc", "their lat differs"))
    assert read(["a.nc", "c.nc"]).shape == (2, 2)


def test_files_join_along_the_dimension_that_differs_in_its_order():
    days = xr.date_range("2000", periods=12, freq="100D")
    x = xr.DataArray(np.arange(60.0).reshape(5, 12) % 7, {"location": range(5), "time": days})
    for name, start in zip("cab", (0, 4, 8), strict=True):  # each counts from its own first day
        x[:, start : start + 4].rename("x").to_netcdf(f"{name}.nc")
    commands.succeed("run", "?.nc", "--dim", "time", "-k", 3, "-o", "out.nc")
    found, places = xr.load_dataset("out.nc"), np.argsort(-x.values, stable=True)[:, :3]
    np.testing.assert_array_equal(found["x"], np.take_along_axis(x.values, places, 1))
    np.testing.assert_array_equal(found["time"], days.values[places])


def test_a_label_in_two_files_is_refused_with_a_way_to_join_them():
    for name, first, values in ("a", 1, [1, 2, 9]), ("b", 3, [9, 3, 4]):
        days = xr.date_range(f"2000-01-0{first}", periods=3)
        xr.DataArray([values], {"city": ["Oslo"], "time": days}, name="x").to_netcdf(f"{name}.nc")
    job = "run", "?.nc", "--dim", "time", "-k", 2, "-o", "out.nc"
    line = commands.fail(*job)
    assert all(word in line for word in ("2000-01-03", "a.nc", "b.nc", "--concat-axis 1"))
    commands.succeed(*job, "--concat-axis", 1)
    assert xr.load_dataset("out.nc")["x"].values.tolist() == [[9, 9]]


@pytest.mark.parametrize("name", ["nc", "zarr"])
def test_large_ids_are_never_rounded(name):
    def labels(*shards):
        for number, (ids, dtype) in enumerate(shards):
            data = xr.Dataset({"x": ("id", np.ones(len(ids)))}, {"id": np.array(ids, dtype)})
            save = data.to_netcdf if name == "nc" else partial(data.to_zarr, consolidated=False)
            save(f"{number}.{name}", mode="w", encoding={"id": {"_FillValue": 99}})
        files = [f"{number}.{name}" for number in range(len(shards))]
        commands.succeed("run", *files, "--dim", "id", "-k", 3, "-o", "o.csv", "--overwrite")
        return pd.read_csv("o.csv", dtype=str, keep_default_na=False)["id"].tolist()

    large = [2**60 + 1, 2**60 + 2, 2**60 + 3]
    first, second, third = map(str, large)
    assert labels((large, "i8")) == [first, second, third]
    assert labels(([1], "i8"), (large, "u8")) == ["1", first, second]
    assert labels(([large[0], 99, large[1]], "i8")) == [first, "", second]
    assert labels(([1, 99], "i4"), (large, "i8")) == ["1", "", first]
    labels(([-1, -2, -3], "i8"))
    xr.Dataset({"x": ("id", [1.0])}, {"id": np.uint64([2**63 + 1])}).to_netcdf("u.nc")
    assert "needs uint64" in commands.fail("run", f"0.{name}", "u.nc", "--dim", "id", "-k", 1)


def test_the_keys_to_choose_from_are_data_variables():
    xr.Dataset({"a": ("day", [1]), "b": ("day", [2])}, {"day": [0]}).to_netcdf("x.nc")
    assert refusal("x.nc").endswith("choose a key from: a, b")
    assert read("x.nc", "day").tolist() == [0]


def test_a_shard_without_units_hides_no_difference():
    for name, attributes in ("a", {}), ("b", {"units": "K"}), ("c", {"units": "degC"}):
        xr.DataArray([1.0], dims="day", attrs=attributes).to_netcdf(f"{name}.nc")
    assert "has 'K' and" in refusal("?.nc")
    assert "has 'K' and" in refusal(["b.nc", "a.nc", "c.nc"])


def test_globs_and_folders_are_in_natural_order_and_other_orders_get_a_warning():
    Path("parts").mkdir()
    for number in range(1, 13):
        np.save(f"parts/part-{number}.npy", [number])
    Path("parts/_SUCCESS").touch()
    with warnings.catch_warnings(action="error"):
        assert read("parts").tolist() == read("parts/part-*.npy").tolist() == list(range(1, 13))
    with pytest.warns(InputWarning, match="part-12.npy is taken before parts/part-2.npy"):
        assert read(sorted(map(str, Path("parts").glob("*.npy"))))[:2].tolist() == [1, 10]


def test_a_recursive_glob_takes_each_shard_once():
    Path("all/a.parquet").mkdir(parents=True)
    pd.DataFrame({"x": [1, 9]}).to_parquet("all/a.parquet/part-0.parquet")
    zarr.create_array("all/b.zarr", data=np.array([3]))
    assert read("all/**/*.parquet").tolist() == [1, 9]
    assert read("all/**").tolist() == [1, 9, 3]
    assert "would become a shard" in commands.fail("run", "all", "-k", 1, "-o", "all/o.zarr")


def test_the_checksum_of_an_uncompressed_npz():
    np.savez("x.npz", np.zeros((50, 1000), "f4"))
    with Path("x.npz").open("r+b") as file:
        file.seek(150_000)
        file.write(b"\xff\xff\x7f\x7f" * 2)
    assert "Bad CRC-32" in commands.fail("run", "x.npz", "-k", 1, "-o", "o.npz")


@pytest.mark.parametrize("fault", ["dataset", "nested part"])
def test_a_virtual_dataset_with_something_missing(fault):
    with h5py.File("inner.h5", "w") as file:
        file["x"] = np.ones(4)
    for name, source in ("middle.h5", "inner.h5"), ("x.h5", "middle.h5"):
        layout = h5py.VirtualLayout((4,), "f8")
        layout[...] = h5py.VirtualSource(source, "x", (4,))
        with h5py.File(name, "w") as file:
            file.create_virtual_dataset("x", layout)
    assert read("x.h5").tolist() == [1] * 4
    h5py.File("middle.h5", "w").close() if fault == "dataset" else Path("inner.h5").unlink()
    assert "missing" in refusal("x.h5")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("hollow.npy", "k=1 is larger than"),
        ("vast.zarr -o o.zarr", "the limit is 4194304"),
        (f"vast.zarr --axis {10**30}", "axis"),
        ("pipe", "a pipe"),
    ],
)
def test_absurd_inputs_get_one_line(arguments, cause):
    np.save("hollow.npy", np.empty((10**15, 0), "i1"))
    zarr.create_array("vast.zarr", shape=(10**15, 10), chunks=(1000, 10), dtype="f4")
    os.mkfifo("pipe")
    assert cause in commands.fail("run", *arguments.split(), "-k", 1)


def test_what_is_no_damage_is_not_called_so(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError("no credentials were found")

    np.save("x.npy", [1])
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.info", refuse)
    with pytest.raises(PermissionError, match=r"^cannot read memory://x.npy: no credentials"):
        dtopk.read_array("memory://x.npy")
