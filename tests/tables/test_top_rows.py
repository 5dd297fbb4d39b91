"""`top_rows` against pandas' stable sort and `head`."""

from datetime import date
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from distributed import Client
from pandas.testing import assert_frame_equal

from dtopk import top_rows, topk

DAYS = pd.to_datetime(["2020-03-01", "1969-01-01", "2020-01-01", None])
SCORES = {
    "float": pd.Series([1.5, -0.0, 0.0, np.inf, -np.inf, np.nan]),
    "int": pd.Series([2**62, 2**62 + 1, -(2**63)]),
    "nullable": pd.Series([2**62, 2**62 + 1, -(2**63), None], dtype="Int64"),
    "arrow": pd.Series([3, 0, 255, None], dtype="uint8[pyarrow]"),
    "bool": pd.Series([True, False, None], dtype="boolean"),
    "zoned": pd.Series(DAYS.tz_localize("Asia/Tokyo")),
    "duration": pd.Series(DAYS - DAYS[2]),
    "ordered": pd.Series(pd.Categorical(["hi", "lo", "mid", None], ["lo", "mid", "hi"], True)),
}
KEYS = {
    "text": pd.Series(["b", "a", "é", "", "B", None]),
    "string": pd.Series(["b", "a", "é", "", None], dtype="string[pyarrow]"),
    "many": pd.Series(np.arange(500) - 7),
    "float": pd.Series([0.0, -0.0, 2.5, -np.inf, np.nan]),
    "nullable": pd.Series([2**62, 2**62 + 1, None], dtype="Int64"),
    "bool": pd.Series([True, False]),
    "zoned": SCORES["zoned"],
    "ordered": SCORES["ordered"],
    "period": pd.Series(DAYS.to_period("M")),
    "category": pd.Series(pd.Categorical(["z", "a", None], ["z", "unused", "a"])),
}


def expected(table, k, by, keys=(), largest=True):
    """By positions, since labels may repeat."""
    rows = table.reset_index(drop=True).dropna(subset=list(keys))
    rows = rows.sort_values(by, ascending=not largest, kind="stable")
    for key in reversed(keys):
        rows = rows.sort_values(key, kind="stable")
    rows = rows.groupby(list(keys), observed=True) if keys else rows
    return table.take(rows.head(k).index)


def draw(seed, left_out=()):
    random = np.random.default_rng(seed)
    n = int(random.choice([0, 1, 7, 60, 300, 5000], p=[0.05, 0.05, 0.2, 0.3, 0.3, 0.1]))

    def column(choices):
        entries = choices[random.choice([name for name in choices if name not in left_out])]
        return entries.array.take(random.integers(len(entries), size=n))

    keys = ["a", "b", "c"][: random.choice(4, p=[0.2, 0.45, 0.25, 0.1])]
    table = pd.DataFrame(
        {"score": column(SCORES), "id": np.arange(n)} | {key: column(KEYS) for key in keys}
    )
    table.index = pd.Index(random.integers(5, size=n), name="label")
    k, largest = int(random.choice([0, 1, 2, 3, 20, 10**9])), bool(random.integers(2))
    cuts = [0, *np.sort(random.integers(n + 1, size=3)).repeat(random.integers(3, size=3)), n]
    options = {"groupby": keys[0] if len(keys) == 1 else keys or None, "largest": largest}
    return table, cuts, (k, "score"), options, expected(table, k, "score", keys, largest)


def partitioned(table, cuts):
    with dask.config.set({"dataframe.convert-string": False}):
        sides = list(map(slice, cuts, cuts[1:]))
        return dd.from_map(lambda side: table.iloc[side], sides, meta=table.iloc[:0])


@pytest.mark.parametrize("seed", range(120))
def test_pandas(seed):
    table, _, arguments, options, best = draw(seed)
    assert_frame_equal(top_rows(table, *arguments, **options), best, check_exact=True)


@pytest.mark.parametrize("seed", range(200, 280))
def test_arrow(seed):
    table, cuts, arguments, options, best = draw(seed, left_out=["category"])
    whole = pa.Table.from_pandas(table)
    pieces = pa.concat_tables(whole[side] for side in map(slice, cuts, cuts[1:]))
    found = top_rows(pieces, *arguments, **options)
    assert found.schema.equals(whole.schema, check_metadata=True)
    assert found["id"].to_pylist() == best.id.tolist()


@pytest.mark.parametrize("seed", range(300, 330))
def test_dask(seed):
    table, cuts, arguments, options, best = draw(seed)
    settings = {"dataframe.shuffle.method": ["tasks", "disk"][seed % 2], "dtopk.split-every": 2}
    with dask.config.set(settings):
        found = top_rows(partitioned(table, cuts), *arguments, **options)
        assert found.dtypes.equals(table.dtypes)
        assert_frame_equal(found.compute(), best, check_exact=True)


def test_dask_reads_each_partition_once_and_only_when_asked():
    table, reads = pd.DataFrame({"shop": np.arange(400) % 100, "price": np.arange(400.0)}), []

    def read(start):
        reads.append(start)
        return table[start : start + 100]

    best = top_rows(
        dd.from_map(read, range(0, 400, 100), meta=table[:0]), 1, "price", groupby="shop"
    )
    assert not reads
    lengths = best.map_partitions(len).compute()
    assert sorted(reads) == [0, 100, 200, 300]
    assert lengths.tolist() == [25] * 4
    assert best.head(2).price.tolist() == [300, 301]
    assert best[best.price > 398].shop.compute().tolist() == [99]


def test_dask_on_a_cluster_from_parquet(tmp_path):
    random = np.random.default_rng(0)
    for number, shops in enumerate(["zb", "ab", "cz"]):
        shop = pd.Categorical(random.choice(list(shops), 30))
        part = pd.DataFrame({"shop": shop, "price": random.integers(4, size=30), "id": number})
        part.to_parquet(tmp_path / f"{number}.parquet")
    table = dd.read_parquet(tmp_path).rename(columns={"id": 7})
    best = expected(table.compute(), 2, "price", ["shop"])
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=2, **local):
        assert_frame_equal(top_rows(table, 2, "price", groupby="shop").compute(), best)


def test_arrow_ranks_decimals_and_groups_a_plain_dictionary_by_its_values():
    prices = [
        Decimal("10000000000000000000.01"),
        None,
        Decimal("10000000000000000000.02"),
        Decimal(1),
    ]
    table = pa.table({"price": prices, "shop": pa.array(list("bbba")).dictionary_encode()})
    assert top_rows(table, 3, "price", groupby="shop").equals(table.take([3, 2, 0, 1]))


def test_columns_and_labels_of_several_levels():
    columns = pd.MultiIndex.from_tuples([("a", "x"), ("a", "y")])
    table = pd.DataFrame([[1, 0], [2, 1], [3, 0]], [list("uvw"), [7, 8, 9]], columns)
    assert_frame_equal(top_rows(table, 1, ("a", "x"), groupby=("a", "y")), table.take([2, 1]))


@pytest.mark.parametrize(
    "kind", [pd.DataFrame, pa.table, lambda d: partitioned(pd.DataFrame(d), [0, 1, 2])]
)
def test_a_bad_column_is_named_at_once(kind):
    table = kind({"price": [1, 2], "name": pd.array(["a", "b"], "string")})
    with pytest.raises(ValueError, match="has no column 'cost'; it has price, name"):
        top_rows(table, 1, "cost")
    with pytest.raises(ValueError, match="has no column 'shop'"):
        top_rows(table, 1, "price", groupby=["name", "shop"])
    with pytest.raises(TypeError, match="cannot rank the column 'name'"):
        top_rows(table, 1, "name")
    with pytest.raises(ValueError, match="k=-1"):
        top_rows(table, -1, "price")
    with pytest.raises(TypeError, match="must be a pandas or Dask DataFrame or an Arrow table"):
        top_rows(table["price"], 1, "price")


def test_ordered_categories_from_parquet_keep_their_order(tmp_path):
    table = pd.DataFrame({"size": SCORES["ordered"]})
    dd.from_pandas(table, 2).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    assert_frame_equal(top_rows(lazy, 3, "size").compute(), table.take([0, 2, 1]))
    assert topk(lazy, 3, axis=0).indices.ravel().tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    "kind", [Decimal, lambda n: date(2000, 1, n), lambda n: pd.Period(2000 + n, "Y")]
)
def test_decimals_days_and_periods_as_pandas_holds_them(kind):
    table = pd.DataFrame({"score": [None, kind(9), kind(10), None, kind(9)]})
    assert top_rows(table, 4, "score").index.tolist() == [2, 1, 4, 0]
    with dask.config.set({"dataframe.convert-string": False}):
        lazy = top_rows(dd.from_pandas(table, chunksize=1), 4, "score", largest=False)
        assert lazy.compute().index.tolist() == [1, 4, 2, 0]
