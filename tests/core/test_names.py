"""Declared orders and names are honoured, and ids are never rounded."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import dtopk


def partitioned(x):
    return pytest.importorskip("dask.dataframe").from_pandas(pd.Series(x), 2)


COLUMNS = {
    "array": lambda x: x,
    "Series": pd.Series,
    "Index": pd.Index,
    "DataArray": lambda x: xr.DataArray(pd.Series(x).array),
    "arrow": pa.array,
    "arrow in pandas": lambda x: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(x))),
    "dask": partitioned,
}


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
@pytest.mark.parametrize("order", [[3, 2, 1], ["low", "mid", "high"]], ids=["numbers", "text"])
def test_ordered_categories_rank_in_their_order(column, order):
    low, mid, high = order
    x = column(pd.Categorical([low, high, mid, None], categories=order, ordered=True))
    values, indices = dtopk.topk(x, 4)
    assert (values.tolist(), indices.tolist()) == ([high, mid, low, None], [1, 2, 0, 3])
    values, indices = dtopk.group_topk(x, 2, [0, 0, 1, -1], largest=False)
    assert (values.tolist(), indices.tolist()) == ([[low, high], [mid, None]], [[0, 1], [2, -1]])
    values = dtopk.topk(x, 2, where=da.arange(4, chunks=2) == 2).values
    assert values.compute().tolist() == [mid, None]


def test_a_table_of_ordered_categories():
    kind = pd.CategoricalDtype([3, 2, 1], ordered=True)
    table = pd.DataFrame({"a": [3, 1], "b": [2, 2]}, dtype=kind)
    for x in table, pa.table(table):
        assert dtopk.topk(x, 1).values.tolist() == [[2], [1]]
    with pytest.raises(TypeError, match="same categories"):
        dtopk.topk(table.assign(c=1), 1)


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_dates_with_a_time_zone_rank_by_instant(column):
    # The clocks go back in between, so that the later instant shows the earlier time.
    instants = pd.to_datetime(["2021-10-31 00:45", None, "2021-10-31 01:15"], utc=True)
    values, indices = dtopk.topk(column(instants.tz_convert("Europe/Berlin").array), 3)
    assert indices.tolist() == [2, 0, 1]
    assert values[0] == np.datetime64("2021-10-31T01:15")


@pytest.mark.parametrize("chunks", [None, 1])
def test_dimensions_are_matched_by_name(chunks):
    x = xr.DataArray([[1, 9], [8, 2]], dims=("a", "b"))
    x = x.chunk(chunks) if chunks else x
    assert dtopk.topk(x, 1, where=(x != 9).T).values.tolist() == [[1], [8]]
    rows = xr.DataArray([True, False], dims="a")
    assert dtopk.topk(x, 1, where=rows).indices.tolist() == [[1], [-1]]
    lengths = xr.DataArray([[0, 1], [0, 0]], dims=("b", "a"))
    found = dtopk.topk(x.expand_dims(c=1, axis=2), 1, lengths=lengths)
    assert found.values[found.indices >= 0].tolist() == [8]
    with pytest.raises(ValueError, match="dimension 'a' in another place"):
        dtopk.take_along_axis(x, xr.DataArray([[0, 1], [0, 1]], dims=("rank", "a")))


def test_labels_in_another_order_are_refused():
    table = pd.DataFrame({"a": [0.0, 5.0, 1.0], "b": [5.0, 0.0, 1.0]})
    swapped, cube = table[["b", "a"]], xr.DataArray(table)
    for call in (
        lambda: dtopk.knn(swapped, table, 1),
        lambda: dtopk.knn(pa.table(swapped), pa.table(table), 1),
        lambda: dtopk.Index(table).search(swapped, 1),
        lambda: dtopk.knn(table, table, 1, where=table.a[::-1] > 0),
        lambda: dtopk.topk(table, 1, where=swapped > 0),
        lambda: dtopk.topk(cube, 1, where=cube[::-1] > 0),
        lambda: dtopk.group_topk(table.a, 1, table.b.astype(int).sort_values()),
    ):
        with pytest.raises(ValueError, match="labels or columns in another order"):
            call()


def test_labels_that_are_not_shared_go_by_position():
    table = pd.DataFrame({"a": [0.0, 5.0, 1.0], "b": [5.0, 0.0, 1.0]}, index=[0, 2, 5])
    assert dtopk.knn(table.add_prefix("q"), table, 1).indices.tolist() == [[0], [1], [2]]
    assert dtopk.group_topk(table.a, 1, pd.Series([0, 0, 1])).indices.tolist() == [[1], [2]]


@pytest.mark.parametrize("kind", ["numpy", "table", "lazy", "torch"])
def test_an_index_does_not_see_later_writes(kind):
    base = np.random.default_rng(0).standard_normal((500, 16), np.float32)
    queries = base[:20] + 0.5
    expected = dtopk.knn(queries, base, 3).indices
    given = {
        "numpy": lambda: base,
        "table": lambda: pd.DataFrame(base, copy=False),
        "lazy": lambda: da.from_delayed(dask.delayed(base), base.shape, base.dtype),
        "torch": lambda: pytest.importorskip("torch").from_numpy(base),
    }[kind]()
    index = dtopk.Index(given)
    base[123] = queries[0]
    for count in 1, 20:
        np.testing.assert_array_equal(index.search(queries[:count], 3).indices, expected[:count])


def test_an_index_can_borrow_its_base():
    base = np.ones((500, 16), np.float32)
    assert dtopk.Index(base).nbytes - dtopk.Index(base, copy=False).nbytes == base.nbytes


def test_a_ragged_exclude_is_told_how_to_pad():
    with pytest.raises(ValueError, match=r"rows of exclude differ in length; pad them with -1"):
        dtopk.knn(np.eye(2), np.eye(2), 1, exclude=[[0], []])


def test_a_list_never_rounds_an_id():
    for ids in [2**63 + 1, -1], [[2**60 + 1, np.nan]]:
        with pytest.raises(TypeError, match="float64 would round its"):
            dtopk.topk(ids, 1)
    assert dtopk.topk([2**60, 1e300, 0.5], 1).indices.tolist() == [1]


def test_merge_ranks_ordered_categories_in_their_order():
    def part(values, categories=(3, 2, 1)):
        return pd.Categorical(values, categories, ordered=True), [0, 1]

    best = dtopk.merge([part([3, None]), part([2, 1])], 3, offsets=[0, 2])
    assert (best.values.tolist(), best.indices.tolist()) == ([1, 2, 3], [3, 2, 0])
    for other in part([2, 1], (1, 2, 3)), ([2, 1], [0, 1]):
        with pytest.raises(TypeError, match="only with the same categories"):
            dtopk.merge([part([3, 1]), other], 1, offsets=[0, 2])
