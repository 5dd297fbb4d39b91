"""Lazy top-k beside Dask's `max`, and a file's way into the GPU.

    python -m benchmarks.graphs        # on the CPU
    python -m benchmarks.graphs gpu    # on a GPU

Prints a Markdown table of ratios beside their targets. Each timed result is checked.
"""

import argparse
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster, wait

import dtopk
from benchmarks.rows import HEADER, Row

K = 100
MIB = 1 << 20


def median_seconds(run: Callable[[], Any], repeats: int = 5) -> tuple[float, Any]:
    result, times = run(), []
    for _ in range(repeats):
        started = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - started)
    return statistics.median(times), result


def persisted(client: Client, x: da.Array, label: str) -> Row:
    """Both times include building the graph, and bringing the result to the client."""
    wait(x := x.persist())
    ours, (values, _) = median_seconds(lambda: dask.compute(*dtopk.topk(x, K)))
    theirs, largest = median_seconds(lambda: x.max(axis=1).compute())
    assert (values[:, 0] == largest).all()
    client.cancel(x)
    return Row(
        f"Persisted {x.nbytes // MIB} MiB, {x.numblocks[0]} x {x.numblocks[1]} chunks, two {label}"
        " workers: speed against `max`",
        f"{ours * 1e3:.0f} ms, {theirs * 1e3:.0f} ms",
        theirs / ours,
        at_least=4,
    )


def persisted_on_cpu() -> Iterator[Row]:
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        for n, down in product((32768, 262144), (1, 16, 256)):
            chunks = 256 // down, n * down // 256
            x = da.random.default_rng(0).random((256, n), np.float32, chunks=chunks)
            yield persisted(client, x, "CPU")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float  # of the whole process, with every library that it has loaded


def approximate_growth() -> Iterator[Row]:
    """There are far more windows than a chunk has entries."""

    def seconds(n: int) -> float:
        x = np.random.default_rng(0).standard_normal(n, np.float32)
        lazy = da.from_array(x, 10_000)
        time, found = median_seconds(lambda: dask.compute(*dtopk.approx_topk(lazy, n // 40)))
        assert (found[1] == dtopk.approx_topk(x, n // 40).indices).all()
        return time

    less, more = seconds(400_000), seconds(4_000_000)
    workload = "Approximate, k = n / 40, in chunks of 10,000: n = 4,000,000 against a tenth"
    yield Row(workload, f"{more:.2f} s, {less:.2f} s", more / less, at_most=16)


def reduce_store(path: Path, k: int | None, axis: int | None) -> tuple[Cost, np.ndarray]:
    """The cost of top-k of a store, or of `max` if `k` is None, and the maxima that it found."""

    def reduce(x: da.Array) -> np.ndarray:
        with dask.config.set(num_workers=2):
            if k is None:
                return x.max(axis).compute()
            return dask.compute(*dtopk.topk(x, k, axis))[0][..., 0]

    reduce(dtopk.read_array(path).blocks[0])  # loads the libraries and the compiled kernels
    times = []
    for _ in range(3):
        started = time.perf_counter(), time.process_time()
        largest = reduce(dtopk.read_array(path))
        times.append((time.perf_counter() - started[0], time.process_time() - started[1]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Cost(*np.min(times, axis=0), peak), largest


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    # A child of this process would begin with this one's peak memory as its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def write_store(path: Path, rows: int) -> Path:
    store = zarr.create_array(path, shape=(rows, 100_000), chunks=(50, 25_000), dtype=np.float32)
    x = da.random.default_rng(0).standard_normal(store.shape, (50, -1), dtype=np.float32)
    x.store(store, lock=False, scheduler="threads")
    return path


def zarr_stores(folder: Path) -> Iterator[Row]:
    small, large = write_store(folder / "small", 1000), write_store(folder / "large", 10_000)
    jobs = ("each row", K, 1), ("the whole array", 1000, None)
    for _, k, axis in jobs:
        in_new_process(reduce_store, small, k, axis)  # so that no measured process compiles
    for label, k, axis in jobs:
        ours, found = in_new_process(reduce_store, small, k, axis)
        theirs, largest = in_new_process(reduce_store, small, None, axis)
        np.testing.assert_array_equal(found, largest)
        workload = f"Zarr of 400 MB, top {k} of {label}"
        yield compare(f"{workload}: CPU time against `max`", ours, theirs, "cpu_seconds", 1.4)
        yield compare(f"{workload}: peak memory against `max`", ours, theirs, "peak_mib", 1.5)
        tenfold, found = in_new_process(reduce_store, large, k, axis)
        np.testing.assert_array_equal(found, dtopk.read_array(large).max(axis).compute())
        workload = f"Zarr of 4 GB against 400 MB, top {k} of {label}"
        yield compare(f"{workload}: time", tenfold, ours, "seconds", 11)
        yield compare(f"{workload}: peak memory", tenfold, ours, "peak_mib", 1.2)


def compare(workload: str, ours: Cost, other: Cost, field: str, target: float) -> Row:
    left, right = getattr(ours, field), getattr(other, field)
    figures = "{:.0f} MiB, {:.0f} MiB" if field == "peak_mib" else "{:.2f} s, {:.2f} s"
    return Row(workload, figures.format(left, right), left / right, at_most=target)


def file_to_gpu(folder: Path) -> Iterator[Row]:
    import cupy

    path = folder / "x.npy"
    np.save(path, cupy.random.default_rng(0).random((8192, 131072), cupy.float32).get())

    def through_read_array() -> np.ndarray:
        result = dtopk.topk(dtopk.read_array(path, device="gpu"), K)
        # One task at a time, as on a dask-cuda worker.
        return dask.compute(*result, scheduler="sync")[1].get()

    def through_memmap() -> np.ndarray:
        return dtopk.topk(cupy.asarray(np.load(path, mmap_mode="r")), K).indices.get()

    ours, found = median_seconds(through_read_array)
    theirs, expected = median_seconds(through_memmap, repeats=3)
    np.testing.assert_array_equal(found, expected)
    yield Row(
        "Cached 4 GiB `.npy` through the GPU: speed against memmap and `cupy.asarray`",
        f"{ours:.2f} s, {theirs:.2f} s",
        theirs / ours,
        at_least=3,
    )


def persisted_on_gpu(folder: Path) -> Iterator[Row]:
    """Two workers share the first GPU, which only `cluster up` and `join` allow."""

    def start(verb: str) -> subprocess.Popen[bytes]:
        options = folder, "--device", "gpu", "--workers", "1"
        return subprocess.Popen([sys.executable, "-m", "dtopk", "cluster", verb, *options])

    servers = [start("up")]
    try:
        while not (folder / "cluster.json").exists() and servers[0].poll() is None:
            time.sleep(0.1)
        servers.append(start("join"))
        with dtopk.connect(folder) as client:
            client.wait_for_workers(2, timeout=60)
            for chunks in (1024, 16384), (64, 262144):
                yield persisted(client, random_on_gpu((1024, 1 << 22), chunks), "GPU")
    finally:
        for server in reversed(servers):
            server.terminate()
            server.wait()


def random_on_gpu(shape: tuple[int, int], chunk: tuple[int, int]) -> da.Array:
    import cupy

    def fill(block_id: tuple[int, int]) -> Any:
        return cupy.random.default_rng(block_id[0] << 20 | block_id[1]).random(chunk, cupy.float32)

    chunks = da.core.normalize_chunks(chunk, shape)
    return da.map_blocks(fill, chunks=chunks, meta=cupy.empty((0, 0), np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", nargs="?", choices=["cpu", "gpu"], default="cpu")
    on_gpu = parser.parse_args().device == "gpu"
    print(HEADER)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        on_gpus = file_to_gpu(folder), persisted_on_gpu(folder / "cluster")
        on_cpus = approximate_growth(), persisted_on_cpu(), zarr_stores(folder)
        for part in on_gpus if on_gpu else on_cpus:
            for row in part:
                print(row, flush=True)


if __name__ == "__main__":
    main()
