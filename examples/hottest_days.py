"""The ten hottest days of every grid cell, with their dates, on made-up temperatures with gaps.

python examples/hottest_days.py [--days 3650] [--latitudes 90]
"""

import time

import click
import dask.array as da
import numpy as np
import xarray as xr

import dtopk.xarray  # noqa: F401 (adds `.dtopk`)


def temperatures(days, latitudes):
    """Lazy daily maxima in chunks of a year: climate, seasons and noise, with 2% missing."""
    dates = xr.date_range("2010-01-01", periods=days)
    lat = (np.arange(latitudes) + 0.5) * 180 / latitudes - 90
    lon = np.linspace(0, 360, 2 * latitudes, endpoint=False)
    season = np.cos(2 * np.pi * (dates.day_of_year.to_numpy() - 200) / 365)
    usual = 40 * np.cos(np.radians(lat)) - 10 + np.outer(season, lat / 6)

    rng, shape, chunks = da.random.default_rng(0), (days, len(lat), len(lon)), (365, -1, -1)
    heat = rng.normal(0, 3, shape, chunks=chunks) + usual[..., None]
    heat = da.where(rng.random(shape, chunks=chunks) < 0.02, np.nan, heat).astype(np.float32)
    coords = {"time": dates, "lat": lat, "lon": lon}
    return xr.DataArray(heat, coords, name="temperature", attrs={"units": "degC"})


@click.command()
@click.option("--days", type=click.IntRange(10), default=3650)
@click.option("--latitudes", type=click.IntRange(1), default=90)
def main(days, latitudes):
    heat = temperatures(days, latitudes)

    start = time.perf_counter()
    hottest = heat.dtopk.topk(10, dim="time").compute()
    seconds = time.perf_counter() - start

    cell = hottest.sel(lat=48, lon=2, method="nearest")
    print(f"The hottest days at latitude {cell.lat.item():g}, longitude {cell.lon.item():g}:")
    for day, value in zip(cell.time.values.astype("M8[D]"), cell.values, strict=True):
        print(f"  {day}  {value:.1f} {hottest.units}")
    print(f"Made and ranked {days} days in each of {heat[0].size} cells in {seconds:.2f} s")


if __name__ == "__main__":
    main()
