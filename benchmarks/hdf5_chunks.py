"""Our reading of HDF5 chunks against h5py's, in boxes on all cores as a job reads them.

    python -m benchmarks.hdf5_chunks [MIB]

h5py holds one lock while it reads, so the lead grows with the cores. The target is for 16.
"""

import os
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import numpy as np

from benchmarks.rows import HEADER, Row
from dtopk.io.inputs import open_input

WIDTH, BOX_ROWS = 4096, 2048
LAYOUTS = {"gzip": {"compression": "gzip", "shuffle": True}, "uncompressed": {}}


def write(path, mib, tile, options):
    """The same chunk again and again, compressed once."""
    with h5py.File(path, "w") as file:
        data = file.create_dataset("x", (mib * 64, WIDTH), "f4", chunks=tile.shape, **options)
        data[: len(tile)] = tile
        _, stored = data.id.read_direct_chunk((0, 0))
        for start in range(len(tile), len(data), len(tile)):
            data.id.write_direct_chunk((start, 0), stored)


def greatest(read, rows):
    boxes = [np.s_[at : min(rows, at + BOX_ROWS), 0:WIDTH] for at in range(0, rows, BOX_ROWS)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return max(pool.map(lambda box: read(box).max(), boxes))


def by_dtopk(path):
    data = open_input([path])
    return greatest(data.read, data.shape[0])


def by_h5py(path):
    with h5py.File(path) as file:
        return greatest(file["x"].__getitem__, len(file["x"]))


def main(mib=512):
    print(HEADER)
    for name, options in LAYOUTS.items():
        for rows in (64, 4) if options else (64,):  # h5py is left the small uncompressed ones
            tile = np.random.default_rng(0).normal(280, 10, (rows, WIDTH)).round(2).astype("f4")
            with tempfile.TemporaryDirectory() as folder:
                write(path := f"{folder}/x.h5", int(mib), tile, options)
                assert by_dtopk(path) == by_h5py(path) == tile.max()
                runs = (partial(read, path) for read in (by_dtopk, by_h5py))
                ours, theirs = (min(timeit.repeat(run, number=1, repeat=2)) for run in runs)
            workload = f"{name}, chunks of {tile.nbytes >> 10} KiB"
            print(Row(workload, f"{ours:.3f} s, {theirs:.3f} s", theirs / ours, at_least=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
