"""`read_array` gives what the format's own library gives, on both devices, or names the fault."""

import pickle
import shutil
import tracemalloc

import dask
import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.callbacks import Callback
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from dtopk.io.formats.opening import open_shard
from dtopk.io.inputs import open_input
from dtopk.io.sources.chunking import box_shape, steps
from tests import commands, oracle
from tests.io.reading import read
from tests.strategies import make


def save_hdf5(x, **options):
    with h5py.File("x.h5", "w", userblock_size=512) as file:
        file.create_dataset("group/x", data=x, **options)


def save_zarr(x, **options):
    zarr.create_array("x.zarr", data=x, chunks=(4, 5, 10), **options)


FORMATS = {
    "npy": ("x.npy", lambda x: np.save("x.npy", x)),
    "fortran": ("x.npy", lambda x: np.save("x.npy", np.asfortranarray(x))),
    "npz": ("x.npz", lambda x: np.savez("x.npz", odd=x)),
    "compressed npz": ("x.npz", lambda x: np.savez_compressed("x.npz", x=np.asfortranarray(x))),
    "hdf5": ("x.h5", save_hdf5),
    "compressed hdf5": ("x.h5", lambda x: save_hdf5(x, chunks=(4, 5, 10), compression="gzip")),
    "zarr 2": ("x.zarr", lambda x: save_zarr(x, zarr_format=2)),
    "zarr 3": ("x.zarr", save_zarr),
    "sharded zarr": ("x.zarr", lambda x: save_zarr(x, shards=(8, 10, 20))),
}


@pytest.mark.parametrize("dtype", ["f4", ">i2", "?"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(device, name, dtype):
    x, (path, save) = make("normal", (9, 11, 53), dtype), FORMATS[name]
    save(x)
    expected = x.astype(x.dtype.newbyteorder("="))
    np.testing.assert_array_equal(read(path, device=device.name), expected, strict=True)


@pytest.mark.parametrize("name", ["npy", "fortran", "npz", "compressed npz"])
def test_bfloat16(device, name):
    x, (path, save) = make("bits", (9, 11, 53), ml_dtypes.bfloat16), FORMATS[name]
    save(x)
    found = read(path, device=device.name)
    assert (found.dtype, found.tobytes()) == (x.dtype, x.tobytes())


@pytest.mark.parametrize("box", [np.s_[2:5, 0:11], np.s_[3:4, 2:9], np.s_[1:4, 2:9]])
def test_reading_into_a_buffer(box):
    x = make("normal", (9, 11), "f8")
    np.save("x.npy", x)
    out = np.empty_like(x[box], order="C")
    open_shard("x.npy").source.read_into(box, out)
    np.testing.assert_array_equal(out, x[box])


def test_shards_of_any_format_and_length_join_in_the_order_given(device):
    x = make("normal", (30, 11, 53), "f4")
    np.save("b.npy", x[:9])
    np.save("empty.npy", x[:0])
    save_zarr(x[9:10])
    np.save("a.npy", np.asfortranarray(x[10:]).astype(">f4"))
    found = read(["b.npy", "empty.npy", "x.zarr", "a.npy"], device=device.name)
    np.testing.assert_array_equal(found, x, strict=True)


def test_zarr_by_url():
    x = make("normal", (40, 100), "f4")
    zarr.create_array("memory://reading/x.zarr", name="a/b", data=x, chunks=(4, 30), overwrite=True)
    np.testing.assert_array_equal(read("memory://reading/x.zarr", "a/b"), x)
    np.testing.assert_array_equal(read("memory://reading/x.zarr"), x)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": -0.01, "add_offset": 20.0, "_FillValue": 32767},
        {"dtype": "i2", "scale_factor": np.float32(0.5), "missing_value": 999, "_FillValue": None},
        {"dtype": "f4", "_FillValue": 1e20},
        {"dtype": "f4"},
    ],
    ids=["packed", "missing", "filled", "plain"],
)
@pytest.mark.parametrize("engine", ["h5netcdf", 2, 3])
def test_packed_and_filled_variables_are_decoded(engine, encoding):
    numbers = 20 + make("half-nan", (30, 200), "f8")
    data = xr.Dataset({"t": (("day", "cell"), numbers), "crs": 0}, {"day": np.arange(30)})
    if engine == "h5netcdf":
        data.to_netcdf("t", engine=engine, encoding={"t": encoding})
    else:
        encoding = {n: v.item() if hasattr(v, "item") else v for n, v in encoding.items()}
        data.to_zarr("t", zarr_format=engine, encoding={"t": encoding})
    with xr.open_dataset("t", engine=engine if engine == "h5netcdf" else "zarr") as expected:
        np.testing.assert_array_equal(read("t"), expected["t"].to_numpy(), strict=True)
    np.testing.assert_allclose(read("t"), numbers, atol=0.26)


def save_xarray(data, engine, path="t"):
    if engine == "h5netcdf":
        data.to_netcdf(path, engine=engine)
    else:
        data.to_zarr(path, zarr_format=engine, consolidated=False)


@pytest.mark.parametrize("engine", ["h5netcdf", 2, 3])
@pytest.mark.parametrize("kind", ["dates", "durations", "bools"])
def test_types_that_xarray_saves_as_numbers_come_back(engine, kind):
    """Each file counts from its own epoch, in its own unit."""
    dates = np.array(["2020-01-01", "NaT", "2020-06-01", "2024-01-01T06", "2024-01-03"], "M8[ns]")
    x = {"dates": dates, "durations": dates - dates[2], "bools": np.isnat(dates)}[kind]
    for name, shard in ("a", x[:3]), ("b", x[3:]):
        save_xarray(xr.Dataset({"t": ("day", shard)}), engine, name)
    np.testing.assert_array_equal(read(["a", "b"]), x, strict=True)


@pytest.mark.parametrize("units", ["K", "°C", ""])
def test_text_attributes_from_the_netcdf4_library(units):
    with netCDF4.Dataset("t.nc", "w") as file:
        file.createDimension("day", 3)
        file.createVariable("t", "f8", "day").units = units
        file["t"][:] = [1, 3, 2]
    assert read("t.nc").tolist() == [1, 3, 2]


def test_shards_in_different_units_are_refused():
    for name, units in ("a", "K"), ("b", "degC"):
        save_xarray(xr.Dataset({"t": ("day", [1.0], {"units": units})}), "h5netcdf", name)
    assert "b has 'degC'" in commands.fail("run", "a", "b", "-k", 1)


@pytest.mark.parametrize("engine", ["h5netcdf", 2, 3])
def test_coordinates_of_any_rank_need_no_key(engine):
    x, dims = make("normal", (3, 4), "f4"), ("y", "x")
    save_xarray(xr.Dataset({"t": (dims, x)}, {"lat": (dims, x + 1), "lon": (dims, x + 2)}), engine)
    np.testing.assert_array_equal(read("t"), x)


@pytest.mark.parametrize("key", ["external", "virtual", "linked/x"])
def test_data_in_another_hdf5_file_is_read_and_watched(tmp_path, key):
    def save_part(x):
        with h5py.File("part.h5", "w") as file:
            file.create_dataset("group/x", data=x, compression="gzip")

    save_part(x := make("normal", (3, 40), "f4"))
    layout = h5py.VirtualLayout(x.shape, x.dtype)
    layout[...] = h5py.VirtualSource("part.h5", "group/x", x.shape)
    with h5py.File("x.h5", "w") as file:
        file["external"] = h5py.ExternalLink("part.h5", "group/x")
        file["linked"] = h5py.ExternalLink("part.h5", "group")
        file.create_virtual_dataset("virtual", layout)
    job = "run", "x.h5", "--key", key, "-k", 2, "-o", "o.zarr"
    commands.succeed(*job)
    oracle.assert_same(commands.read_store("o.zarr"), oracle.topk(x, 2))
    save_part(0 * x)
    assert "has changed" in commands.fail(*job)
    (tmp_path / "part.h5").unlink()
    assert "cannot read x.h5" in commands.fail(*job, "--overwrite")


@given(st.data(), st.lists(st.integers(0, 40), min_size=1, max_size=3), st.integers(1, 2000))
def test_chunks_are_whole_grains_within_the_size(data, shape, size):
    grain = [data.draw(st.integers(1, 9)) for _ in shape]
    prefer = data.draw(st.sets(st.integers(0, len(shape) - 1)))
    chunks = list(map(steps, shape, box_shape(shape, grain, size, prefer)))
    assert [sum(sizes) for sizes in chunks] == shape
    assert all(n % step == 0 for sizes, step in zip(chunks, grain, strict=True) for n in sizes[:-1])
    assert np.prod([max(sizes) for sizes in chunks]) <= max(size, np.prod(grain))


def test_chunks_take_whole_rows_along_the_selected_axis():
    assert box_shape((100, 80), (1, 10), 2000, [0]) == [100, 20]
    assert box_shape((100, 80), (1, 10), 2000, [1]) == [25, 80]


def test_neither_the_client_nor_the_graph_holds_a_large_file():
    x = np.lib.format.open_memmap("large.npy", "w+", np.float32, (10_000, 10_000))
    x[7654, 321] = 5
    x.flush()
    with dask.config.set({"dtopk.chunk-size.cpu": "64 MiB"}):
        dtopk.topk(np.frombuffer(bytes(40_000_000), np.float32), 1)  # compiling takes memory too
        tracemalloc.start()
        result = dtopk.topk(dtopk.read_array("large.npy"), 1, axis=None)
        graph = pickle.dumps(dict(result.indices.dask))
        values, indices = dask.compute(*result)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (values.tolist(), indices.tolist()) == ([5], [76_540_321])
    assert len(graph) < 20_000
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("order", "CF")
def test_no_chunk_outlives_the_task_that_reads_it(order, axis):
    np.save("a.npy", np.zeros((40, 100), "f4", order))
    np.save("b.npy", np.zeros((23, 100), "f4", order))
    shards = open_input(["a.npy", "b.npy"])
    result = dtopk.topk(shards.lazy("cpu", [0, 1] if axis is None else [axis]), 1, axis)
    sizes = []
    with Callback(posttask=lambda key, output, *_: sizes.append(getattr(output, "size", 0))):
        dask.compute(*result)
    assert max(sizes) == result.values.size


@pytest.mark.parametrize("kept", [0, 0.001, 0.6])
@pytest.mark.parametrize("name", ["npy", "npz", "compressed npz", "hdf5"])
def test_truncated_file(tmp_path, name, kept):
    path, save = FORMATS[name]
    save(make("normal", (9, 11, 53), "f4"))
    whole = (tmp_path / path).read_bytes()
    (tmp_path / path).write_bytes(whole[: int(len(whole) * kept)])
    line = commands.fail("run", path, "-k", 1)
    assert path in line
    assert "truncated" in line or (name, kept) == ("hdf5", 0.001)  # which lacks even a signature


@pytest.mark.parametrize(
    ("name", "file", "damage"),
    [
        ("compressed npz", "x.npz", lambda whole: whole[:60] + 8 * b"\xff" + whole[68:]),
        ("npy", "x.npy", lambda whole: whole.replace(b"}", b" ", 1)),
        ("zarr 3", "x.zarr/zarr.json", lambda _: b'{"zarr_format": 3, "node_type": "array"}'),
        ("zarr 3", "x.zarr/zarr.json", lambda _: b"[]"),
    ],
)
def test_damaged_metadata(tmp_path, name, file, damage):
    path, save = FORMATS[name]
    save(make("normal", (9, 11, 53), "f4"))
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    assert f"cannot read {path}" in commands.fail("run", path, "-k", 1)


def test_a_zipped_zarr_store_gets_the_name_that_reads_it():
    save_zarr(x := make("normal", (9, 11, 53), "f4"))
    line = commands.fail("run", shutil.make_archive("the store", "zip", "x.zarr"), "-k", 1)
    np.testing.assert_array_equal(read(line.partition("name it as ")[2]), x)


def test_damaged_zarr_chunk(tmp_path):
    save_zarr(make("normal", (9, 11, 53), "f4"))
    (tmp_path / "x.zarr/c/0/0/1").write_bytes(b"half a chunk")
    assert f"cannot read {tmp_path / 'x.zarr'}" in commands.fail("run", "x.zarr", "-k", 1)


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.zarr", "absent.zarr: there is no such file or Zarr store"),
        ("folder", "folder: there is no Zarr array or group"),
        ("memory://absent.zarr", "there is no Zarr array or group"),
        ("objects.npy", "pickled"),
        ("objects.npz", "pickled"),
        ("pickle.npy", "pickles"),
        ("words.npy", "text of dtype <U3"),
        ("words.h5", "cannot be ranked"),
        ("table.csv", "read_csv('table.csv').to_parquet("),
        ("complex.npy", "complex128"),
        ("scalar.npy", "a single number"),
        ("two.npz", "several arrays; choose a key from: left, right"),
        ("two.npz --key middle", "no array 'middle'; choose a key from: left, right"),
        ("two.zarr --key a", "no array 'a'; choose a key from: a/left, right"),
        ("wide.npy --key left", "no array or column 'left'"),
        ("wide.npy narrow.npy", "narrow.npy has (2, 3)"),
        ("wide.npy integers.npy", "integers.npy has int8"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, arguments, cause):
    (tmp_path / "folder").mkdir()
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "table.csv").write_text("1,2,3\n4,5,6\n")
    wide = np.ones((2, 4))
    arrays = {"objects": [Trap()], "words": ["one"], "complex": [1j], "scalar": 1, "wide": wide}
    for name, x in (arrays | {"narrow": wide[:, :3], "integers": wide.astype("i1")}).items():
        np.save(name, x)
    np.savez("objects", x=[Trap()])
    np.savez("two", left=wide, right=wide)
    for name in ("a/left", "right"):
        zarr.create_array("two.zarr", name=name, data=wide)
    with h5py.File("words.h5", "w") as file:
        file["x"] = ["one", "two"]
    assert cause in commands.fail("run", *arguments.split(), "-k", 1)
    assert not (tmp_path / "unpickled").exists()
