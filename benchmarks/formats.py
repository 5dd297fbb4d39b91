"""How the time and the peak memory of `dtopk run` grow with the file, for each format.

    python -m benchmarks.formats [NAME ...]

Each file has 300 MB and then 3 GB, of vectors with 384 float32. Each result is checked.
"""

import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.jobs import DTOPK, PEAK_MEMORY
from benchmarks.rows import HEADER, Row

WIDTH, SLAB_ROWS, SLABS, K = 384, 10_000, 20, 10


def netcdf3(path, slabs):
    import netCDF4

    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as file:
        dims = file.createDimension("time", None), file.createDimension("cell", WIDTH)
        variable = file.createVariable("x", "f4", dims)
        for number, slab in enumerate(slabs):
            variable[number * SLAB_ROWS :] = slab


def hdf5_with_blosc(path, slabs):
    import h5py
    import hdf5plugin

    hdf5plugin.register()
    with h5py.File(path, "w") as file:
        shape = len(slabs) * SLAB_ROWS, WIDTH
        data = file.create_dataset("x", shape, "f4", chunks=(1000, WIDTH), **hdf5plugin.Blosc())
        for number, slab in enumerate(slabs):
            data[number * SLAB_ROWS : (number + 1) * SLAB_ROWS] = slab


def parquet(path, slabs):
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"x": pa.list_(pa.float32(), WIDTH)})
    with pq.ParquetWriter(path, schema) as writer:
        for slab in slabs:
            writer.write_table(
                pa.table([pa.FixedSizeListArray.from_arrays(slab.ravel(), WIDTH)], ["x"])
            )


def safetensors(path, slabs):
    from safetensors.numpy import save_file

    save_file({"x": np.concatenate(slabs)}, path)


def fvecs(path, slabs):
    with path.open("wb") as file:
        for slab in slabs:
            np.insert(slab.view(np.int32), 0, WIDTH, 1).tofile(file)


def fbin(path, slabs):
    with path.open("wb") as file:
        file.write(struct.pack("<II", len(slabs) * SLAB_ROWS, WIDTH))
        file.writelines(slab.data for slab in slabs)


def sparse_npz(path, slabs):
    import scipy.sparse

    halves = [scipy.sparse.csr_array(slab.clip(0)) for slab in slabs[:1]] * len(slabs)
    scipy.sparse.save_npz(path, scipy.sparse.vstack(halves), compressed=False)


WRITERS = {
    "x.nc": netcdf3,
    "x.h5": hdf5_with_blosc,
    "x.parquet": parquet,
    "x.safetensors": safetensors,
    "x.fvecs": fvecs,
    "x.fbin": fbin,
    "x.npz": sparse_npz,
}


def cost(name, slab, count):
    """Seconds and MiB, the least of two runs."""
    import zarr

    with tempfile.TemporaryDirectory() as folder:
        WRITERS[name](path := Path(folder, name), [slab] * count)
        job = *DTOPK, "run", path, "-k", str(K), "-o", (out := f"{folder}/o.zarr"), "--overwrite"
        costs = []
        for _ in range(2):
            began = time.perf_counter()
            peak = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *job, "--quiet"])
            costs.append((time.perf_counter() - began, float(peak)))
        found = zarr.open_array(out, path="values")[...].reshape(count, SLAB_ROWS, K)
    assert (found == np.sort(slab)[:, : -K - 1 : -1]).all()
    return np.min(costs, 0)


def main(names):
    slab = np.random.default_rng(0).standard_normal((SLAB_ROWS, WIDTH), np.float32)
    print(HEADER)
    for name in names:
        small, large = (cost(name, slab, count) for count in (SLABS, 10 * SLABS))
        for what, less, more, most in zip(("s", "MiB"), small, large, (11, 1.3), strict=True):
            figures = f"{more:.1f} {what}, {less:.1f} {what}"
            print(Row(f"Ten times {name}", figures, more / less, at_most=most), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or WRITERS)
