"""In every output, what was missing stays missing, and what was real stays real and exact."""

from pathlib import Path
from types import SimpleNamespace

import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr

import dtopk
from dtopk.core.boxes import whole
from dtopk.io.inputs import open_input
from dtopk.jobs.outputs.contents import Bare
from dtopk.jobs.outputs.formats import FORMATS
from dtopk.jobs.outputs.labels import Labelled
from dtopk.labelled.selection import Selection
from dtopk.reductions.base import Output
from tests.commands import fail, succeed

pytestmark = pytest.mark.usefixtures("small_job")
OUTPUTS = [f"o{ending}" for ending in FORMATS]
LABELLED = [name for name in OUTPUTS if name != "o.npz"]
IDS = [2**60 + 1, 2**60 + 2, 2**60 + 3]


def read(output, name):
    """An array or column as a flat list, with None where the format's own reader finds nothing."""
    if output == "o.csv":
        column = pd.read_csv(output, dtype_backend="pyarrow", skip_blank_lines=False)[name]
        return pa.array(column).to_pylist()
    if output == "o.parquet":
        return pq.read_table(output)[name].to_pylist()
    if output == "o.nc":
        with netCDF4.Dataset(output) as file:
            array = file[name][...]
    else:
        array = np.load(output)[name] if output == "o.npz" else xr.load_dataset(output)[name].values
    return [entry if entry == entry else None for entry in array.ravel().tolist()]


def values(output):
    return read(output, "value" if output in ("o.csv", "o.parquet") else "values")


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(
    ("dtype", "column"),
    [("int64", [-5, None, -7]), ("uint8", [255, None, 0]), ("bool", [True, None, False])],
)
def test_a_null_stays_missing(output, dtype, column):
    pq.write_table(pa.table({"x": pa.array(column, dtype)}), "x.parquet")
    succeed("run", "x.parquet", "-k", 3, "-o", output)
    assert values(output) == [column[0], column[2], None]
    assert succeed("run", "x.parquet", "-k", 3).out.splitlines()[-1].split() == ["0", "2", "1"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_null_among_large_integers(output):
    pq.write_table(pa.table({"x": [IDS[0], None, IDS[2]]}), "x.parquet")
    succeed("run", "x.parquet", "-k", 3, "-o", output)
    assert values(output)[:2] == [IDS[2], IDS[0]]
    if output == "o.npz":
        assert read(output, "indices") == [2, 0, -1]
    elif output == "o.zarr":
        assert dtopk.read_array(output, "values").compute().tolist() == [IDS[2], IDS[0], None]
    else:
        assert values(output)[2] is None


def test_a_null_among_exclusions_excludes_nothing():
    np.save("base.npy", [[0.0], [1], [2]])
    np.save("queries.npy", [[0.0]])
    pq.write_table(pa.table({"seen": [[None, 1]]}), "seen.parquet")
    succeed("knn", "queries.npy", "base.npy", "-k", 2, "--exclude", "seen.parquet", "-o", "o.npz")
    assert read("o.npz", "indices") == [0, 2]


def test_an_entry_is_never_taken_for_the_blank():
    pq.write_table(pa.table({"x": pa.array([2**64 - 2, None], "uint64")}), "x.parquet")
    assert "write a .parquet instead" in fail("run", "x.parquet", "-k", 2, "-o", "o.zarr")


@pytest.mark.parametrize("output", OUTPUTS)
def test_netcdf_integers_keep_their_dtype_until_one_is_missing(output):
    with netCDF4.Dataset("x.nc", "w") as file:
        file.createDimension("day", 3)
        file.createVariable("visits", "i2", "day")[1:] = [3, 5]
    succeed("run", "x.nc", "-k", 2, "-o", output)
    assert [(type(value), value) for value in values(output)] == [(int, 5), (int, 3)]
    succeed("run", "x.nc", "-k", 3, "-o", output, "--overwrite")
    assert values(output) == [5, 3, None]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
@pytest.mark.parametrize("flags", [(), ("--dim", "dim_0")], ids=["bare", "labelled"])
def test_netcdfs_default_fill_value_can_win(dtype, flags):
    entries = [7, netCDF4.default_fillvals[dtype]]
    np.save("x.npy", np.array(entries, dtype))
    succeed("run", "x.npy", "-k", 2, *flags, "-o", "o.nc")
    name = "value" if flags else "values"
    assert read("o.nc", name) == sorted(entries, reverse=True)
    assert dtopk.read_array("o.nc", name).compute().tolist() == sorted(entries, reverse=True)


def test_a_range_that_the_input_ignores_masks_no_winner():
    xr.DataArray([1.0, 9], dims="day", name="x", attrs={"valid_max": 5}).to_zarr("x.zarr")
    succeed("run", "x.zarr", "--dim", "day", "-k", 2, "-o", "o.nc")
    assert read("o.nc", "x") == [9, 1]


@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
@pytest.mark.parametrize("source", ["x.nc", "x.zarr"])
def test_a_short_group_of_integers_ends_in_a_missing_value(source, output):
    days = xr.date_range("2000-12-30", periods=3, calendar="noleap")
    counts = xr.DataArray(np.uint8([0, 4, 9]), {"time": days}, name="n")
    (counts.to_netcdf if source == "x.nc" else counts.to_zarr)(source)
    succeed("run", source, "--dim", "time", "--groupby", "time.year", "-k", 2, "-o", output)
    assert read(output, "n") == [4, 0, 9, None]
    assert xr.load_dataset(output).time.dt.year.values.tolist() == [[2000, 2000], [2001, -99999]]
    assert output != "o.nc" or read(output, "time")[-1] is None


@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
def test_a_short_sparse_row_of_integers_ends_in_a_missing_value(output):
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array([[0, 5, 0], [2, 0, 3]]))
    succeed("run", "x.npz", "--dim", "dim_1", "-k", 2, "-o", output)
    (name,) = xr.load_dataset(output)
    assert (read(output, name), read(output, "dim_1")) == ([5, None, 3, 2], [1, None, 2, 0])


@pytest.mark.parametrize("output", LABELLED)
@pytest.mark.parametrize("k", [2, 3])
def test_an_id_is_never_rounded(output, k):
    xr.DataArray([1.0, np.nan, 3], {"id": IDS}, name="score").to_netcdf("x.nc")
    succeed("run", "x.nc", "--dim", "id", "-k", k, "-o", output)
    assert read(output, "id")[:2] == [IDS[2], IDS[0]]
    if output in ("o.nc", "o.zarr"):
        ids = xr.load_dataset(output).id
        assert ids.values.tolist() == [IDS[2], IDS[0], ids.attrs.get("missing_integer")][:k]
        assert dtopk.read_array(output, "id").compute().tolist() == [IDS[2], IDS[0], None][:k]
    assert k == 2 or output == "o.zarr" or read(output, "id")[2] is None


def question_with(outputs, answer, axis):
    """What the writers need to know of a reduction of `x.nc` along its last axis."""
    cube = xr.DataArray(np.ones((2, 4)), {"city": ["Rome", "Oslo"], "day": range(4)}, name="heat")
    cube.to_netcdf("x.nc")
    data = open_input(["x.nc"], dims=["day"])

    def spliced(batch, answer):
        return *batch[:axis], *answer, *batch[axis:]

    shape = {"batch": (2,), "answer": answer, "output_axes": spliced([0], [1][: len(answer)])}
    return SimpleNamespace(inputs=[data], outputs=outputs, spliced=spliced, **shape)


def labelled(spec, rank_dim="nth", **coords):
    labels = spec.inputs[0].labels()
    selection = Selection.of(labels.coords, "heat", {"city": 2, "day": 4}, "day", rank_dim)
    return Labelled(spec, selection, labels._replace(coords=labels.coords.assign_coords(coords)))


@pytest.mark.parametrize("output", OUTPUTS[1:])
@pytest.mark.parametrize("make", [Bare, labelled])
def test_the_writers_know_no_operation(make, output):
    outputs = Output("maximum", np.dtype("f4")), Output("count", np.dtype("i8"))
    contents, result = make(question_with(outputs, (), 1)), (np.float32([7, 9]), np.array([4, 3]))
    FORMATS[Path(output).suffix].write(Path(output), contents, result)
    assert (read(output, "maximum"), read(output, "count")) == ([7, 9], [4, 3])
    assert list(contents.encoder(whole([2]))(result)) == contents.names == ["maximum", "count"]


def test_an_answer_with_labels_of_its_own():
    spec, result = question_with([Output("values", np.dtype("f8"))], (2,), 0), [np.eye(2)]
    FORMATS[".csv"].write(Path("o.csv"), Bare(spec, "quantile", np.array([0.5, 0.9])), result)
    assert Path("o.csv").read_text().split()[:3] == ["row,quantile,value", "0,0.5,1.0", "0,0.9,0.0"]
    FORMATS[".nc"].write(Path("o.nc"), labelled(spec, "quantile", quantile=[0.5, 0.9]), result)
    heat = xr.load_dataset("o.nc").heat
    assert (heat.dims, heat.sel(city="Oslo", quantile=0.9)) == (("quantile", "city"), 1)


@pytest.mark.parametrize("output", ["o.nc", "o.zarr"])
@pytest.mark.parametrize(("last", "dtype"), [(3, "int16"), (None, "float32")])
def test_integers_without_statistics_stay_integers_unless_one_is_null(output, last, dtype):
    table = pa.table({"a": pa.array([1, 5, last], "int16")})
    pq.write_table(table, "a.parquet", row_group_size=2, write_statistics=False)
    succeed("run", "a.parquet", "-k", 3, "-o", output)
    values = xr.load_dataset(output)["values"]
    assert values.dtype == dtype
    np.testing.assert_array_equal(values, [5, 3, 1] if last else [5, 1, np.nan])
