"""`--keep`, `--queries-keep`, `--groupby` of a column and `-k P%`."""

import datetime
import json
import math
from decimal import Decimal
from pathlib import Path

import dask
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

from dtopk.jobs.machine import Machine
from tests.commands import fail, succeed

pytestmark = pytest.mark.usefixtures("small_job")
ENDINGS = ["parquet", "csv", "npz", "nc", "zarr"]
BIG = 2**60


def save(table, folder="docs", cuts=(), **options):
    """As shards whose natural order is not their alphabetical one."""
    Path(folder).mkdir()
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(table)], strict=True), 9):
        pq.write_table(table[start:stop], f"{folder}/part-{number}.parquet", **options)


def lines_of(path):
    """Any output as a dict of flat lists, without padding."""
    if path.endswith((".parquet", ".csv")):
        table = pd.read_csv(path) if path.endswith(".csv") else pd.read_parquet(path)
        return {name: column.tolist() for name, column in table.items()}
    if path.endswith(".npz"):
        arrays = dict(np.load(path))
    else:
        arrays = {name: array.values for name, array in xr.load_dataset(path).variables.items()}
    found = arrays["indices"] >= 0
    return {
        name: np.broadcast_to(a if a.ndim == found.ndim else a[:, None], found.shape)[
            found
        ].tolist()
        for name, a in arrays.items()
    }


@pytest.mark.parametrize("seed", range(25))
def test_the_command_agrees_with_a_stable_sort(seed):
    random = np.random.default_rng(seed)
    n, k, largest = int(random.integers(3, 200)), int(random.integers(1, 4)), bool(seed % 2)
    keys = [["b", "a", "é", "", None], [3, -1, BIG, None], [0.0, -0.0, 1.5, np.nan, None]][seed % 3]
    shops = pa.array([keys[i] for i in random.integers(len(keys), size=n)])
    prices = pa.array(random.integers(5, size=n), mask=random.random(n) < 0.3)
    table = pa.table(
        {
            "shop": shops.dictionary_encode() if seed % 6 == 0 else shops,
            "price": prices.cast("float32") if seed % 4 < 2 else prices,
            "id": [f"doc {i}" for i in range(n)],
        }
    )
    cuts = sorted(random.integers(n + 1, size=3))
    save(table, cuts=cuts, row_group_size=int(random.integers(1, 50)), use_dictionary=seed % 5 > 0)
    options = ["--key", "price", "--keep", "id", "--overwrite", *["--smallest"] * (not largest)]
    frame = pd.DataFrame({"price": prices.to_pandas(), "id": table["id"].to_pylist()})
    frame["shop"] = pd.Series(shops.to_pylist(), dtype=object)
    ranked = frame.sort_values("price", ascending=not largest, kind="stable")

    succeed("run", "docs", "-k", "30%", *options, "-o", "o.parquet")
    assert lines_of("o.parquet")["id"] == ranked.id[: math.ceil(n * 3 / 10)].tolist()
    succeed("run", "docs", "-k", k, "--groupby", "shop", *options, "-o", "o.parquet")
    best = ranked.dropna(subset="shop").sort_values("shop", kind="stable").groupby("shop").head(k)
    found = lines_of("o.parquet")
    assert list(found) == ["shop", "rank", "index", "value", "id"]
    assert [found["shop"], found["id"]] == [best.shop.tolist(), best.id.tolist()]


@pytest.mark.parametrize("ending", ENDINGS)
def test_groups_and_kept_columns_are_in_every_output(ending):
    columns = {"shop": ["b", "a", "b", None, "b"], "price": [1.0, np.nan, 3, 9, 2]}
    save(pa.table(columns | {"id": BIG + np.arange(5), "file": list("vwxyz")}), cuts=[2])
    options = "--key", "price", "--groupby", "shop", "--keep", "id,file"
    succeed("run", "docs", "-k", 2, *options, "-o", f"o.{ending}")
    found = lines_of(f"o.{ending}")
    assert found["shop"] == ["a", "b", "b"]
    assert found["id"] == [BIG + 1, BIG + 2, BIG + 4]
    assert found["file"] == ["w", "x", "z"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_partitions_are_columns(ending):
    table = {"year": [2020, 9, 2020, 9, None], "code": ["007", "a/b", "12", "007", "12"]}
    pq.write_to_dataset(pa.table(table | {"price": [1, 2, 3, 4, 5]}), "docs", list(table))
    succeed("run", "docs", "-k", 2, "--groupby", "year", "--keep", "code", "-o", f"o.{ending}")
    found = lines_of(f"o.{ending}")
    assert (found["year"], found["code"]) == ([9, 9, 2020, 2020], ["007", "a/b", "12", "007"])
    succeed("run", "docs", "-k", 2, "--keep", "year", "-o", f"best.{ending}")
    np.testing.assert_array_equal(lines_of(f"best.{ending}")["year"], [np.nan, 9])


EXOTIC = {
    "day": (pa.array([datetime.date(2020, 1, 2), None]), "2020-01-02"),
    "at": (pa.array([3600, None], pa.timestamp("ms", "Asia/Tokyo")), "1970-01-01T00:00:03.600Z"),
    "noon": (pa.array([43200 * 10**9, None], pa.timestamp("ns")), "1970-01-01T12:00:00"),
    "start": (pa.array([0, None], pa.timestamp("ns", "UTC")), "1970-01-01T00:00:00Z"),
    "cost": (pa.array([Decimal("-0.00000010"), None]), "-0.00000010"),
    "tags": (pa.array([["é", "b"], None]), '["é", "b"]'),
    "about": (pa.array([{"a": 1}, None]), '{"a": 1}'),
    "hash": (pa.array([b"\xff\0", None]), "ff00"),
    "kind": (pa.array(["=1+1", None]).dictionary_encode(), "'=1+1"),
    "small": (pa.array([7, None], "uint8"), "7"),
    "long": (pa.array([7, None], "int64"), "7"),
    "flag": (pa.array([True, None]), "True"),
    "time": (pa.array([datetime.time(1, 2), None]), "01:02:00.000000"),
    "wait": (pa.array([5, None], pa.duration("ms")), "5 milliseconds"),
}


def test_columns_of_any_type_are_kept():
    table = pa.table({"score": [2, 1]} | {name: array for name, (array, _) in EXOTIC.items()})
    save(table, cuts=[1])
    for ending in ENDINGS:
        succeed(
            "run",
            "docs",
            "--key",
            "score",
            "-k",
            2,
            "--keep",
            ",".join(EXOTIC),
            "-o",
            f"o.{ending}",
        )
    assert (
        pq.read_table("o.parquet", columns=list(EXOTIC)).to_pydict()
        == table.drop("score").to_pydict()
    )
    assert pq.read_schema("o.parquet").types[4:] == pq.read_schema("docs/part-9.parquet").types[1:]
    cells = pd.read_csv("o.csv", dtype=str, keep_default_na=False)[list(EXOTIC)]
    assert cells.values.tolist() == [[text for _, text in EXOTIC.values()], [""] * len(EXOTIC)]
    for arrays in np.load("o.npz"), xr.load_dataset("o.nc"), xr.load_dataset("o.zarr"):
        np.testing.assert_array_equal(arrays["day"], np.array(["2020-01-02", "NaT"], "M8[D]"))
        np.testing.assert_array_equal(arrays["wait"], np.array([5, "NaT"], "m8[ms]"))
        np.testing.assert_array_equal(arrays["small"], [7, np.nan])
        np.testing.assert_array_equal(arrays["long"], [7, np.nan])
        assert np.asarray(arrays["cost"]).tolist() == ["-0.00000010", ""]


def test_a_column_whose_name_is_taken_can_be_renamed():
    save(pa.table({"vector": [[0.0], [5.0], [9.0]], "id": list("abc")}))
    job = "knn", "docs", "docs", "-k", 1, "--exclude-self", "--keep", "id", "-o", "o.parquet"
    assert "as in my_id=id" in fail(*job, "--queries-keep", "id")
    succeed(*job, "--queries-keep", "query=id")
    found = lines_of("o.parquet")
    assert (found["query"], found["id"]) == (list("abc"), list("bcb"))


@pytest.mark.parametrize("ending", ENDINGS)
def test_neighbours_come_with_the_ids_of_both_sides(ending):
    save(pa.table({"vector": [[0.0], [5.0], [9.0]], "id": list("abc")}), cuts=[1])
    np.savez("queries.npz", q=[[8.0], [1.0]], qid=np.int32([70, 71]))
    options = "--queries-key", "q", "--keep", "id", "--queries-keep", "qid"
    succeed("knn", "queries.npz", "docs", "-k", "50%", *options, "-o", f"o.{ending}")
    found = lines_of(f"o.{ending}")
    assert (found["qid"], found["id"]) == ([70, 70, 71, 71], list("cbab"))


def test_the_only_column_of_vectors_needs_no_key():
    save(pa.table({"vector": [[0.0], [5.0], [9.0]], "id": [1, 2, 3]}), cuts=[1])
    pq.write_table(pa.table({"qid": [70, 71], "vector": [[8.0], [1.0]]}), "queries.parquet")
    options = "--keep", "id", "--queries-keep", "qid"
    succeed("knn", "queries.parquet", "docs", "-k", "1", *options, "-o", "o.csv")
    found = lines_of("o.csv")
    assert (found["qid"], found["id"]) == ([70, 71], [3, 1])


def write_variables(name, scores, names, ids):
    if name.endswith(".npz"):
        return np.savez(name, score=scores, name=names, id=ids)
    if name.endswith(".h5"):
        with h5py.File(name, "w") as file:
            return file.update(score=scores, name=names, id=ids)
    dataset = xr.Dataset(
        {"score": (("x", "doc"), scores), "name": ("doc", names), "id": ("x", ids)}
    )
    if name.endswith(".zarr"):
        return dataset.to_zarr(name, consolidated=False)
    return dataset.to_netcdf(name, format="NETCDF3_64BIT" if "classic" in name else "NETCDF4")


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("ending", [".npz", ".h5", ".nc", "-classic.nc", ".zarr"])
def test_variables_are_kept_along_any_axis(ending):
    write_variables(f"a{ending}", [[1.0, 3, 2]], ["é", "bb", "c"], [7])
    write_variables(f"b{ending}", [[9.0, 4, 5]], ["é", "bb", "c"], [8])
    command = (
        "run",
        f"a{ending}",
        f"b{ending}",
        "--key",
        "score",
        "--keep",
        "name,id",
        "--overwrite",
    )
    assert "'id' differs between" in fail(*command, "-k", 1, "--concat-axis", 1)
    command += "--concat-axis", 0
    for row, names, ids in [
        (["-k", 1], ["bb", "é"], [7, 8]),
        (["-k", 3, "--axis", "all"], ["é", "c", "bb"], [8, 8, 8]),
        (["-k", 1, "--dim", "dim_1" if ending in (".npz", ".h5") else "doc"], ["bb", "é"], [7, 8]),
    ]:
        succeed(*command, *row, "-o", "o.parquet")
        assert [lines_of("o.parquet")[name] for name in ("name", "id")] == [names, ids]
    succeed(*command, *row, "-o", "o.zarr")
    assert xr.load_dataset("o.zarr")["name"].values.tolist() == [["bb"], ["é"]]


def test_only_row_groups_with_a_winner_are_read():
    table = pa.table({"score": [1, 9, 2, 3], "id": list("abcd")})
    pq.write_table(table, "docs.parquet", row_group_size=2)
    chunk = pq.read_metadata("docs.parquet").row_group(1).column(1)
    with Path("docs.parquet").open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    command = "run", "docs.parquet", "--key", "score", "--keep", "id"
    assert succeed(*command, "-k", 1).out.split()[-1] == "b"
    assert "docs.parquet: it is truncated or damaged" in fail(*command, "-k", 2)


def test_a_store_records_the_options_and_notices_new_ids():
    group = zarr.open_group("docs.zarr", mode="w")
    group["score"], group["id"], group["shop"] = np.arange(4.0), np.arange(4), np.arange(4) % 2
    options = "--key", "score", "-k", "25.0%", "--keep", "id", "--groupby", "shop", "-o", "o.zarr"
    succeed("run", "docs.zarr", *options)
    job = json.loads(Path("o.zarr/zarr.json").read_text())["attributes"]["dtopk"]["job"]
    assert (job["k"], job["keep"], job["groupby"]) == ("25%", ["id"], "shop")
    assert "nothing was left to do" in succeed("run", "docs.zarr", *options).err
    group["id"][3] = 7
    assert "has changed since" in fail("run", "docs.zarr", *options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("docs --keep url", "part-9.parquet: it has no column 'url'"),
        ("docs --groupby url", "it has no column 'url'"),
        ("docs --keep rank", "'rank': the result already uses that name"),
        ("docs --groupby rank", "'rank': the result already uses that name"),
        ("docs --groupby id --keep id", "'id': the result already uses that name"),
        ("docs --groupby id --groupby rank", "--groupby takes one label"),
        ("docs --groupby tags", "cannot group by the column 'tags'"),
        ("docs --keep ../a -o o.zarr", "'../a' cannot name a variable"),
        ("docs --groupby ../a -o o.nc", "'../a' cannot name a variable"),
        ("docs -k 101%", "'101%' is neither an integer nor 0% to 100%"),
        ("a.npz --keep long", "a.npz has shape (4,), but must have one entry for each position"),
        ("a.npz --groupby short", "so they need --axis 0"),
    ],
)
def test_a_bad_column_is_named_before_any_work(arguments, message, monkeypatch):
    monkeypatch.delattr(Machine, "compute")
    save(pa.table({"score": [1], "id": [1], "rank": [1], "tags": [[1]], "../a": [1]}))
    np.savez("a.npz", score=np.ones((2, 3)), long=np.ones(4), short=np.ones(2))
    assert message in fail("run", "--key", "score", "-k", 1, *arguments.split())


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("shops", "k"), [([], 1), ([None], 1), (["a"], "0%")], ids=str)
def test_a_result_without_winners(shops, k, ending):
    numbers = np.arange(len(shops))
    save(pa.table({"shop": pa.array(shops, pa.string()), "price": numbers, "id": numbers}))
    options = "--key", "price", "--groupby", "shop", "--keep", "id"
    succeed("run", "docs", "-k", k, *options, "-o", f"o.{ending}")
    assert lines_of(f"o.{ending}")["id"] == []


def test_groups_of_a_column_of_lists_leave_a_row_for_each_place_in_those():
    save(pa.table({"scores": [[1, 6], [2, 5], [3, 4]], "day": np.array([7, 7, 3], "M8[D]")}))
    options = "run", "docs", "--key", "scores", "-k", 1, "--axis", 0, "--groupby", "day"
    assert [line.split() for line in succeed(*options).out.splitlines()] == [
        ["row", "day", "rank", "index", "value"],
        ["0", "1970-01-04", "0", "2", "3"],
        ["0", "1970-01-08", "0", "1", "2"],
        ["1", "1970-01-04", "0", "2", "4"],
        ["1", "1970-01-08", "0", "0", "6"],
    ]
    succeed(*options, "-o", "o.zarr")
    assert xr.load_dataset("o.zarr").indices.sel(day="1970-01-08").values.tolist() == [[1, 0]]


def test_padding_has_no_id():
    np.savez("base.npz", v=[[0.0], [5.0]], id=np.uint8([0, 255]))
    np.save("seen.npy", [[0], [-1]])
    keys = "--queries-key", "v", "--base-key", "v", "--exclude", "seen.npy"
    succeed("knn", "base.npz", "base.npz", "-k", 2, *keys, "--keep", "id", "-o", "o.zarr")
    np.testing.assert_array_equal(xr.load_dataset("o.zarr").id, [[255, np.nan], [255, 0]])


def test_far_dates_as_spark_writes_them_are_kept():
    ends = [datetime.datetime(9999, 12, 31), datetime.datetime(2000, 1, 1)]
    save(pa.table({"score": [2, 1], "end": ends}), use_deprecated_int96_timestamps=True)
    succeed("run", "docs", "--key", "score", "-k", 2, "--keep", "end", "-o", "o.parquet")
    assert pq.read_table("o.parquet")["end"].to_pylist() == ends


def test_each_block_of_a_store_gets_its_own_ids():
    scores = np.random.default_rng(0).random((40, 2048))
    np.savez("a.npz", score=scores, row_id=np.arange(40) * 2, id=np.arange(2048) * 3)
    with dask.config.set({"dtopk.chunk-size": "64KiB"}):
        options = "--key", "score", "-k", 3, "--keep", "row_id,id", "--json"
        assert json.loads(succeed("run", "a.npz", *options, "-o", "o.zarr").out)["blocks"] > 1
    result = xr.load_dataset("o.zarr")
    np.testing.assert_array_equal(result.id, 3 * np.argsort(-scores)[:, :3])
    np.testing.assert_array_equal(result.row_id, np.arange(40)[:, None].repeat(3, 1) * 2)


def save_year(year, heat):
    days = xr.date_range(f"{year}-02-29", periods=2, calendar="360_day")
    kept = {"issued": ("time", days), "run": ("time", [year, year + 1]), "alt": ("x", [5, 6])}
    dataset = xr.Dataset({"heat": (("time", "x"), heat), **kept}, {"time": days})
    dataset.to_netcdf(f"y{year}.nc", encoding={"issued": {"units": "days since 2000-01-01"}})


def test_a_missing_winner_of_a_labelled_result_keeps_nothing():
    job = "run", "y*.nc", "--key", "heat", "--dim", "time", "-k", 3, "--keep", "issued,run,alt"
    save_year(2000, [[1, np.nan], [2, np.nan]])
    save_year(2010, [[np.nan, np.nan], [np.nan, np.nan]])
    succeed(*job, "-o", "o.zarr")
    save_year(2020, [[np.nan, np.nan], [np.nan, 4]])
    succeed(*job, "-o", "o.zarr", "--append")
    succeed(*job, "-o", "o.nc")
    for best in map(xr.load_dataset, ["o.zarr", "o.nc"]):
        np.testing.assert_equal(best.run.values.T, [[2001, 2000, np.nan], [2021, np.nan, np.nan]])
        assert best.issued.values.tolist() == best.time.values.tolist()
        assert best.alt.values.tolist() == [[5, 6]] * 3
    succeed(*job, "-o", "o.parquet")
    table = pq.read_table("o.parquet").to_pydict()
    assert table["run"] == [2001, 2000, None, 2021, None, None]
    assert table["issued"] == table["time"]


@pytest.mark.parametrize("option", ["--keep", "--groupby"])
@pytest.mark.parametrize("output", ["o.csv", "o.parquet"])
def test_dates_of_other_calendars_are_text_in_tables(option, output):
    save_year(2000, [[2, 2], [1, 1]])
    succeed(
        "run", "y2000.nc", "--key", "heat", "--axis", 0, "-k", 2, option, "issued", "-o", output
    )
    assert lines_of(output)["issued"] == ["2000-02-29T00:00:00", "2000-02-30T00:00:00"] * 2


def test_netcdf_takes_empty_text_and_groups_of_float16():
    keys = {"half": np.array([2, 1], "f2"), "none": pa.nulls(2, pa.string())}
    save(pa.table({"score": [1, 2], "id": ["a", "b"], **keys}))
    job = "run", "docs", "--key", "score", "--keep", "id", "-o", "o.nc", "--overwrite"
    for options, ids in [
        (["-k", 0], []),
        (["-k", 1, "--groupby", "none"], []),
        (["-k", 1, "--groupby", "half"], [["b"], ["a"]]),
    ]:
        succeed(*job, *options)
        assert xr.load_dataset("o.nc")["id"].values.tolist() == ids
