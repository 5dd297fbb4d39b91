"""Files from the libraries that users write them with: whole, truncated and empty."""

import struct
import sys
from pathlib import Path

import h5py
import ml_dtypes
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
import zarr

import dtopk
from tests import commands, oracle
from tests.io.reading import assert_identical, read, refusal
from tests.s3 import s3, s3_endpoint  # noqa: F401
from tests.strategies import make

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def netcdf(format, **options):
    def save(path, x):
        with netCDF4.Dataset(path, "w", format=format) as file:
            file.createDimension("time", None)
            file.createDimension("cell", x.shape[1])
            file.createVariable("time", "i2", "time")[:] = np.arange(len(x))  # between the records
            file.createVariable("x", x.dtype, ("time", "cell"), **options)[:] = x
            file["x"].units = "K"

    return save


def scipys_netcdf(path, x):
    xr.Dataset({"x": (("time", "cell"), x)}).to_netcdf(path, engine="scipy", unlimited_dims="time")


def plugin(name):
    def save(path, x):
        plugins = pytest.importorskip("hdf5plugin")
        plugins.register()  # over those that netCDF4 has offered, which are for its own HDF5
        compression = getattr(plugins, name)()
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=x, chunks=(8, 16), maxshape=(None, None), **compression)

    return save


def sharded_zarr(path, x):
    array = zarr.create_array(path, shape=x.shape, dtype=x.dtype, chunks=(8, 16), shards=(64, 64))
    array[...] = x


def arrow_lists(path, x):
    lists = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    pq.write_table(pa.table({"vector": lists}), path, row_group_size=17)


def pandas_lists(path, x):
    vectors = pd.Series(list(x), dtype=pd.ArrowDtype(pa.list_(pa.from_numpy_dtype(x.dtype))))
    pd.DataFrame({"word": pd.Series(range(len(x)), dtype=str), "vector": vectors}).to_parquet(path)


def safetensors(path, x):
    pytest.importorskip("safetensors.numpy").save_file({"weight": x}, path, {"format": "np"})


def vecs(path, x):
    Path(path).write_bytes(b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in x))


def bins(path, x):
    Path(path).write_bytes(struct.pack("<II", *x.shape) + x.tobytes())


WRITERS = {
    "classic.nc": (netcdf("NETCDF3_CLASSIC"), "f4"),
    "offset.nc": (netcdf("NETCDF3_64BIT_OFFSET"), "i2"),
    "data.nc": (netcdf("NETCDF3_64BIT_DATA"), "i8"),
    "scipy.nc": (scipys_netcdf, "f8"),
    "four.nc": (netcdf("NETCDF4"), "f4"),
    "deflated.nc": (netcdf("NETCDF4_CLASSIC", compression="zlib", chunksizes=(256, 53)), "f4"),
    "blosc.h5": (plugin("Blosc"), "f4"),
    "zstd.h5": (plugin("Zstd"), "i4"),
    "lz4.h5": (plugin("LZ4"), "f8"),
    "arrow.parquet": (arrow_lists, "f4"),
    "pandas.parquet": (pandas_lists, "f8"),
    "x.safetensors": (safetensors, "f2"),
    "x.fvecs": (vecs, "f4"),
    "x.ivecs": (vecs, "i4"),
    "x.bvecs": (vecs, "u1"),
    "x.fbin": (bins, "f4"),
    "x.f16bin": (bins, "f2"),
    "x.ibin": (bins, "i4"),
    "x.u8bin": (bins, "u1"),
    "x.i8bin": (bins, "i1"),
}
OLDER = {"x.npy": (np.save, "f4"), "x.npz": (np.savez, "f4"), "x.zarr": (sharded_zarr, "f4")}


def saved(name, rows=60):
    save, dtype = (WRITERS | OLDER)[name]
    save(name, x := (np.random.default_rng(0).random((rows, 53)) * 100).astype(dtype))
    return x


@pytest.mark.parametrize("name", WRITERS)
def test_whole(device, name):
    x = saved(name)
    assert_identical(read(name, device=device.name), x)


@pytest.mark.parametrize("name", WRITERS | OLDER)
def test_from_an_object_store(s3, name):  # noqa: F811
    x = saved(name, 30)
    s3.fs.put(name, s3.url(name), recursive=True)
    assert_identical(read(s3.url(name), storage_options=s3.options), x)


@pytest.mark.parametrize("kept", [0, 5, 0.61, -1])
@pytest.mark.parametrize("name", WRITERS)
def test_truncated(name, kept):
    saved(name)
    whole = Path(name).read_bytes()
    # netCDF-3 pads its last record with up to three bytes that hold nothing.
    Path(name).write_bytes(whole[: {0.61: int(0.61 * len(whole)), -1: -3}.get(kept, kept)])
    line = commands.fail("run", name, "-k", 1)
    assert name in line
    assert "truncated" in line


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith("vecs")])
def test_an_array_without_rows_is_a_shard_like_any_other(name):
    saved(name, 0)
    assert read(name).shape[0] == 0
    Path(name).rename(f"empty-{name}")
    x = saved(name)
    assert_identical(read([f"empty-{name}", name]), x)


def test_a_sharded_zarr_with_chunks_never_written():
    array = zarr.create_array("x.zarr", shape=(40, 90), dtype="f4", chunks=(4, 9), shards=(20, 45))
    array[3:9, 40:50] = 7
    assert_identical(read("x.zarr"), array[...])


def test_vectors_under_another_ending_go_by_format():
    bins("base.bin", x := make("normal", (5, 8), "f4"))
    assert "--format" in refusal("base.bin")
    assert_identical(read("base.bin", format="fbin"), x)
    assert "not u8bin" in refusal("base.bin", format="u8bin")


def test_vectors_of_two_lengths():
    vecs("x.fvecs", [np.ones(3, "f4"), np.ones(7, "f4")])
    assert "number 1 has 7 entries" in refusal("x.fvecs")


def test_safetensors_of_bfloat16_beside_others():
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    x = make("normal", (9, 11), ml_dtypes.bfloat16)
    tensors = {"a": torch.ones(3), "b": torch.from_numpy(x.astype("f4")).bfloat16()}
    library.save_file(tensors, "x.safetensors")
    assert "choose a key from: a, b" in refusal("x.safetensors")
    assert read("x.safetensors", "b").tobytes() == x.tobytes()


def test_columns_of_a_table():
    large = pd.array([2**60 + 1, None, 2**60 + 2], "Int64")
    dates = pd.to_datetime(["2020-01-02", None, "2019-01-01"])
    columns = {"large": large, "float": [1, None, 3], "date": dates, "word": list("abc")}
    pd.DataFrame(columns | {"lists": [[1], [2, 3], [4]]}).to_parquet("x.parquet")
    assert read("x.parquet", "large").tolist() == [2**60 + 1, None, 2**60 + 2]
    assert_identical(read("x.parquet", "float"), np.array([1, np.nan, 3]))
    assert_identical(read("x.parquet", "date"), dates.to_numpy())
    assert "not numbers" in refusal("x.parquet", "word")
    assert "differ in length" in refusal("x.parquet", "lists")


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("lz4.h5", "hdf5plugin", "hdf5-plugins"), ("arrow.parquet", "pyarrow", "parquet")],
)
def test_a_missing_library_is_named_with_its_extra(name, module, extra):
    saved(name)
    script = f"import sys; sys.modules[{module!r}] = None; from dtopk.cli import main; main()"
    with commands.Process(sys.executable, "-c", script, "run", name, "-k", 1) as process:
        assert process.finish() != 0
        assert f"pip install 'dtopk[{extra}]'" in process.log


def anndata(path, matrix):
    data = pytest.importorskip("anndata").AnnData(matrix)
    (data.write_zarr if path.endswith(".zarr") else data.write_h5ad)(path)


SPARSE = [("x.npz", layout) for layout in ("csr", "csc", "coo")]
SPARSE += [("x.h5ad", "csr"), ("x.h5ad", "csc"), ("x.zarr", "csr")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "layout"), SPARSE)
@pytest.mark.parametrize("density", [0, 0.1])
def test_sparse_matrices(name, layout, density):
    matrix = scipy.sparse.random(200, 90, density, layout, "f4", 0)
    (scipy.sparse.save_npz if name == "x.npz" else anndata)(name, matrix)
    dense = matrix.toarray()
    for axis in 0, 1:
        expected = dtopk.topk(dense, 12, axis, where=dense != 0)
        oracle.assert_same(dtopk.topk(dtopk.read_array(name), 12, axis), expected)
        commands.succeed("run", name, "-k", 12, "--axis", axis, "-o", f"{axis}.npz")
        oracle.assert_same(commands.read_npz(f"{axis}.npz"), expected)
    if Path(name).is_file():
        Path(name).write_bytes(Path(name).read_bytes()[:-200])
        assert "truncated" in refusal(name)
