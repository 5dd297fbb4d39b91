"""With any options of a format's writer, `read_array` gives what the format's library reads."""

import decimal
import math
import shutil
import warnings
from pathlib import Path

import dask
import h5py
import netCDF4
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import dtopk
from dtopk.io.formats import hdf5_storage
from tests.io.reading import assert_identical, read, skip_filters_at_the_edges

NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]


class Writer:
    """Draws the choices of a program that writes a file."""

    def __init__(self, data):
        self.draw = data.draw
        self.random = np.random.default_rng(self.draw(st.integers(0, 2**32)))
        shutil.rmtree("case", ignore_errors=True)
        Path("case").mkdir()

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def maybe(self):
        return self.draw(st.booleans())

    def shape(self, ndim=None, most=12):
        return tuple(self.draw(st.integers(1, most)) for _ in range(ndim or self.one_of(2, 1, 3)))

    def dtype(self, *names):
        return np.dtype(self.one_of(*names)).newbyteorder(self.one_of("<", ">"))

    def numbers(self, shape, dtype):
        """Few different ones, so that fill values are among them."""
        return self.random.integers(-4, 9, shape).astype(dtype)

    def parts(self, shape):
        """The boxes that are written, which may be everything or nothing."""
        if self.maybe():
            return [tuple(slice(0, n) for n in shape)]
        starts = [self.random.integers(0, shape) for _ in range(self.one_of(1, 2, 0))]
        return [tuple(map(slice, at, self.random.integers(at, shape) + 1)) for at in starts]

    def chunk_size(self):
        size = self.one_of(300, 90, 10**6)
        return dask.config.set({"dtopk.chunk-size.cpu": size, "scheduler": "sync"})

    def check(self, expected, *arguments, **options):
        with self.chunk_size():
            found = read(*arguments, **options)
        assert_identical(found, expected.astype(expected.dtype.newbyteorder("=")))


@pytest.fixture(autouse=True)
def small_tiles_take_the_fast_path(monkeypatch):
    monkeypatch.setattr(hdf5_storage, "SMALLEST_TILE", 8)
    monkeypatch.setattr(hdf5_storage, "SMALLEST_UNFILTERED_TILE", 8)


@given(st.data())
def test_numpy(data):
    writer = Writer(data)
    x = writer.numbers(writer.shape(), writer.dtype(*NUMBERS, "f2", "?", "M8[s]", "m8[ns]"))
    x = np.asarray(x, order=writer.one_of("C", "F"))
    if writer.maybe():
        with Path("case/x.npy").open("wb") as file:
            np.lib.format.write_array(file, x, writer.one_of((1, 0), (2, 0), (3, 0)))
        writer.check(np.load("case/x.npy"), "case/x.npy")
    else:
        key = writer.one_of("x", "a.b", "a/b", "é")
        writer.one_of(np.savez, np.savez_compressed)("case/x.npz", first=x.ravel()[:3], **{key: x})
        with np.load("case/x.npz") as archive:
            writer.check(archive[key], "case/x.npz", key)


@given(st.data())
def test_safetensors(data):
    library, writer = pytest.importorskip("safetensors.numpy"), Writer(data)
    names = ["a", "a.weight", "é"][: writer.one_of(1, 2, 3)]
    tensors = {n: writer.numbers(writer.shape(), writer.one_of(*NUMBERS, "f2", "?")) for n in names}
    library.save_file(tensors, path := "case/x.safetensors", writer.one_of(None, {"a": "b"}))
    writer.check(library.load_file(path)[key := writer.one_of(*names)], path, key)


@given(st.data())
def test_sparse(data):
    writer = Writer(data)
    x = writer.numbers(writer.shape(2), writer.one_of(*NUMBERS, "?"))
    x[writer.random.random(x.shape) < writer.one_of(0.7, 0, 1)] = 0
    matrix = writer.one_of(scipy.sparse.csr_array, scipy.sparse.csr_matrix)(x)
    layout = writer.one_of("csr", "csc", "coo", "bsr", "dia")
    scipy.sparse.save_npz("case/x.npz", matrix.asformat(layout), writer.maybe())
    with writer.chunk_size():
        blocks = dask.compute(dtopk.read_array("case/x.npz").to_delayed().tolist())[0]
    found = np.block([[block.toarray() for block in band] for band in blocks])
    assert_identical(found, scipy.sparse.load_npz("case/x.npz").toarray())


@given(st.data())
def test_hdf5(data):
    writer = Writer(data)
    shape, dtype = writer.shape(), writer.dtype(*NUMBERS, "f2", "?")
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    limits, layout = shape, writer.one_of("chunked", "chunked", "chunked", "contiguous", "compact")
    is_resized = False
    if layout == "chunked":
        properties.set_chunk(tuple(map(min, writer.shape(len(shape), 6), shape)))
        limits = tuple(writer.one_of(n, h5py.h5s.UNLIMITED, n + 7) for n in shape)
        filters = "set_shuffle", "set_deflate", "set_fletcher32"
        for name in writer.draw(st.lists(st.sampled_from(filters), unique=True)):
            getattr(properties, name)()
        if writer.maybe():
            skip_filters_at_the_edges(properties)
        else:  # HDF5 itself fails at resizing some of those
            is_resized = writer.maybe()
    elif layout == "compact":
        properties.set_layout(h5py.h5d.COMPACT)
    if writer.maybe():
        properties.set_fill_value(np.array(7, dtype))
    if writer.maybe():
        properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    elif writer.maybe():
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options = {"libver": writer.one_of("latest", "earliest", "v110")}
    with h5py.File("case/x.h5", "w", userblock_size=writer.one_of(0, 0, 512), **options) as file:
        kind, space = h5py.h5t.py_create(dtype, logical=True), h5py.h5s.create_simple(shape, limits)
        x = h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, space, properties))
        for part in writer.parts(shape):
            x[part] = writer.numbers(shape, dtype)[part]
        if is_resized:
            x.resize(tuple(map(min, writer.shape(len(shape)), limits)))
    with h5py.File("case/x.h5") as file:
        expected = file["x"][...]
    writer.check(expected, "case/x.h5")


@pytest.mark.filterwarnings("ignore:variable .* has multiple fill values")
@given(st.data())
def test_netcdf(data):
    writer = Writer(data)
    format = writer.one_of(
        *("NETCDF4", "NETCDF4", "NETCDF4_CLASSIC"),
        *("NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"),
    )
    is_modern, shape = format in ("NETCDF4", "NETCDF3_64BIT_DATA"), writer.shape()
    dtype = np.dtype(writer.one_of(*(NUMBERS if is_modern else ["i1", "i2", "i4", "f4", "f8"])))
    options = {"fill_value": writer.one_of(None, 7, False)}
    if format.startswith("NETCDF4") and writer.maybe():
        options |= {
            "chunksizes": tuple(map(min, writer.shape(len(shape), 6), shape)),
            "compression": writer.one_of("zlib", None),
            "shuffle": writer.maybe(),
            "fletcher32": writer.maybe(),
        }
    masking = {"valid_min": 1, "valid_max": 6, "valid_range": [0, 5], "missing_value": 3}
    with netCDF4.Dataset("case/x.nc", "w", format=format) as file:
        if fill_is_off := writer.one_of(False, False, True):
            file.set_fill_off()
        dims = [f"d{axis}" for axis in range(len(shape))]
        unlimited = [(not axis or format == "NETCDF4") and writer.maybe() for axis in range(3)]
        for dim, n, grows in zip(dims, shape, unlimited, strict=False):
            file.createDimension(dim, None if grows else n)
        x = file.createVariable("x", dtype, dims, **options)
        for name in writer.draw(st.sets(st.sampled_from(list(masking)), max_size=2)):
            x.setncattr(name, np.array(masking[name]).astype(dtype))
        for dim, n in zip(dims, shape, strict=True):
            file.createVariable(dim, "i2", dim)[:n] = np.arange(n)
        parts = writer.parts(shape)
        if fill_is_off or options["fill_value"] is False:
            # What is then left out holds anything, except past the end of a netCDF-4 variable.
            is_short = format.startswith("NETCDF4") and unlimited[0]
            parts = [(slice(0, writer.draw(st.integers(1, shape[0])) if is_short else shape[0]),)]
        x.set_auto_mask(False)
        for part in parts:
            x[part] = writer.numbers(shape, dtype)[part]
    with netCDF4.Dataset("case/x.nc") as file:
        expected = file["x"][...]
        # Read at once, a variable that is short along a later axis comes out shifted.
        for place in np.ndindex(shape[:-1]) if format == "NETCDF4" and any(unlimited[1:]) else ():
            expected[place] = file["x"][place]
    if fill_is_off and options["fill_value"]:  # the library pads with a number that it then shows
        expected[parts[0][0].stop :] = np.ma.masked
    with writer.chunk_size():
        found = read("case/x.nc", "x")
    # Integers become floats where they have a fill value, as in xarray.
    assert np.ma.masked_invalid(found).tolist() == expected.tolist()


def zarr_2_options(writer, dtype, chunks):
    import numcodecs

    compressors = numcodecs.Blosc(), numcodecs.Zstd(), numcodecs.Zlib(), numcodecs.GZip()
    compressors += numcodecs.LZ4(), numcodecs.BZ2(), numcodecs.LZMA(preset=0), None
    return {
        "compressors": writer.one_of(*compressors),
        "filters": writer.one_of(None, None, [numcodecs.Shuffle(dtype.itemsize)]),
        "order": writer.one_of("C", "F"),
        "chunk_key_encoding": {"name": "v2", "separator": writer.one_of(".", "/")},
        "fill_value": writer.one_of(0, 1, None),
    }


def zarr_3_options(writer, dtype, chunks):
    codecs = zarr.codecs
    compressors = codecs.ZstdCodec(checksum=writer.maybe()), codecs.BloscCodec()
    compressors += codecs.GzipCodec(), codecs.Crc32cCodec()
    order = writer.draw(st.permutations(range(len(chunks))))
    options = {
        "compressors": writer.draw(st.lists(st.sampled_from(compressors), max_size=2)),
        "filters": writer.one_of(None, None, [codecs.TransposeCodec(order=order)]),
        "serializer": codecs.BytesCodec(endian=writer.one_of("little", "big")),
        "chunk_key_encoding": {
            "name": writer.one_of("default", "v2"),
            "separator": writer.one_of("/", "."),
        },
        "fill_value": writer.one_of(0, 1),
        "dimension_names": [f"d{axis}" for axis in range(len(chunks))],
    }
    if writer.maybe():
        shape = tuple(n * writer.one_of(2, 1, 3) for n in chunks)
        options["shards"] = {"shape": shape, "index_location": writer.one_of("end", "start")}
    return options


@given(st.data())
def test_zarr(data):
    writer = Writer(data)
    shape, dtype, version = writer.shape(most=7), writer.dtype(*NUMBERS, "f2"), writer.one_of(3, 2)
    chunks = tuple(n + 1 for n in writer.shape(len(shape), 5))
    options = (zarr_2_options if version == 2 else zarr_3_options)(writer, dtype, chunks)
    group = zarr.open_group("case/x.zarr", mode="w", zarr_format=version)
    x = group.create_array("x", shape=shape, dtype=dtype, chunks=chunks, **options)
    for part in writer.parts(shape):
        x[part] = writer.numbers(shape, dtype)[part]
    expected = zarr.open_array("case/x.zarr/x")[...]
    if writer.maybe():
        x.attrs["_ARRAY_DIMENSIONS"] = [f"d{axis}" for axis in range(len(shape))]
        with xr.open_zarr("case/x.zarr", chunks=None, consolidated=False) as dataset:
            # Integers that float64 would round stay integers, unlike in xarray.
            if dtype.str[1:] != "u8" or version == 3:
                expected = dataset["x"].to_numpy()
            else:
                del x.attrs["_ARRAY_DIMENSIONS"]
    writer.check(expected, *writer.one_of(["case/x.zarr/x"], ["case/x.zarr", "x"]))


def arrow_entries(pa, writer, count, share_of_nulls):
    """A flat array of any type that can be ranked."""
    name = writer.one_of(*NUMBERS, "f2", "?", "M8[ms]", "M8[us]", "M8[ns]", "M8[D]", "m8[us]", "$")
    null = writer.random.random(count) < share_of_nulls
    if name == "$":
        kind = pa.decimal128(writer.one_of(9, 18, 38), writer.one_of(2, 0, 7))
        units = writer.random.integers(-(10**9) + 1, 10**9, count).tolist()
        return pa.array([decimal.Decimal(n).scaleb(-kind.scale) for n in units], kind, mask=null)
    numbers = writer.numbers(count, "i8") * (
        1000 if name == "M8[ns]" else 1
    )  # as old versions need
    entries = pa.array(numbers.astype(name), mask=null)
    if name == "M8[us]" and writer.maybe():
        return entries.cast(pa.timestamp("us", "Asia/Tokyo"))
    return entries.dictionary_encode() if name == "i4" and writer.maybe() else entries


def as_numpy(pa, column, shape):
    """What pyarrow gives as Python's objects, with NaN, NaT or a mask for each None."""
    kind, depth = column.type, len(shape) - 1
    for _ in range(depth):
        kind = kind.value_type
    if pa.types.is_decimal(kind):
        dtype = np.dtype("f8" if kind.scale else "i8")
    else:
        dtype = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
    found = np.ma.masked_all(shape, dtype)
    for place in np.ndindex(shape):
        entry = column
        for at in place:
            entry = entry[at] if entry is column or entry.is_valid else entry
        if entry.is_valid:
            found[place] = np.array(entry.value if dtype.kind in "mM" else entry.as_py(), dtype)
    return (
        found
        if dtype.kind in "biu"
        else found.filled(np.array("NaT" if dtype.kind in "mM" else "nan", dtype))
    )


@given(st.data())
def test_parquet(data):
    pa, pq, writer = *map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"]), Writer(data)
    shape = writer.draw(st.integers(1, 30)), *writer.shape(2, 3)[: writer.one_of(0, 1, 2)]
    column = arrow_entries(pa, writer, math.prod(shape), writer.one_of(0.2, 0, 1))
    for axis in range(len(shape) - 1, 0, -1):
        count = len(column) // shape[axis]
        if (kind := writer.one_of(pa.ListArray, pa.LargeListArray, None)) is None:
            column = pa.FixedSizeListArray.from_arrays(column, shape[axis])
            continue
        null = writer.random.random(count) < writer.one_of(0, 0.3)
        null[0] = False  # some list must tell the length
        column = kind.from_arrays(np.arange(count + 1) * shape[axis], column)
        column = column.take(pa.array(np.arange(count), mask=null))
    full, key = pa.array(range(shape[0])), writer.one_of("a", "a.b", "a.list")
    others = {name: full for name in ("a", "a.b", "a.list.element", "z") if name != key}
    others[writer.one_of(*others)] = pa.StructArray.from_arrays([full, full], ["b", "c"])
    columns = dict(writer.draw(st.permutations([*others.items(), (key, column)])))
    pq.write_table(
        pa.table(columns),
        "case/x.parquet",
        row_group_size=writer.one_of(7, 100, 2),
        version=writer.one_of("2.6", "2.4", "1.0"),
        data_page_version=writer.one_of("1.0", "2.0"),
        compression=writer.one_of("snappy", "zstd", "none"),
        use_dictionary=writer.maybe(),
        write_statistics=not writer.maybe(),
        store_schema=not writer.maybe(),
        write_page_checksum=writer.maybe(),
        store_decimal_as_integer=writer.maybe(),
        use_compliant_nested_type=writer.maybe(),
        use_deprecated_int96_timestamps=writer.maybe(),
    )
    expected = as_numpy(pa, pq.ParquetFile("case/x.parquet").read()[key], shape)
    with warnings.catch_warnings(action="error"):
        writer.check(expected, "case/x.parquet", key)
