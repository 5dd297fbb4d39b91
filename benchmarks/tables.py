"""The best rows of tables, beside DuckDB and pandas.

    python -m benchmarks.tables                  # all parts; needs duckdb, and 3 GB of disk
    python -m benchmarks.tables command memory   # some parts

Prints a Markdown table of ratios beside their targets. Each timed result is checked.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import dtopk
from benchmarks.jobs import DTOPK, PEAK_MEMORY
from benchmarks.rows import HEADER, Row

ROWS, KEYS, K = 5_000_000, 100_000, 3
SCORED_ROWS, SHARD_ROWS = 100_000_000, 5_000_000
IN_DUCKDB = """
import sys, duckdb
duckdb.sql("SET enable_progress_bar = false")
duckdb.sql(f"COPY ({sys.argv[1]} ORDER BY shop, price DESC) TO 'theirs.parquet'")
"""
BY_WINDOW = f"""
SELECT shop, price, day, item FROM 'sales.parquet'
QUALIFY row_number() OVER (PARTITION BY shop ORDER BY price DESC) <= {K}
"""
BY_AGGREGATE = f"""
SELECT shop, best.price AS price, best.day, best.item FROM (
    SELECT shop, unnest(max_by(struct_pack(price, day, item), price, {K})) AS best
    FROM 'sales.parquet' GROUP BY shop
)
"""


def named(prefix: str, numbers: np.ndarray) -> Any:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast("string"), "-")


def sales() -> Any:
    random = np.random.default_rng(0)
    return pa.table(
        {
            "shop": named("shop", random.integers(KEYS, size=ROWS)),
            "price": random.random(ROWS),
            "day": random.integers(20_000, size=ROWS).astype("M8[D]"),
            "item": named("item", random.integers(1_000_000, size=ROWS)),
        }
    )


def fastest(call: Callable[[], Any], repeats: int) -> float:
    call()  # fills the caches of files and of kernels
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def command(repeats: int) -> Iterator[Row]:
    pq.write_table(sales(), "sales.parquet")
    job = f"run sales.parquet --key price -k {K} --groupby shop --keep day,item -o ours.parquet"
    ours, *others = (
        fastest(partial(subprocess.run, words, check=True), repeats)
        for words in (
            [*DTOPK, *job.split(), "--overwrite", "--quiet"],
            [sys.executable, "-c", IN_DUCKDB, BY_WINDOW],
            [sys.executable, "-c", IN_DUCKDB, BY_AGGREGATE],
        )
    )
    theirs = min(others)
    found, expected = (pq.read_table(f"{name}.parquet") for name in ("ours", "theirs"))
    assert all(found[name].equals(expected[name]) for name in ("shop", "day", "item"))
    label = f"Top {K} of 10^5 text keys in 5e6 rows of Parquet, by the command"
    yield Row(
        label, f"{ours:.2f} s, DuckDB's faster query {theirs:.2f} s", ours / theirs, at_most=1
    )


def in_memory(repeats: int) -> Iterator[Row]:
    def in_pandas(table: Any) -> Any:
        best = table.sort_values("price", ascending=False, kind="stable")
        return best.groupby("shop").head(K).sort_values("shop", kind="stable")

    table = sales().to_pandas(date_as_object=False)
    for dtype in "object", "string[pyarrow]":
        table = table.astype({"shop": dtype, "item": dtype})
        call = partial(dtopk.top_rows, table, K, "price", groupby="shop")
        pd.testing.assert_frame_equal(call(), in_pandas(table))
        ours, theirs = fastest(call, repeats), fastest(partial(in_pandas, table), repeats)
        label = f"The same by `top_rows`, with keys of dtype `{dtype}`"
        yield Row(label, f"{ours:.2f} s, pandas {theirs:.2f} s", theirs / ours, at_least=4)


def memory(repeats: int) -> Iterator[Row]:
    Path("docs").mkdir()
    random = np.random.default_rng(0)
    for number, start in enumerate(range(0, SCORED_ROWS, SHARD_ROWS)):
        ids, scores = np.arange(start, start + SHARD_ROWS), random.random(SHARD_ROWS, np.float32)
        table = pa.table({"score": scores, "id": 3 * ids, "name": named("document", ids)})
        pq.write_table(table, f"docs/part-{number}.parquet")
    for column, kind in ("id", "integer"), ("name", "text"):
        job = f"run docs --key score -k 10% --keep {column} -o ours.parquet --overwrite --quiet"
        start = time.perf_counter()
        peak = float(
            subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *DTOPK, *job.split()])
        )
        figures = f"{peak:.0f} MiB in {time.perf_counter() - start:.1f} s, of 1024 MiB"
        found = pq.read_table("ours.parquet")
        indices = found["index"].to_numpy()
        expected = pa.array(3 * indices) if column == "id" else named("document", indices)
        assert len(found) == SCORED_ROWS // 10
        assert found[column].equals(pa.chunked_array([expected]))
        assert abs(found["value"][-1].as_py() - 0.9) < 1e-3
        yield Row(f"Top 10% of 10^8 rows with {kind} ids", figures, peak / 1024, at_most=1)


def main() -> None:
    parts = {part.__name__: part for part in (command, in_memory, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(HEADER)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in arguments.parts or parts:
            for row in parts[name](arguments.repeats):
                print(row, flush=True)


if __name__ == "__main__":
    main()
