"""Containers of other libraries: a wrapper never changes who wins."""

import os
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dtopk
from tests import oracle

BIG = [2**53, None, 2**53 + 1, -5]  # the first and the third are equal as float64


def column(library, values, dtype="Int64"):
    if library in ("Series", "Index", "array"):
        return getattr(pd, library)(values, dtype=dtype)
    if library == "polars":
        polars = pytest.importorskip("polars")
        return polars.Series(values, dtype=getattr(polars, dtype.replace("b", "B")))
    arrow = pytest.importorskip("pyarrow")
    array = arrow.array(values, arrow.type_for_alias(dtype.lower()))
    if library == "chunked":
        return arrow.chunked_array([array[:1], array[1:]])
    if library == "dask":
        return pytest.importorskip("dask.dataframe").from_pandas(pd.Series(values, dtype=dtype), 2)
    return array if library == "arrow" else pd.Series(pd.arrays.ArrowExtensionArray(array))


COLUMNS = ["Series", "Index", "array", "arrow", "chunked", "arrow in pandas", "polars", "dask"]


@pytest.mark.parametrize("library", COLUMNS)
def test_nullable_integers_keep_their_precision_and_nulls_rank_last(library):
    values, indices = dtopk.topk(column(library, BIG), 4)
    assert (values.tolist(), indices.tolist()) == ([2**53 + 1, 2**53, -5, None], [2, 0, 3, 1])
    assert dtopk.topk(column(library, BIG), 4, largest=False).indices.tolist() == [3, 0, 2, 1]
    unsigned = column(library, [2**64 - 2, None, 2**64 - 1], "UInt64")
    assert dtopk.topk(unsigned, 1).values.tolist() == [2**64 - 1]
    flags = column(library, [None, False, True], "boolean")
    assert dtopk.topk(flags, 3).values.tolist() == [True, False, None]


@pytest.mark.parametrize("library", COLUMNS)
def test_columns_that_need_no_mask_give_plain_arrays(library):
    values = dtopk.topk(column(library, [1, 3, 2], "Int16"), 2).values
    assert (type(values), values.dtype, values.tolist()) == (np.ndarray, np.int16, [3, 2])
    values = dtopk.topk(column(library, [1, None, 2], "Float32"), 3).values
    assert type(values) is np.ndarray
    np.testing.assert_array_equal(values, np.float32([2, 1, np.nan]), strict=True)


@pytest.mark.parametrize("library", ["pandas", "pyarrow", "polars"])
def test_tables(library):
    def table(**columns):
        module = pytest.importorskip(library)
        if library == "pandas":
            return pd.DataFrame({name: pd.array(values) for name, values in columns.items()})
        return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)

    assert dtopk.topk(table(a=BIG, b=[1, 2, 3, 4]), 1, axis=0).indices.tolist() == [[2, 3]]
    assert dtopk.topk(table(a=[1, None], b=[1.5, -1.5]), 1).values.tolist() == [[1.5], [-1.5]]
    with pytest.raises(TypeError, match=r"cannot hold the integers of 'a'"):
        dtopk.topk(table(a=BIG, b=[0.5] * 4), 1, axis=0)


def test_a_netcdf_variable_keeps_its_mask(tmp_path):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("n", 5)
        x = file.createVariable("x", "f4", "n", fill_value=1e20)
        x[:] = np.ma.masked_invalid([2, np.nan, 8, 4, 6])
        assert dtopk.topk(x, 2).indices.tolist() == [2, 4]
        assert dtopk.topk(x, 5).values.tolist() == [8, 6, 4, 2, None]
        assert dtopk.topk([x, x], 1).values.tolist() == [[8], [8]]
        assert dtopk.take_along_axis(x, np.array([1, 2])).tolist() == [None, 8]
        with pytest.raises(TypeError, match=r"netCDF4\.Dataset.*one of its variables"):
            dtopk.topk(file, 1)


def test_a_list_of_masked_rows_keeps_their_masks():
    rows = [np.array([1, 2, 3]), np.ma.masked_equal([9, 5, 6], 9)]
    assert dtopk.topk(rows, 1).values.tolist() == [[3], [6]]


class Uncomputable(dask.callbacks.Callback):
    """Fails if a computation ends with more entries than a small result has."""

    def _finish(self, graph, state, failed):
        assert all(np.size(x) <= 20 for x in state["cache"].values() if hasattr(x, "shape"))


@pytest.fixture(params=["DataArray", "Series", "DataFrame"])
def lazy(request):
    """A lazy container, its numbers, and a list that grows by one for each chunk that is made."""
    x, made = np.random.default_rng(0).standard_normal((3000, 2)), []

    def counted(chunk):
        made.extend([1] * bool(len(chunk) > 2))
        return chunk

    if request.param == "DataArray":
        return xr.DataArray(da.from_array(x, (1000, 2)).map_blocks(counted, meta=x)), x, made
    frame = pytest.importorskip("dask.dataframe").from_pandas(pd.DataFrame(x), 3)
    with dask.config.set({"tokenize.ensure-deterministic": False}):
        frame = frame.map_partitions(counted, meta=frame._meta)
    return (frame[0], x[:, 0], made) if request.param == "Series" else (frame, x, made)


def test_a_lazy_container_is_reduced_chunk_by_chunk(lazy):
    container, x, made = lazy
    with Uncomputable():
        result = dtopk.topk(container, 5, axis=0)
    assert len(made) == 3
    assert {type(array) for array in result} == {np.ndarray}
    oracle.assert_same(result, oracle.topk(x, 5, axis=0))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: dtopk.topk(x, 5, axis=0, starts=1500),
        lambda x: dtopk.approx_topk(x, 5, axis=0),
        lambda x: dtopk.xla.top_k(x, 5, axis=0),
        lambda x: dtopk.group_topk(x, 2, offsets=[0, 1500, 3000], axis=0),
        lambda x: [dtopk.take_along_axis(x, [4, 2999], axis=None)],
        lambda x: dtopk.knn([[0.0, 1.0]], x, 3) if x.ndim == 2 else [],
        lambda x: dtopk.xla.approx_top_k([x], [0.0], 5, 0, "gt"),
    ],
)
def test_so_it_is_by_the_other_calls(lazy, call):
    container, x, _ = lazy
    with Uncomputable():
        result = call(container)
    for found, expected in zip(result, call(x), strict=True):
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, expected)


def test_an_index_keeps_the_chunks_of_a_lazy_container():
    index = dtopk.Index(xr.DataArray(da.from_array(np.eye(4), (2, 4))))
    assert index._base.numblocks == (2, 1)
    assert index.search(np.eye(4)[3:], 1).indices.tolist() == [[3]]


def test_a_dask_series_whose_dtype_dask_has_guessed_wrong():
    table = pytest.importorskip("dask.dataframe").from_pandas(pd.DataFrame({"k": range(4)}), 2)
    joined = table.merge(pd.DataFrame({"k": range(3), "v": [5, 7, 6]}), how="left")
    oracle.assert_same(dtopk.topk(joined.v, 2), (np.array([7.0, 6.0]), np.array([1, 2])))


def test_categories_keep_their_precision():
    numbers = [2**53, None, 2**53 + 1]
    series = pd.Series(numbers, dtype="Int64").astype("category")
    for x in (
        series,
        series.array,
        pytest.importorskip("pyarrow").array(numbers).dictionary_encode(),
    ):
        assert dtopk.topk(x, 3, nan="largest").indices.tolist() == [2, 0, 1]


def test_chunks_of_another_dtype_than_the_declared_one():
    def declared(chunk, dtype):
        return da.from_delayed(dask.delayed(np.array)(chunk), (3,), dtype)

    with pytest.raises(TypeError, match="declares dtype int64, which cannot hold"):
        dtopk.topk(declared([1.2, 1.7, 1.5], np.int64), 1).indices.compute()
    assert dtopk.topk(declared([2, 7, 5], np.float64), 1).values.compute().tolist() == [7]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"a": 1}, r"a dict .*values"),
        ({1, 2}, r"a set .*list\(x\)"),
        ((i for i in range(3)), r"a generator .*list\(x\)"),
        (Path("x.npy"), r"Path .*read_array"),
        (xr.Dataset({"a": ("n", [1])}), r"xarray\.Dataset .*variables"),
        (pd.Series([1]).groupby([0]), r"SeriesGroupBy .*group_topk"),
        (dask.delayed(np.ones)(3), r"Delayed.*from_delayed"),
    ],
    ids=range(7),
)
def test_what_cannot_be_taken_is_named_with_its_remedy(x, message):
    with pytest.raises(TypeError, match=message):
        dtopk.topk(x, 1)


def test_query_planning_is_named():
    script = """
import dask.array as da, pytest, dtopk
for call in lambda: dtopk.topk(da.ones(9, chunks=3), 2), dtopk.patch_dask:
    with pytest.raises(RuntimeError, match="array.query-planning"):
        call()
assert dtopk.topk([1, 3, 2], 1).indices == 1
"""
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    root = Path(dtopk.__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)
