"""`dtopk run --dim`, on files that the netCDF4 library wrote."""

import csv
from pathlib import Path

import dask
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import dtopk.xarray  # noqa: F401
from tests.commands import cluster_in, contents, fail, succeed

pytestmark = pytest.mark.usefixtures("small_job")
CITIES = ["Rome", "=1+1", 'the "big", one', "007"]
HEAT = np.random.default_rng(0).integers(0, 40, (4, 30, 3)).astype("f4")  # with many ties
HEAT[1, 2:, 1] = np.nan
HOT = ("run", "heat-*.nc", "-k", 3)


def write_years(heat=HEAT, calendar="standard"):
    """`(city, time, level)` in three files, whose names are not in the order of their times."""
    for name, months in zip("cab", np.split(np.arange(30), [12, 24]), strict=True):
        with netCDF4.Dataset(f"heat-{name}.nc", "w") as file:
            file.title = "weather"
            for dim, size in ("city", 4), ("time", None), ("level", 3):
                file.createDimension(dim, size)
            file.createVariable("city", str, "city")[:] = np.array(CITIES, object)
            file.createVariable("height", "i2", "city")[:] = [21, 5, 0, -3]
            time = file.createVariable("time", "f8", "time")
            time.setncatts({"units": "days since 2000-01-01", "calendar": calendar})
            time[:] = 30 * months + 15.5
            data = file.createVariable(
                "heat", "f4", ("city", "time", "level"), fill_value=1e20, chunksizes=(1, 4, 3)
            )
            data.setncatts({"units": "degC", "coordinates": "height"})
            data[:] = np.ma.masked_invalid(heat[:, months])
    years = [xr.load_dataset(f"heat-{name}.nc") for name in "cab"]
    return xr.concat(years, "time", data_vars="minimal", coords="minimal", compat="override")


@pytest.fixture(autouse=True)
def tiny_chunks(small_job):
    with dask.config.set({"dtopk.chunk-size": 400}):
        yield


def load(path):
    result = xr.load_dataset(path)
    result.attrs.pop("dtopk", None)
    return result


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
@pytest.mark.parametrize(
    ("dims", "groupby"),
    [
        ("time", None),
        ("level", None),
        ("city", None),
        ("time,city", None),
        ("time", "time.year"),
        ("time", "time.season"),
    ],
)
def test_a_file_holds_what_the_accessor_gives(output, dims, groupby):
    weather = write_years()
    succeed(*HOT, "--dim", dims, *(["--groupby", groupby] if groupby else []), "-o", output)
    expected = weather.dtopk.topk(3, dims.split(","), by="heat", groupby=groupby)
    xr.testing.assert_identical(load(output), expected)


@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
@pytest.mark.parametrize("corners", [1, np.nan])
def test_missing_dates_of_another_calendar(output, corners):
    heat = HEAT.copy()
    heat[0, :, 0] = heat[-1, :, -1] = corners
    expected = write_years(heat, "360_day").heat.dtopk.topk(3, "time")
    succeed(*HOT, "--dim", "time", "-o", output)
    saved, found = load(output), expected.notnull().values
    np.testing.assert_array_equal(saved.heat, expected)
    assert saved.time.values[found].tolist() == expected.time.values[found].tolist()
    numbers = xr.load_dataset(output, decode_times=False).time
    np.testing.assert_array_equal(numbers >= numbers.attrs.get("valid_min", 0), found)


@pytest.mark.parametrize("ending", [".zarr", ".nc", ".parquet", ".csv", ".npz"])
@pytest.mark.parametrize("mark", ";#?%&")
def test_a_name_is_not_taken_for_a_url(ending, mark):
    write_years()
    flags = [] if ending == ".npz" else ["--dim", "time"]
    Path(folder := f"a{mark}20").mkdir()
    for output in f"plain{ending}", f"{folder}/b{mark}20{ending}":
        succeed("run", "heat-a.nc", "-k", 3, *flags, "-o", output)
    assert {path.name for path in Path().glob("[ab]*")} == {folder}
    (written,) = Path(folder).iterdir()
    assert written.name == f"b{mark}20{ending}"
    if ending in (".zarr", ".nc", ".npz"):
        key = "--key", "values" if ending == ".npz" else "heat"
        printed = [succeed("run", path, *key, "-k", 1).out for path in (written, f"plain{ending}")]
        assert printed[0] == printed[1]
    else:
        assert written.read_bytes() == Path(f"plain{ending}").read_bytes()


@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
def test_labels_keep_their_last_digit(output):
    ticks = np.datetime64("2024-01-01", "ns") + np.array([1, 10**17 + 1, 10**17 + 2])
    waits = ("time", np.array([1, 2, 3], "m8[ms]"))
    prices = xr.DataArray([2, np.nan, 7], {"time": ticks, "wait": waits}, "time", "price")
    prices.to_netcdf("in.nc")
    succeed("run", "in.nc", "--dim", "time", "-k", 3, "-o", output)
    xr.testing.assert_equal(load(output).price, prices.dtopk.topk(3, "time"))


@pytest.mark.parametrize("output", ["o.csv", "o.parquet"])
def test_a_table_has_a_column_for_each_coordinate_and_no_padding(output):
    pytest.importorskip("pyarrow")
    weather = write_years().dropna("city")
    succeed("run", "heat-*.nc", "-k", 7, "--dim", "time", "--groupby", "time.year", "-o", output)
    if output == "o.csv":
        table = pd.read_csv(output, dtype={"city": str}, parse_dates=["time"])
    else:
        table = pd.read_parquet(output)
    assert list(table) == ["city", "level", "year", "nth", "height", "time", "heat"]
    assert len(table) == 4 * 3 * (7 + 7 + 6)
    best = weather.heat.dtopk.topk(7, "time", groupby="time.year")
    expected = best.to_dataframe(dim_order=list(table)[:4]).dropna().reset_index()
    found = table[table.city.isin(weather.city.values)].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected[list(table)], check_dtype=False)


def test_text_stays_text_in_a_spreadsheet():
    write_years()
    succeed("run", "heat-*.nc", "-k", 4, "--dim", "city", "-o", "o.csv")
    with Path("o.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert {line["city"] for line in lines} == {"Rome", "'=1+1", 'the "big", one', "007", ""}
    assert {line["height"] for line in lines} == {"21", "5", "0", "-3", ""}
    assert ',"007",' in Path("o.csv").read_text()


def test_the_printout_has_labels():
    best = write_years(calendar="noleap").heat.dtopk.topk(3, "time").isel(city=0, level=0, nth=0)
    _, out, err = succeed(*HOT, "--dim", "time")
    names, first, *others = map(str.split, out.splitlines())
    assert names == ["city", "level", "nth", "height", "time", "heat"]
    assert first == ["Rome", "0", "0", "21", best.time.item().isoformat(), str(best.item())]
    assert len(others) == 14
    assert "the first 5 of 12 rows" in err


def test_an_unwritten_integer_has_no_label():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("day", 3)
        file.createVariable("day", "i4", "day")[:] = [7, 8, 9]
        file.createVariable("visits", "u2", "day")[1:] = [3, 5]
    for output in "o.nc", "o.csv":
        succeed("run", "in.nc", "--dim", "day", "-k", 3, "-o", output)
    with netCDF4.Dataset("o.nc") as file:
        assert (file["visits"][:].tolist(), file["day"][:].tolist()) == ([5, 3, None], [9, 8, None])
    assert Path("o.csv").read_text().split() == ["nth,day,visits", "0,9,5", "1,8,3", "2,,"]


def test_a_labelled_store_resumes_and_can_be_ranked_again(interrupt):
    weather = write_years()
    interrupt(job := (*HOT, "--dim", "time", "-o", "o.zarr"), 1)
    assert "dim was ['time'], and is now ['level']" in fail(*HOT, "--dim", "level", "-o", "o.zarr")
    assert "resuming: 1 of" in succeed(*job).err
    succeed(*job[:-1], "calm.zarr")
    assert contents("o.zarr") == contents("calm.zarr")
    succeed("run", "o.zarr", "--dim", "city", "-k", 1, "-o", "again.nc")
    expected = weather.heat.dtopk.topk(3, "time").dtopk.topk(1, "city", rank_dim="nth_2")
    xr.testing.assert_equal(load("again.nc").heat, expected)


def test_labelled_jobs_on_a_cluster(device, tmp_path):
    weather = write_years()
    with cluster_in(tmp_path / "cluster", device.name, join=False) as cluster:
        for output, groupby in ("o.nc", None), ("o.zarr", "time.season"):
            flags = "--dim", "time", *(["--groupby", groupby] if groupby else []), "-o", output
            err = succeed(*HOT, *flags, "--cluster", cluster.folder, "--device", "auto").err
            assert f"on the {device.name.upper()}" in err
            expected = weather.dtopk.topk(3, "time", by="heat", groupby=groupby)
            xr.testing.assert_identical(load(output), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("groupby", [None, "time.year", "time.season"])
def test_a_labelled_job_on_one_gpu(groupby):
    weather, flags = write_years(), ["--groupby", groupby] if groupby else []
    assert (
        "on the GPU" in succeed(*HOT, "--dim", "time", *flags, "--device", "gpu", "-o", "o.nc").err
    )
    expected = weather.dtopk.topk(3, "time", by="heat", groupby=groupby)
    xr.testing.assert_identical(load("o.nc"), expected)


@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
@pytest.mark.parametrize("dtype", ["Int8", "Int64"])
def test_a_missing_integer_stays_missing(output, dtype):
    pd.DataFrame({"x": pd.array([-5, None, -3], dtype)}).to_parquet("x.parquet")
    succeed("run", "x.parquet", "--dim", "dim_0", "-k", 3, "-o", output)
    np.testing.assert_array_equal(load(output).x, [-3, -5, np.nan])
    assert succeed("run", output, "--key", "x", "-k", 1).out.split()[-2] == "0"


@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
def test_groups_of_dates_and_odd_attributes_can_be_saved(output):
    hours = xr.date_range("2000", periods=4, freq="12h")
    xr.DataArray([1.0, 2, 4, 3], {"time": hours}, name="x").to_netcdf("x.nc")
    with h5py.File("x.nc", "r+") as file:
        for holder in file, file["x"]:
            holder.attrs.update(affine=np.eye(2), letters=np.array([b"a", b"b"]))
    succeed("run", "x.nc", "--dim", "time", "--groupby", "time.date", "-k", 1, "-o", output)
    found = load(output)
    assert (found.x.values.tolist(), list(found.letters)) == ([[2], [4]], ["a", "b"])
    assert (found.date.values == hours[::2]).all()


def test_durations_are_printed_whole():
    xr.DataArray([1.0, 2], {"lead": np.array([1, 3], "m8[D]").astype("m8[ns]")}).to_netcdf("x.nc")
    assert "3 days" in succeed("run", "x.nc", "--dim", "lead", "-k", 1).out
    np.save("x.npy", np.array([10**15], "m8[ns]"))
    assert "1000000000000000 nanoseconds" in succeed("run", "x.npy", "-k", 1).out


def test_dates_that_were_never_written_are_refused():
    write_years()
    with netCDF4.Dataset("heat-a.nc", "a") as file:
        file["heat"][:, 12] = 99
    assert "heat-a.nc: its time is incomplete" in fail(*HOT, "--dim", "time")


def test_shards_that_may_not_belong_together():
    def save(path, name, z, **attributes):
        xr.DataArray([1.0], {"z": ("z", [z], attributes)}, "z", name).to_netcdf(path)

    save("a.nc", "low", 500, units="hPa")
    save("b.nc", "low", 10_000, units="Pa")
    save("c.nc", "high", 850)
    xr.DataArray([1.0], dims="z", name="low").to_netcdf("d.nc")
    job = "run", "--dim", "z", "-k", 1, "a.nc"
    assert "their z is in 'hPa' and in 'Pa'" in fail(*job, "b.nc")
    assert "c.nc are taken as one array" in succeed(*job, "c.nc").err
    assert "d.nc has none" in succeed(*job, "d.nc").err


@pytest.mark.parametrize("output", ["o.nc", "o.zarr", "o.csv", "o.parquet"])
@pytest.mark.parametrize("files", ["a.nc", "?.nc"])
def test_a_missing_date_of_another_calendar_is_not_the_epoch(files, output):
    days = np.ma.masked_array([[10, 20, 30], [40, 50, 60]], [[0, 1, 0], [0, 0, 0]])
    for name, times, heat in zip("ab", days, [[1, 9, 8], [2, 3, 4]], strict=True):
        with netCDF4.Dataset(f"{name}.nc", "w") as file:
            file.createDimension("visit", 3)
            time = file.createVariable("time", "i4", "visit", fill_value=-1)
            time.setncatts({"units": "days since 2000-01-01", "calendar": "noleap"})
            time[:] = times
            file.createVariable("heat", "f4", "visit")[:] = heat
            file["heat"].coordinates = "time"
    succeed("run", files, "--dim", "visit", "-k", 2, "-o", output)
    if read := {"o.csv": pd.read_csv, "o.parquet": pd.read_parquet}.get(output):
        found = read(output)["time"]
    else:
        assert load(output).time.dt.year.values.tolist() == [-99999, 2000]
        found = xr.load_dataset(output, decode_times=False)["time"]
        found = found.where(found >= found.valid_min).assign_attrs(found.attrs)
        assert (found.units, found.calendar) == ("days since 2000-01-01", "noleap")
    np.testing.assert_array_equal(found, [np.nan, 30])


@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
@pytest.mark.parametrize("year", ["12000", "-12000", "-4000"])
def test_dates_of_far_years_as_values_and_as_labels(year, output):
    dates = np.array([f"{year}-01-01T00:00:07", "2001-01-01"], "M8[s]")
    group = zarr.open_group("far.zarr", mode="w")
    for dim in "start", "end":
        group.create_array(dim, data=dates, dimension_names=[dim])
    group.create_array("due", data=np.stack([dates, dates]), dimension_names=["start", "end"])
    succeed("run", "far.zarr", "--dim", "end", "-k", 2, "-o", output)
    found = xr.load_dataset(output, decode_times=xr.coders.CFDatetimeCoder(time_unit="s"))
    np.testing.assert_array_equal(found["start"], dates)
    for name in "due", "end":
        np.testing.assert_array_equal(found[name], [np.sort(dates)[::-1]] * 2)
