"""Commands from Enter to exit, beside the scripts that a user would otherwise write.

    python -m benchmarks.jobs                        # all that this machine can run
    python -m benchmarks.jobs small shards           # some parts
    python -m benchmarks.jobs zarr --earlier DIR     # beside an earlier release, unpacked in DIR

Prints a Markdown table of ratios beside their targets. Each timed result is checked. With a GPU the
large array has 4 GiB, and otherwise 1 GiB.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.job_inputs import Inputs
from benchmarks.rows import HEADER, Row
from dtopk.launch.devices import why_no_gpu

K = 100
GROWING_ROWS = 300  # of 1 MiB. A smaller job would be spared the memory that Numba takes.
DTOPK = (sys.executable, "-m", "dtopk")
IN_NUMPY = """
import glob, sys, numpy as np
k, found = int(sys.argv[2]), []
for path in sorted(glob.glob(sys.argv[1])):
    x = np.load(path, mmap_mode="r")
    indices = np.argpartition(x, -k)[:, -k:]
    values = np.take_along_axis(x, indices, -1)
    order = np.argsort(-values)
    found.append([np.take_along_axis(array, order, -1) for array in (values, indices)])
values, indices = map(np.concatenate, zip(*found))
np.savez("theirs.npz", values=values, indices=indices)
"""
IN_THE_LIBRARY = """
import sys, numpy as np, dtopk
result = dtopk.topk(np.load(sys.argv[1], mmap_mode="r"), int(sys.argv[2]))
np.savez("theirs.npz", **result._asdict())
"""
# A child of this process would begin with this one's peak memory as its own.
PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def values_in(path: str) -> np.ndarray:
    if path.endswith(".npz"):
        return np.load(path)["values"]
    import zarr

    return zarr.open_array(path, path="values", mode="r")[...]


def check(path: str, expected: np.ndarray) -> None:
    np.testing.assert_array_equal(values_in(path), expected)


class Benchmark:
    """Each public method is a part."""

    def __init__(self, inputs: Inputs, repeats: int, earlier: Path | None, has_gpu: bool) -> None:
        self._inputs, self._repeats, self._earlier = inputs, repeats, earlier
        self._has_gpu, self._rows = has_gpu, 4096 if has_gpu else 1024

    def small(self) -> Iterator[Row]:
        for label, shape, k in ("96 bytes", (4, 6), 2), ("5 MB", (125, 10_000), K):
            path = self._inputs.npy(shape)
            theirs = self._time(sys.executable, "-c", IN_NUMPY, path, k)
            yield from self._beside(label, "the NumPy script", theirs, 4, path, "-k", k)

    def npy(self) -> Iterator[Row]:
        path = self._inputs.npy((self._rows, 262144))
        theirs = self._time(sys.executable, "-c", IN_THE_LIBRARY, path, K)
        label = f"`.npy` of {self._rows // 1024} GiB"
        yield from self._beside(label, "`topk` of a memory map", theirs, 1.4, path, "-k", K)

    def shards(self) -> Iterator[Row]:
        pattern = self._inputs.shards(2000, (16, 1000))
        theirs = self._time(sys.executable, "-c", IN_NUMPY, pattern, 10)
        job = pattern, "-k", 10
        yield from self._beside("2,000 shards", "the NumPy loop", theirs, 6, *job, out="ours.zarr")

    def warm(self) -> Iterator[Row]:
        import dask

        import dtopk
        from dtopk.cli import main

        path, expected = self._large_store()
        theirs = self._best(partial(_decompress, path))

        def in_the_library(device: str) -> None:
            found = dask.compute(*dtopk.topk(dtopk.read_array(path, device=device), K))[0]
            np.savez("ours.npz", values=found.get() if device == "gpu" else found)

        def as_a_job(device: str) -> None:
            main(f"run {path} -k {K} -o ours.npz --overwrite --quiet --device {device}".split())

        for device in ("cpu", "gpu")[: 1 + self._has_gpu]:
            for label, run in ("a job", as_a_job), ("`topk` of `read_array`", in_the_library):
                run(device)
                ours = self._best(partial(run, device))
                check("ours.npz", expected)
                workload = f"Zarr in a warm process, {label} on the {device.upper()}"
                yield _row(f"{workload}, against decompressing", ours, theirs, 1.5)

    def zarr(self) -> Iterator[Row]:
        path, expected = self._large_store()
        job = "run", path, "-k", K, "-o", "ours.npz", "--overwrite"
        ours = self._time(*DTOPK, *job)
        check("ours.npz", expected)
        if self._earlier:
            paths = os.pathsep.join([str(self._earlier), os.environ["PYTHONPATH"]])
            theirs = self._time(*DTOPK, *job, env=os.environ | {"PYTHONPATH": paths})
            check("ours.npz", expected)
            figures = f"{ours:.2f} s, {theirs:.2f} s"
            yield Row("Zarr: speed against the earlier release", figures, theirs / ours, at_least=3)
        yield from self._auto("Zarr", ours, job, expected)

    def knn(self) -> Iterator[Row]:
        if not self._has_gpu:
            return
        queries, base = self._inputs.npy((65536, 256)), self._inputs.npy((1 << 21, 256))
        job = "knn", queries, base, "-k", 10, "-o", "ours.npz", "--overwrite"
        ours = self._time(*DTOPK, *job)
        found, vectors = np.load("ours.npz"), np.load(base, mmap_mode="r")
        for row, query in enumerate(np.load(queries)[:2]):
            distances = np.einsum("ij,ij->i", vectors, vectors) - 2 * vectors @ query
            assert set(np.argpartition(distances, 10)[:10]) == set(found["indices"][row])
        yield from self._auto("`knn` of 65,536 x 2^21 x 256", ours, job, found["values"])

    def growth(self) -> Iterator[Row]:
        yield from self._tenfold("on disk", GROWING_ROWS, lambda path: path, "ours.zarr")

    def s3(self) -> Iterator[Row]:
        from tests.s3 import new_bucket, server

        with server() as endpoint, new_bucket(endpoint) as s3:

            def upload(path: Path) -> str:
                s3.fs.put(str(path), s3.url(path.name), recursive=True)
                return s3.url(path.name)

            yield from self._tenfold("on S3", GROWING_ROWS, upload, s3.url("ours.zarr"), s3.fs.get)

    def labelled(self) -> Iterator[Row]:
        import netCDF4

        for days in 1000, 10_000:
            path = self._inputs.netcdf((days, 180, 360))
            job = *DTOPK, "run", path, "-k", 10, "--overwrite", "-o"
            theirs = self._time(*job, "theirs.npz", "--axis", 0)
            ours = self._time(*job, "ours.nc", "--dim", "time")
            with netCDF4.Dataset("ours.nc") as file:
                check("theirs.npz", file["heat"][:])
                np.testing.assert_array_equal(file["time"][:], np.load("theirs.npz")["indices"])
            size = path.stat().st_size / 1e6
            yield _row(f"netCDF of {size:.0f} MB, labelled against bare", ours, theirs, 1.5)

    def _beside(
        self, label: str, other: str, theirs: float, target: float, *job: Any, out: str = "ours.npz"
    ) -> Iterator[Row]:
        job, expected = ("run", *job, "-o", out, "--overwrite"), values_in("theirs.npz")
        ours = self._time(*DTOPK, *job)
        check(out, expected)
        yield _row(f"{label}, against {other}", ours, theirs, target)
        yield from self._auto(label, ours, job, expected)

    def _auto(
        self, label: str, auto: float, job: Sequence[Any], expected: np.ndarray
    ) -> Iterator[Row]:
        """A device that takes longer than `auto` cannot beat it, and is stopped."""
        if self._has_gpu:
            times = {}
            for device in "cpu", "gpu":
                times[device] = self._time(*DTOPK, *job, "--device", device, timeout=1.2 * auto)
                if math.isfinite(times[device]):
                    check(job[job.index("-o") + 1], expected)
            device = min(times, key=times.__getitem__)
            best = min(times[device], 1.2 * auto)
            yield _row(f"{label}, `auto` against the faster {device.upper()}", auto, best, 1.2)

    def _tenfold(
        self,
        label: str,
        rows: int,
        place: Callable[[Path], Any],
        out: str,
        fetch: Callable[..., Any] | None = None,
    ) -> Iterator[Row]:
        costs = []
        for shape in (rows, 262144), (10 * rows, 262144):
            job = "run", place(self._inputs.zarr(shape)), "-k", K, "-o", out, "--overwrite"
            command = sys.executable, "-c", PEAK_MEMORY, *DTOPK, *job
            costs.append((self._time(*command), float(Path("out").read_text())))
            if fetch:
                fetch(out, local := f"fetched-{shape[0]}.zarr", recursive=True)
            check(local if fetch else out, self._inputs.best(shape, K))
        (seconds, peak), (more_seconds, higher_peak) = costs
        workload = f"Ten times a Zarr of {rows} MiB {label}"
        yield _row(f"{workload}: time", more_seconds, seconds, 11)
        figures = f"{higher_peak:.0f} MiB, {peak:.0f} MiB"
        yield Row(f"{workload}: peak memory", figures, higher_peak / peak, at_most=1.2)

    def _large_store(self) -> tuple[Path, np.ndarray]:
        shape = self._rows, 262144
        return self._inputs.zarr(shape), self._inputs.best(shape, K)

    def _time(self, *command: Any, **options: Any) -> float:
        def run() -> None:
            done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
            assert done.returncode == 0, done.stderr
            Path("out").write_text(done.stdout)

        try:
            return self._best(run)
        except subprocess.TimeoutExpired:
            return math.inf

    def _best(self, run: Callable[[], Any]) -> float:
        """The first of several runs warms the caches."""
        times = []
        for _ in range(self._repeats):
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
        return min(times)


def _decompress(store: Path) -> None:
    import numcodecs

    def decode(files: Sequence[Path]) -> None:
        buffer = np.empty(Inputs.CHUNK, np.float32)
        for file in files:
            numcodecs.Zstd().decode(file.read_bytes(), buffer)

    files, cores = sorted(store.glob("c/*/*")), len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(decode, [files[first::cores] for first in range(cores)]))


def _row(workload: str, ours: float, theirs: float, target: float) -> Row:
    return Row(workload, f"{ours:.2f} s, {theirs:.2f} s", ours / theirs, at_most=target)


def main() -> None:
    parts = [name for name in vars(Benchmark) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(parts)}")
    parser.add_argument("--earlier", type=Path, help="a folder with another release's package")
    parser.add_argument("--keep", type=Path, help="a folder in which inputs stay for the next run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    root = str(Path(__file__).parent.parent.resolve())
    os.environ["PYTHONPATH"] = os.pathsep.join([root, *filter(None, [os.getenv("PYTHONPATH")])])
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile its imports
    earlier = options.earlier and options.earlier.resolve()
    print(HEADER)
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        folder.mkdir(exist_ok=True)
        benchmark = Benchmark(Inputs(folder), options.repeats, earlier, not why_no_gpu())
        with chdir(folder):
            for part in options.parts or parts:
                for row in getattr(benchmark, part)():
                    print(row, flush=True)


if __name__ == "__main__":
    main()
