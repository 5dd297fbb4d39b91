import dask
import dask.array as da
import ml_dtypes
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray import groupers

import dtopk.xarray
from tests import oracle


def refuse_to_compute(*args, **kwargs):
    raise AssertionError("the accessor computed Dask data")


@pytest.fixture
def weather():
    rng = np.random.default_rng(0)
    heat = rng.integers(0, 30, (40, 3, 4)).astype(np.float32)  # with many ties
    heat[rng.random(heat.shape) < 0.2] = np.nan
    heat[2:, 0, 0] = np.nan
    return xr.Dataset(
        {
            "heat": (("time", "lat", "lon"), heat, {"units": "degC"}),
            "wind": (("lon", "level", "time", "lat"), rng.random((4, 2, 40, 3)), {"units": "m/s"}),
            "visitors": ("time", rng.integers(0, 99, 40, np.int16)),
            "height": (("lon", "lat"), rng.random((4, 3))),
        },
        {
            "time": ("time", pd.date_range("2020-01-01", periods=40), {"axis": "T"}),
            "weekday": ("time", np.resize(["Wed", "Thu", "Fri", "Sat", "Sun", "Mon", "Tue"], 40)),
            "lat": [10, 20, 30],
            "level": [850, 500],
            "model": "a",
        },
        {"title": "weather"},
    )


def by_isel(dataset, k, dims, largest=True):
    """The answer by the oracle and xarray's own vectorised indexing."""
    heat = dataset.heat
    dims = [name for name in heat.dims if name in dims]
    _, flat = oracle.topk(heat.values, k, heat.get_axis_num(dims), largest)
    new_dims = [*(name for name in heat.dims if name not in dims), "nth"]
    places = np.unravel_index(flat, [heat.sizes[name] for name in dims])
    dataset = dataset.assign_coords({name: dataset[name] for name in dims})
    found = dataset.isel({d: xr.Variable(new_dims, p) for d, p in zip(dims, places, strict=True)})
    present = found.heat.variable.notnull()
    blanked = {
        name: variable.where(present).copy()
        for name, variable in found.variables.items()
        if "nth" in variable.dims
    }
    return found.assign(blanked).set_coords(list(found.coords))


@pytest.mark.parametrize("chunks", [None, 1, 3])
def test_dates(device, chunks):
    heat = device.put(np.array([20, np.nan, 25, np.nan]))
    heat = da.from_array(heat, chunks) if chunks else heat
    days = pd.date_range("2024-01-01", periods=4)
    hottest = xr.DataArray(heat, {"time": days}).dtopk.topk(3, dim="time")
    assert hottest.dims == hottest.time.dims == ("nth",)
    np.testing.assert_array_equal(oracle.to_host(hottest.data), [25, 20, np.nan])
    dates = np.array(["2024-01-03", "2024-01-01", "NaT"], "M8[D]")
    np.testing.assert_array_equal(hottest.time.values, dates)


@pytest.mark.parametrize("chunks", [None, {"lat": 1, "time": 2}])
def test_other_data_at_the_winners(device, chunks):
    x, y = np.array([[1, 9, 5], [7, 2, 8.0]]), np.array([[10, 11, 12], [13, 14, 15]])
    dims = "lat", "time"
    dataset = xr.Dataset({"x": (dims, device.put(x)), "y": (dims, device.put(y))})
    result = (dataset.chunk(chunks) if chunks else dataset).dtopk.topk(2, "time", by="x")
    assert isinstance(result.y.data, da.Array) == bool(chunks)
    assert oracle.to_host(result.y.data).tolist() == [[11, 12], [15, 13]]


@pytest.mark.parametrize("chunks", [None, {"time": 7, "lon": 3}, {"lat": 1}])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dims", [["time"], ["lon"], ["lon", "lat"], ["lon", "time", "lat"]])
def test_a_dataset_equals_indexing_at_the_oracles_winners(weather, dims, largest, chunks):
    source = weather.chunk(chunks) if chunks else weather
    with dask.config.set(scheduler=refuse_to_compute):
        result = source.dtopk.topk(4, dims, by="heat", largest=largest)
    expected = by_isel(weather, 4, dims, largest)
    assert (set(result.coords), set(result)) == (set(expected.coords), set(expected))
    assert (result.attrs, set(result.xindexes)) == (weather.attrs, set(expected.xindexes))
    for name, variable in result.compute().variables.items():
        wanted = expected.variables[name].transpose(*variable.dims)
        xr.testing.assert_equal(variable, wanted)
        assert variable.dtype == result[name].dtype == wanted.dtype
        assert variable.attrs == weather[name].attrs


def test_an_array_keeps_its_name_and_the_order_of_its_dimensions(weather):
    result = weather.heat.dtopk.topk(2, "time", rank_dim="place")
    assert (result.name, result.attrs) == ("heat", {"units": "degC"})
    assert result.dims == result.time.dims == ("place", "lat", "lon")
    assert weather.heat.dtopk.topk(2, ["lat", "time"]).dims == ("lon", "nth")
    assert weather.dtopk.topk(2, "time", "heat").wind.dims == ("lon", "level", "nth", "lat")
    assert weather.heat.dtopk.topk(0, "time").time.shape == (0, 3, 4)


def test_lazy_and_loaded_variables_mix(weather):
    expected = weather.dtopk.topk(3, "time", by="heat")
    for name in "heat", "wind":
        mixed = weather.assign({name: weather[name].chunk(time=9, lon=2)})
        result = mixed.dtopk.topk(3, "time", by="heat")
        assert result.wind.chunks
        xr.testing.assert_identical(result.compute(), expected)


def test_values_and_dates_come_from_one_pass(weather):
    reads = []
    heat = weather.heat.chunk(time=10)
    counted = heat.data.map_blocks(lambda x: reads.append(x.shape) or x, meta=heat.data._meta)
    heat.copy(data=counted).dtopk.topk(3, "time").compute()
    assert len(reads) == 4


def test_integers_stay_integers_where_no_winner_can_be_missing(weather):
    result = weather.dtopk.topk(2, "lat", by="lat")
    assert (result.lat.dtype, result.lat.values.tolist()) == (np.int64, [30, 20])
    np.testing.assert_array_equal(result.heat, weather.heat[:, [2, 1]])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "m8[s]"])
def test_any_kind_of_missing_winner_has_no_label(dtype):
    array = xr.DataArray(np.array([np.nan, 2]).astype(dtype), {"x": [7, 8]})
    np.testing.assert_array_equal(array.dtopk.topk(2, "x").x, [8, np.nan])


def test_stacked_dimensions(weather):
    stacked = weather.heat.stack(cell=["lat", "lon"]).chunk(cell=5)
    result, expected = stacked.dtopk.topk(3, "cell"), weather.heat.dtopk.topk(3, ["lat", "lon"])
    xr.testing.assert_identical(result.drop_vars("cell").compute(), expected)
    assert "cell" in stacked.dtopk.topk(3, "time").xindexes


def test_a_result_survives_a_file(weather, tmp_path):
    weather.drop_vars("weekday").to_netcdf(tmp_path / "in.nc", engine="h5netcdf")
    with xr.open_dataset(tmp_path / "in.nc", chunks={"time": 9}) as source:
        result = source.dtopk.topk(4, "time", by="heat")
        result.to_netcdf(tmp_path / "out.nc", engine="h5netcdf")
        xr.testing.assert_identical(xr.load_dataset(tmp_path / "out.nc"), result.compute())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": "day"}, "dim='day' .*'time', 'lat', 'lon'"),
        ({"dim": "level"}, "dim='level'"),
        ({"dim": ["lat", "lat"]}, r"dim=\['lat', 'lat'\]"),
        ({"dim": []}, r"dim=\[\]"),
        ({"by": "rain"}, "by='rain' .*'heat'"),
        ({"rank_dim": "lon"}, "rank_dim='lon'"),
        ({"rank_dim": "time"}, "rank_dim='time'"),
        ({"k": 41}, "k=41"),
        ({"groupby": "time.moon"}, "groupby='time.moon' is neither"),
        ({"groupby": "lat"}, "must lie along {'time': 40} alone"),
        ({"groupby": "weekday", "dim": ["time", "lat"]}, "divide one dimension"),
        (
            {"groupby": xr.DataArray(np.ones(40), dims="time", name="lat")},
            "'lat' is already in use",
        ),
        ({"groupby": xr.DataArray(np.ones(40), {"time": np.arange(40)})}, "other labels"),
    ],
)
def test_bad_arguments_are_named(weather, change, message):
    with pytest.raises(ValueError, match=message):
        weather.dtopk.topk(**{"k": 2, "dim": "time", "by": "heat"} | change)


def test_bins_and_bfloat16_come_along():
    x = xr.DataArray([[1.0, 2, 9, 8], [7, 6, 3, 4]], {"b": np.arange(4)}, ("a", "b"))
    binned = x.groupby_bins("b", [-1, 1, 3]).mean().to_dataset(name="mean")
    binned["half"] = binned["mean"].astype(ml_dtypes.bfloat16)
    best = binned.dtopk.topk(1, "b_bins", by="mean")
    assert best.b_bins.values.ravel().tolist() == [pd.Interval(1, 3), pd.Interval(-1, 1)]
    assert (best.half.dtype, best.half.values.tolist()) == (ml_dtypes.bfloat16, [[8.5], [6.5]])


@pytest.mark.parametrize("chunks", [None, {"time": 7, "lon": 3}])
@pytest.mark.parametrize("groupby", ["time.month", "weekday", "array"])
def test_each_group_equals_its_own_sort(weather, groupby, chunks):
    if groupby == "array":
        groupby = (weather.visitors % 3).where(weather.visitors > 20).rename("third")
    source = weather.chunk(chunks) if chunks else weather
    result = source.dtopk.topk(7, "time", by="heat", groupby=groupby).compute()
    groups = weather.groupby(groupby)
    name, *_ = groups.mean().heat.dims
    assert result.heat.dims == result.time.dims == (name, "nth", "lat", "lon")
    assert result[name].values.tolist() == list(groups.groups)
    for label, group in groups:
        k, found = min(7, group.sizes["time"]), result.sel({name: label})
        expected = by_isel(group, k, ["time"])
        for variable in "heat", "time", "wind":
            ours = found[variable].variable
            xr.testing.assert_equal(
                ours.isel(nth=slice(k)), expected[variable].variable.transpose(*ours.dims)
            )
            assert ours.isel(nth=slice(k, None)).isnull().all()


def test_padding_among_integers_has_no_label(device):
    counts = xr.DataArray(
        device.put(np.array([4, 9, 6])), {"x": [1, 1, 2], "y": ("x", [7, 8, 9])}, "x"
    )
    best = counts.dtopk.topk(2, "x", groupby="x")
    assert (best.dims, best.x.values.tolist()) == (("x", "nth"), [1, 2])
    np.testing.assert_array_equal(best.y, [[8, 7], [9, np.nan]])


@pytest.mark.parametrize("chunks", [None, 1])
@pytest.mark.parametrize("heat", [[[1, np.nan]], [[np.nan, np.nan], [np.nan, 1]], [[np.nan] * 2]])
def test_missing_dates_of_any_calendar_can_be_saved(heat, chunks, tmp_path):
    days = xr.date_range("2000-02-28", periods=2, calendar="noleap")
    array = xr.DataArray(heat, {"time": days}, ("x", "time"), "heat")
    best = (array.chunk(chunks) if chunks else array).dtopk.topk(2, "time")
    dtopk.xarray.encode_dates(best).to_netcdf(tmp_path / "best.nc")
    saved, found = xr.load_dataarray(tmp_path / "best.nc"), best.notnull().values
    assert saved.time.values[found].tolist() == best.time.values[found].tolist()
    with netCDF4.Dataset(tmp_path / "best.nc") as file:
        np.testing.assert_array_equal(np.ma.getmaskarray(file["time"][:]), ~found)


IDS = 2**60 + np.array([1, 2, 3])


@pytest.mark.parametrize("lazy", ["none", "score", "id", "both"])
@pytest.mark.parametrize("ids", [IDS, IDS.astype("u8") + np.uint64(2**63), IDS - 2**60], ids=str)
def test_an_id_is_never_rounded(ids, lazy):
    def variable(name, data):
        return "doc", da.from_array(data, 2) if lazy in (name, "both") else data

    docs = xr.Dataset({"score": variable("score", np.array([1.0, np.nan, 3]))})
    docs = docs.assign_coords(id=variable("id", ids))
    first, second, third = docs.dtopk.topk(3, "doc", "score").id.values.tolist()
    assert (first, second) == (int(ids[2]), int(ids[0]))
    assert np.isnan(third)
    assert docs.dtopk.topk(2, "doc", "score").id.values.tolist() == ids[[2, 0]].tolist()


def test_nullable_ids_are_never_rounded():
    table = pd.DataFrame({"score": [1.0, 2, 3], "id": pd.array([IDS[0], None, IDS[2]])})
    docs = xr.Dataset({name: ("doc", column.array) for name, column in table.items()})
    best = docs.dtopk.topk(3, "doc", "score").id
    assert best.fillna(0).values.tolist() == [int(IDS[2]), 0, int(IDS[0])]


@pytest.mark.parametrize("chunks", [None, 2])
@pytest.mark.parametrize("dtype", ["uint8", "bool", "int64"])
def test_padding_among_integers_is_missing(dtype, chunks):
    days = xr.date_range("2000-12-30", periods=3, calendar="noleap")
    counts = xr.DataArray(np.array([0, 1, 1], dtype), {"time": days})
    best = (counts.chunk(chunks) if chunks else counts).dtopk.topk(2, "time", groupby="time.year")
    np.testing.assert_array_equal(best.values, [[1, 0], [1, np.nan]])
    saved = xr.decode_cf(dtopk.xarray.encode_dates(best).to_dataset(name="best"))
    assert saved.time.dt.year.values.tolist() == [[2000, 2000], [2001, -99999]]
    assert counts.dtopk.topk(1, "time", groupby="time.year").dtype == dtype


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize(
    "groupby",
    [
        {"time": groupers.TimeResampler("YS-OCT")},
        {"time": groupers.TimeResampler("QS-DEC")},
        {"time": groupers.SeasonGrouper(["JJAS", "DJFM"])},
        {"time": groupers.SeasonResampler(["DJF", "MAM", "JJA", "SON"])},
        {"flow": groupers.BinGrouper([0, 3, 6, 50, 60])},
        {"flow": groupers.UniqueGrouper(labels=[4, 2])},
    ],
    ids=lambda groupby: type(*groupby.values()).__name__,
)
def test_xarrays_own_groupers(groupby, calendar):
    days = xr.date_range("2000-01-20", periods=100, freq="9D", calendar=calendar)
    coords = {"time": days, "flow": ("time", np.arange(100) % 9)}
    rain = xr.DataArray(np.random.default_rng(0).random(100), coords, "time")
    best = rain.dtopk.topk(2, "time", groupby=groupby)
    expected = rain.groupby(groupby).max()
    (dim,) = expected.dims
    assert best.dims == (dim, "nth")
    xr.testing.assert_equal(best.isel(nth=0).reset_coords(drop=True), expected)
    found = best.nth_time if dim == "time" else best.time
    assert (rain.sel(time=found.values[best.notnull()]).values == best.values[best.notnull()]).all()
    if "time" in groupby:
        xr.testing.assert_identical(rain.dtopk.topk(2, "time", groupby=groupby["time"]), best)


def test_groups_that_overlap_are_refused():
    rain = xr.DataArray(np.ones(12), {"time": xr.date_range("2000", periods=12, freq="MS")})
    with pytest.raises(ValueError, match="overlap"):
        rain.dtopk.topk(1, "time", groupby=groupers.SeasonGrouper(["DJFM", "MAMJ"]))


def test_categories_keep_their_declared_order():
    sizes = pd.Categorical(["small", "large", "small"], ["small", "large"], ordered=True)
    prices = xr.DataArray([1.0, 2, 3], {"kind": ("item", sizes)}, "item")
    assert prices.dtopk.topk(1, "item", groupby="kind").kind.values.tolist() == ["small", "large"]
    assert xr.DataArray(sizes, dims="item").dtopk.topk(1, "item").values.tolist() == ["large"]


def test_an_unknown_group_lists_only_real_names(weather):
    with pytest.raises(ValueError, match=r"the data has time, weekday, lat, model$"):
        weather.heat.dtopk.topk(1, "time", groupby="QS-DEC")
    with pytest.raises(ValueError, match="the data has no coordinates"):
        xr.DataArray([1], dims="x").dtopk.topk(1, "x", groupby="shop")


@pytest.mark.parametrize("dtype", ["int16", "int64"])
def test_lazy_integers_may_be_masked_without_declaring_it(dtype):
    chunk = np.ma.masked_equal(np.array([-5, 0, -7], dtype), 0)
    counts = da.from_delayed(dask.delayed(chunk), (3,), dtype)
    data = xr.Dataset({"score": ("x", [1.0, 3, 2]), "n": ("x", counts)}, {"g": ("x", [0, 0, 1])})
    np.testing.assert_array_equal(data.dtopk.topk(3, "x", "score").n.values, [np.nan, -7, -5])
    best = data.n.dtopk.topk(2, "x", groupby="g").compute()
    np.testing.assert_array_equal(
        [best, best.x], [[[-5, np.nan], [-7, np.nan]], [[0, np.nan], [2, np.nan]]]
    )


def test_a_null_winner_from_a_file_has_no_label(tmp_path):
    pd.DataFrame({"a": pd.array([-5, None, -7], "Int32")}).to_parquet(tmp_path / "a.parquet")
    array = xr.DataArray(dtopk.read_array(tmp_path / "a.parquet"), {"day": [7, 8, 9]})
    best = array.dtopk.topk(3, "day").compute()
    np.testing.assert_array_equal(best, [-5, -7, np.nan])
    np.testing.assert_array_equal(best.day, [7, 9, np.nan])


@pytest.mark.parametrize(("ids", "dtype"), [(IDS, object), (IDS - 2**60, float)], ids=str)
def test_lazy_integers_declare_the_dtype_that_they_compute_to(ids, dtype):
    docs = xr.Dataset({"score": ("doc", [1.0, np.nan, 3]), "id": ("doc", ids)}).chunk(2)
    best = docs.dtopk.topk(2, "doc", "score").id
    assert best.chunks
    assert best.dtype == best.compute().dtype == dtype


def test_a_large_lazy_variable_is_neither_read_early_nor_rounded():
    docs = xr.Dataset({"score": ("doc", [1.0, np.nan, 3]), "id": (("x", "doc"), [IDS])}).chunk(2)
    best = docs.dtopk.topk(2, "doc", "score").id
    with pytest.raises(ValueError, match="float64 would round; load that variable first"):
        best.compute()
    exact = docs.assign(id=docs.id.astype(object)).dtopk.topk(2, "doc", "score").id
    assert exact.values.tolist() == [IDS[[2, 0]].tolist()]
