"""Files of normal float32 numbers for jobs to read. Each is made once, on all cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Inputs:
    CHUNK = (64, 32768)

    folder: Path

    def npy(self, shape: Shape) -> Path:
        def write(path: Path) -> None:
            array = np.lib.format.open_memmap(path, "w+", np.float32, shape)
            _each_slab(shape, array.__setitem__)

        return self._made(shape, ".npy", write)

    def zarr(self, shape: Shape) -> Path:
        import zarr

        def write(path: Path) -> None:
            array = zarr.create_array(path, shape=shape, chunks=self.CHUNK, dtype=np.float32)
            _each_slab(shape, array.__setitem__)

        return self._made(shape, ".zarr", write)

    def netcdf(self, shape: Shape) -> Path:
        import netCDF4

        def write(path: Path) -> None:
            with netCDF4.Dataset(path, "w") as file:
                for dim, size in zip(dims := ("time", "lat", "lon"), shape, strict=True):
                    file.createDimension(dim, size)
                    file.createVariable(dim, "f8", dim)[:] = np.arange(size)
                file["time"].setncatts({"units": "days since 2000-01-01", "calendar": "noleap"})
                heat = file.createVariable("heat", "f4", dims, fill_value=1e20)
                _each_slab(shape, heat.__setitem__, threads=1)

        return self._made(shape, ".nc", write)

    def shards(self, count: int, shape: Shape) -> Path:
        def write(path: Path) -> None:
            path.mkdir()
            for number in range(count):
                shard = np.random.default_rng(number).standard_normal(shape, np.float32)
                np.save(path / f"part-{number:05}.npy", shard)

        return self._made((count, *shape), "-shards", write) / "*.npy"

    def best(self, shape: Shape, k: int) -> np.ndarray:
        """The greatest `k` of each row of the array of that shape, by NumPy."""

        def write(path: Path) -> None:
            def keep(rows: slice, slab: np.ndarray) -> None:
                found[rows] = np.sort(np.partition(slab, -k)[:, -k:])[:, ::-1]

            found = np.lib.format.open_memmap(path, "w+", np.float32, (shape[0], k))
            _each_slab(shape, keep)

        return np.load(self._made(shape, f"-best-{k}.npy", write))

    def _made(self, shape: Shape, ending: str, write: Callable[[Path], None]) -> Path:
        path = self.folder / f"{'x'.join(map(str, shape))}{ending}"
        if not path.exists():
            write(draft := path.with_name(f"draft-{path.name}"))
            draft.rename(path)
        return path


def _each_slab(
    shape: Shape, use: Callable[[slice, np.ndarray], Any], threads: int | None = None
) -> None:
    step = Inputs.CHUNK[0] * max(1, Inputs.CHUNK[1] // int(np.prod(shape[1:])))

    def make(start: int) -> None:
        rows = slice(start, min(start + step, shape[0]))
        random = np.random.default_rng([start, *shape])
        use(rows, random.standard_normal((rows.stop - start, *shape[1:]), np.float32))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(make, range(0, shape[0], step)))
