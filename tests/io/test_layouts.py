"""Layouts and failures that a reader of our own could take for something else."""

import datetime
import json
import threading
import zipfile
from decimal import Decimal
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import dask
import h5py
import netCDF4
import numpy as np
import pytest
import zarr

import dtopk
from dtopk.io.storage import paths
from dtopk.io.storage.errors import InputWarning
from tests import commands
from tests.io.reading import assert_identical, read, refusal, skip_filters_at_the_edges
from tests.strategies import make

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def large_chunks():
    with dask.config.set({"dtopk.chunk-size.cpu": "1 MiB"}):
        yield


@pytest.mark.usefixtures("large_chunks")
@pytest.mark.parametrize("written", [3000, 6000])
def test_hdf5_that_grows_along_its_last_axis(written):
    with h5py.File("x.h5", "w", libver="latest") as file:
        options = {"maxshape": (200, None), "chunks": (50, 500), "compression": 1}
        x = file.create_dataset("x", (200, 6000), "f4", **options)
        x[:, :written] = np.arange(200 * written).reshape(200, -1) // 100
        expected = x[...]
    assert_identical(read("x.h5"), expected)


@pytest.mark.usefixtures("large_chunks")
@pytest.mark.parametrize("filter", ["set_shuffle", "set_deflate"])
def test_hdf5_whose_partial_chunks_are_not_filtered(filter):
    x, properties = make("normal", (400, 300), "f4"), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((128, 128))
    getattr(properties, filter)()
    skip_filters_at_the_edges(properties)
    with h5py.File("x.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(x.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F32LE, space, properties))[:] = x
    assert_identical(read("x.h5"), x)


def test_bfloat16_in_hdf5_chunks():
    x = make("bits", (9, 11), "bfloat16")
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=x.view("V2"), chunks=(4, 4))
    assert read("x.h5").tobytes() == x.tobytes()


@pytest.mark.parametrize("length", [None, 5])
def test_netcdf_without_fill_values_has_no_zeros_for_what_was_never_written(length):
    with netCDF4.Dataset("x.nc", "w") as file:
        file.set_fill_off()
        file.createDimension("time", length)
        file.createVariable("time", "i4", "time")[:] = range(5)
        file.createVariable("x", "f4", "time", chunksizes=[3])[:3] = [-1, -2, -3]
    assert_identical(read("x.nc"), np.float32([-1, -2, -3, np.nan, np.nan]))


def test_any_way_of_calling_a_file_netcdf_masks_it_alike():
    for name in "x.h5", "named.nc":
        with h5py.File(name, "w") as file:
            file["x"] = [1.0, 900.0]
            file["x"].attrs["valid_max"] = 100.0
    Path("link.nc").symlink_to("x.h5")
    for found in read("named.nc"), read("link.nc"), read("x.h5", format="netcdf"):
        assert_identical(found, np.array([1, np.nan]))
    assert read("x.h5").tolist() == [1, 900]


@pytest.fixture
def web(monkeypatch):
    """The URL of the test's folder, and the statuses with which some files answer."""
    statuses = {}

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            status = statuses.get(self.path)
            if status == "hang up":
                return None
            return self.send_error(status) if status else super().send_head()

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(paths, "PAUSES", (0,))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", statuses
        server.shutdown()


@pytest.mark.parametrize("shards", [(2, 4), None])
def test_only_a_404_is_an_absent_chunk(web, shards):
    (url, statuses), x = web, np.arange(1.0, 17).reshape(4, 4)
    zarr.create_array("x.zarr", data=x, chunks=(1, 2) if shards else (2, 4), shards=shards)
    assert_identical(read(f"{url}/x.zarr"), x)
    for status, cause in (503, "503"), (403, "403"), (400, "400"), ("hang up", "isconnected"):
        statuses["/x.zarr/c/1/0"] = status
        assert cause in refusal(f"{url}/x.zarr")
    statuses["/x.zarr/c/1/0"], x[2:] = 404, 0
    assert_identical(read(f"{url}/x.zarr"), x)


def test_a_server_that_forbids_the_names_that_it_lacks(web):
    url, statuses = web
    np.save("x.npy", [1, 2])
    Path("x.npy").rename("x")
    statuses |= {f"/x/{name}": 403 for name in ("zarr.json", ".zarray", ".zgroup")}
    assert read(f"{url}/x").tolist() == [1, 2]


def test_zarr_3_with_the_dimensions_attribute_of_zarr_2():
    options = {"dimension_names": ["day"], "attributes": {"_ARRAY_DIMENSIONS": ["day"]}}
    zarr.create_array("x.zarr", name="x", data=np.array([-1.0, 0, -2]), **options)
    assert read("x.zarr").tolist() == [-1, 0, -2]


def save_column(column, path="x.parquet", **options):
    pq.write_table(pa.table({"x": column}), path, **options)


def test_a_column_whose_name_begins_another():
    pq.write_table(pa.table({"a.b": [1, 2, 3], "a": [False, None, False]}), "x.parquet")
    assert read("x.parquet", "a").tolist() == [False, None, False]


@pytest.mark.parametrize("statistics", [True, False])
def test_a_null_integer_is_masked_in_any_shard(statistics):
    save_column([-5, None, -7], write_statistics=statistics)
    np.save("y.npy", [1])
    assert read(["y.npy", "x.parquet"]).tolist() == [1, -5, None, -7]
    values, indices = dask.compute(*dtopk.topk(dtopk.read_array("x.parquet"), 3))
    assert (values.tolist(), indices.tolist()) == ([-5, -7, None], [0, 2, 1])


def test_int96_timestamps_keep_their_nanoseconds_unless_some_are_too_far():
    near, far = (
        np.array(["2020-01-01T00:00:00.000000001"], "M8[ns]"),
        datetime.datetime(9999, 12, 31),
    )
    save_column(near, "a.parquet", use_deprecated_int96_timestamps=True)
    save_column([None, far], "b.parquet", use_deprecated_int96_timestamps=True)
    assert_identical(read("a.parquet"), near)
    assert_identical(read("?.parquet"), np.array(["2020", "NaT", "9999-12-31"], "M8[us]"))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [(datetime.datetime(2020, 1, 1), datetime.datetime.max), (Decimal("0.5"), Decimal(10**16))],
)
def test_a_value_that_the_lookahead_missed_is_an_error(usual, odd):
    save_column([usual] * 50 + [odd] + [usual] * 50, use_deprecated_int96_timestamps=True)
    with dask.config.set({"dtopk.lookahead": 16}):
        assert "dtopk.lookahead" in refusal("x.parquet")


@pytest.mark.parametrize("permutation", [None, [1, 0, 2], [2, 0, 1], [1, 2, 0]])
def test_tensors_are_flattened_as_pyarrow_shows_them(permutation):
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=permutation)
    rows = pa.FixedSizeListArray.from_arrays(np.arange(5 * 24, dtype="i4"), 24)
    save_column(tensors := pa.ExtensionArray.from_storage(kind, rows))
    assert_identical(read("x.parquet"), tensors.to_numpy_ndarray().reshape(5, 24))


def test_decimals_rank_exactly():
    def save(path, *prices, scale=2):
        column = [price and Decimal(price) for price in prices]
        save_column(pa.array(column, pa.decimal128(30, scale)), path)

    save("a.parquet", "19.99", None, "-0.07")
    assert_identical(read("a.parquet"), np.array([19.99, np.nan, -0.07]))
    save("b.parquet", "9999999999999999.98", "9999999999999999.99")
    with pytest.warns(InputWarning, match="in units of 1e-2"):
        assert read("?.parquet").tolist() == [1999, None, -7, 10**18 - 2, 10**18 - 1]
    save("c.parquet", "1.5", scale=1)
    assert "digits after the point" in refusal("?.parquet")
    save("d.parquet", "1e25")
    assert "more digits than 64 bits hold" in refusal("d.parquet")


@pytest.mark.parametrize("claimed", [0, 2, 60])
def test_row_groups_count_where_a_footer_disagrees(claimed):
    save_column(np.arange(37.0), row_group_size=20)
    # In Thrift, the next field is a 64-bit integer, twice the count, and the row groups follow.
    whole, stated = Path("x.parquet").read_bytes(), bytes([0x16, 2 * 37, 0x19])
    Path("x.parquet").write_bytes(whole.replace(stated, bytes([0x16, 2 * claimed, 0x19])))
    assert pq.read_metadata("x.parquet").num_rows == claimed
    assert_identical(read("x.parquet"), pq.read_table("x.parquet")["x"].to_numpy())


def save_hdf5(path, x, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, **options)


SAVERS = {
    "x.npy": np.save,
    "x.npz": np.savez,
    "deflated.npz": np.savez_compressed,
    "x.h5": save_hdf5,
    "chunked.h5": lambda path, x: save_hdf5(path, x, chunks=True),
    "x.parquet": lambda path, x: save_column(x, path),
    "x.zarr": lambda path, x: zarr.create_array(path, data=x, overwrite=True),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_that_is_rewritten_after_it_was_opened(name):
    SAVERS[name](name, np.arange(100, dtype="f4"))
    lazy = dtopk.read_array(name)
    SAVERS[name](name, np.arange(100, dtype="i4"))
    with pytest.raises(OSError, match=f"{name}: it has changed since it was opened"):
        lazy.compute()


def test_a_url_that_is_rewritten_after_it_was_opened(web):
    np.save("x.npy", np.arange(100, dtype="f4"))
    lazy = dtopk.read_array(f"{web[0]}/x.npy")
    np.save("x.npy", np.arange(100, dtype="i8"))
    with pytest.raises(OSError, match="it has changed since it was opened"):
        lazy.compute()


def test_a_preview_of_an_npz_reads_only_what_it_reports(monkeypatch):
    np.savez("x.npz", np.zeros((2000, 500), "f4"))
    counts, read_member = [], zipfile.ZipExtFile.read

    def counting(*arguments):
        counts.append(len(data := read_member(*arguments)))
        return data

    monkeypatch.setattr(zipfile.ZipExtFile, "read", counting)
    report = json.loads(commands.succeed("run", "x.npz", "-k", 1, "--json").out.splitlines()[-1])
    assert sum(counts) < report["read_bytes"] == 5 * 500 * 4
