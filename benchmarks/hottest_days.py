"""The CPU time of each cell's ten hottest days with their dates, beside that of `max("time")`.

python benchmarks/hottest_days.py
"""

import tempfile
import time

import numpy as np
import xarray as xr

import dtopk.xarray  # noqa: F401 (adds `.dtopk`)

CHUNKINGS = [(365, 90, 180), (730, 45, 90), (3650, 30, 60)]


def temperatures():
    rng, days = np.random.default_rng(0), xr.date_range("2010-01-01", periods=3650)
    season = 10 * np.cos(2 * np.pi * (days.day_of_year.to_numpy(np.float32) - 200) / 365)
    heat = 3 * rng.standard_normal((3650, 90, 180), np.float32) + season[:, None, None]
    heat[rng.random(heat.shape, np.float32) < 0.02] = np.nan
    return xr.DataArray(heat, {"time": days}, ("time", "lat", "lon"), "temperature")


def cpu_seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def maximum(heat):
    return heat.max("time").compute()


def hottest(heat):
    return heat.dtopk.topk(10, "time").compute()


def main():
    heat = temperatures()
    days = np.argsort(-heat.values, axis=0, kind="stable")[:10].copy()  # NaN sorts last
    values, dates = np.take_along_axis(heat.values, days, 0), heat.time.values[days]

    print("3650 x 90 x 180, float32, 2% missing, k = 10; CPU time on Dask's threads\n")
    print("| source | chunks | max, ms | topk with dates, ms | ratio (at most 3) |")
    print("|---|---|---|---|---|")
    for chunks in CHUNKINGS:
        chunked = heat.chunk(dict(zip(heat.dims, chunks, strict=True))).persist()
        with tempfile.TemporaryDirectory() as store:
            chunked.to_zarr(store, consolidated=False)
            stored = xr.open_zarr(store, consolidated=False).temperature
            for name, source in ("memory", chunked), ("Zarr", stored):
                result = hottest(source)
                np.testing.assert_array_equal(result, values)
                np.testing.assert_array_equal(result.time, dates)
                times = [[cpu_seconds(f, source) for f in (maximum, hottest)] for _ in range(5)]
                read, ours = 1000 * np.min(times, axis=0)
                print(f"| {name} | {chunks} | {read:.0f} | {ours:.0f} | {ours / read:.2f} |")


if __name__ == "__main__":
    main()
