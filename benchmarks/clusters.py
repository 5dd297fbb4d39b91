"""Top-k across real workers: time, bytes sent between them, and memory.

    python benchmarks/clusters.py gpu 4 8       # dask-cuda workers that share the first GPU
    python benchmarks/clusters.py bytes 2 4 16  # CPU workers, on data that is hard to divide
    python benchmarks/clusters.py small         # a result that is larger than either worker

It prints a Markdown table, and checks each result. It uses only public names, so with an earlier
release on PYTHONPATH it gives the figures to compare with.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr
from dask.core import flatten
from distributed import Client, LocalCluster, default_client, futures_of, wait

import dtopk

MIB = 1 << 20


def show(*cells: Any) -> None:
    print(
        "|",
        " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def header(*names: str) -> None:
    show(*names)
    show(*["---"] * len(names))


def milliseconds(run: Callable[[], Any], repeats: int = 5) -> float:
    run()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def moved_by(client: Client, build: Callable[[], Any]) -> tuple[float, Any]:
    """The MiB that workers send each other for a result, and that result, on the workers."""

    def sent() -> int:
        return sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )

    before = sent()
    wait(result := dask.persist(*build()))
    return (sent() - before) / MIB, result


def empty_round(client: Client, x: da.Array) -> float:
    """A task on each worker and one root, which do nothing."""
    held = defaultdict(list)
    futures = {future.key: future for future in futures_of(x)}
    for key, (worker, *_) in client.who_has(list(futures.values())).items():
        held[worker].append(futures[key])
    nothing = dask.delayed(lambda *_: 0, pure=False)
    return milliseconds(
        lambda: wait(client.compute(nothing(*(nothing(*own) for own in held.values())))), 9
    )


@contextmanager
def gpu_cluster(count: int) -> Iterator[Client]:
    cluster = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None, silence_logs=50)
    with cluster, Client(cluster) as client:
        options = ["--host", "127.0.0.1", "--no-dashboard", "--memory-limit", "0", "--name"]
        command = [
            sys.executable,
            "-m",
            "dask",
            "cuda",
            "worker",
            cluster.scheduler_address,
            *options,
        ]
        workers = [
            subprocess.Popen([*command, f"w{i}"], stderr=subprocess.DEVNULL) for i in range(count)
        ]
        try:
            client.wait_for_workers(count, timeout=90)
            yield client
        finally:
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.wait()


def gpu_pool(client: Client) -> np.ndarray:
    """The MiB in each worker's memory pool, which is then emptied of what is unused."""

    def measure() -> float:
        pool = sys.modules["cupy"].get_default_memory_pool()
        size = pool.total_bytes() / MIB
        pool.free_all_blocks()
        return size

    return np.array([size for _, size in sorted(client.run(measure).items())])


def normal_on_gpu(shape: tuple[int, int], chunks: tuple[int, int]) -> da.Array:
    with dask.config.set({"array.backend": "cupy"}):
        return dealt(da.random.default_rng(0).standard_normal(shape, chunks=chunks, dtype="f4"))


def dealt(x: da.Array) -> da.Array:
    """`x`, dealt to the workers in turn. Otherwise the first to warm up would take most of it."""
    client, tasks = default_client(), dict(x.dask)
    places = zip(flatten(x.__dask_keys__()), cycle(sorted(client.nthreads())))
    futures = {key: client.submit(partial(tasks[key]), key=key, workers=at) for key, at in places}
    wait(list(futures.values()))
    return da.Array(futures, x.name, x.chunks, meta=x._meta)


def check(x: da.Array, axis: int | None, values: da.Array) -> None:
    """The values descend, and exactly k entries of each row reach the last, ties aside."""
    last, k = values[..., -1:], values.shape[-1]
    counts = (x > last).sum(axis), (x >= last).sum(axis), (values[..., 1:] > values[..., :-1]).sum()
    above, reaching, rises = dask.compute(*counts)
    assert (above < k).all()
    assert (reaching >= k).all()
    assert rises == 0


def on_gpus(count: int, everything: bool) -> None:
    import cupy

    def line(name: str, x: da.Array, k: int, axis: int | None = -1, repeats: int = 5) -> None:
        build = partial(dtopk.topk, x, k, axis)
        time.sleep(0.3)  # until the workers have dropped earlier results
        gpu_pool(client)
        before = gpu_pool(client)
        try:
            took = milliseconds(lambda: wait(dask.persist(*build())), repeats)
        except MemoryError:
            show(count, name, "out of memory")
            return
        extra = (gpu_pool(client) - before).max()
        moved, result = moved_by(client, build)
        show(count, name, took, moved, sum(a.nbytes for a in result) / MIB, extra)
        first_rows = x if axis is None else x[:2]
        if axis is not None:
            check(first_rows, axis, result[0][:2])
        else:
            started = time.perf_counter()
            values, _ = dask.compute(*build())
            show(count, f"{name}, fetched", 1e3 * (time.perf_counter() - started))
            assert (values[1:] <= values[:-1]).all()
            reaching = x.map_blocks(
                lambda c, cut: cupy.count_nonzero(c > cut).reshape(1, 1),
                float(values[-1]),
                meta=x._meta,
            )
            assert k - 1000 < reaching.sum().compute() < k

    with gpu_cluster(count) as client:
        x = normal_on_gpu((64, 1 << 26), (64, 1 << 21))
        show(count, "An empty round", empty_round(client, x))
        for k in 100, 10_000, 200_000:
            line(f"64 x 2^26, k = {k:,}", x, k, repeats=9 if k < 100_000 else 3)
        if not everything:
            return
        line("The same as one row, k = 4e7", x, 40_000_000, None, 1)
        x = normal_on_gpu((32768, 1 << 17), (2048, 1 << 15))
        line("32768 x 2^17 in 16 x 4 chunks, k = 2048", x, 2048, repeats=2)
        x = normal_on_gpu((256, 1 << 22), (256, 1 << 13))
        lazy = milliseconds(lambda: dask.compute(*dtopk.topk(abs(x), 100)), 2)
        show(count, "`abs` of 512 chunks, k = 100", lazy)
        show(count, "Dask's `max` of those", milliseconds(lambda: abs(x).max(1).compute(), 2))
        index = dtopk.Index(normal_on_gpu((1 << 22, 384), (1 << 18, 384)))
        query = cupy.random.standard_normal((1, 384), dtype="f4")
        _ = index.nbytes  # waits for the workers
        took = milliseconds(lambda: wait(dask.persist(*index.search(query, 10))), 9)
        show(count, "`Index` of 2^22 x 384, one query", took)


def patterned(pattern: str, rows: int, length: int, count: int, number: int) -> np.ndarray:
    """Chunk `number` of an array whose chunks are dealt to `count` workers in turn."""
    noise = np.random.default_rng(number).random((rows, length), np.float32)
    if pattern == "sorted":
        return np.sort(noise) + np.float32(number)
    if pattern == "all equal":
        return np.ones_like(noise)
    return noise + np.float32(pattern == "winners on one worker" and number % count == 1)


def of_unknown_length(x: Any, k: int) -> Any:
    if isinstance(x, da.Array):
        x = da.Array(x.dask, x.name, (x.chunks[0], (np.nan,) * x.numblocks[1]), meta=x._meta)
    return dtopk.topk(x, k)


def approximate(x: Any, k: int) -> Any:
    return dtopk.approx_topk(x, k, recall_target=0.8)


def logprobs(x: Any, k: int) -> Any:
    return dtopk.topk_logprobs(x, k)


def bytes_moved(count: int) -> None:
    cluster = LocalCluster(
        n_workers=count, threads_per_worker=1, dashboard_address=None, silence_logs=50
    )
    with cluster, Client(cluster) as client:
        workers, chunks = sorted(client.nthreads()), 2 * count
        for call, rows, length, k in (
            (dtopk.topk, 1, 1 << 20, 400_000),
            (dtopk.topk, 400, 4000, 1000),
            (dtopk.topk, 4000, 400, 100),
            *((call, 400, 4000, 1000) for call in (approximate, logprobs, of_unknown_length)),
        ):
            ratios = []
            for pattern in "random", "sorted", "all equal", "winners on one worker":
                make, name = (
                    partial(patterned, pattern, rows, length, count),
                    f"x-{uuid.uuid4().hex}",
                )
                futures = {
                    (name, 0, i): client.submit(
                        make, i, key=(name, 0, i), workers=workers[i % count]
                    )
                    for i in range(chunks)
                }
                wait(list(futures.values()))
                sizes, meta = ((rows,), (length,) * chunks), np.empty((0, 0), np.float32)
                lazy = da.map_blocks(
                    lambda block_id, make=make: make(block_id[1]), chunks=sizes, meta=meta
                )
                expected = call(np.hstack([make(i) for i in range(chunks)]), k)
                for x in da.Array(futures, name, sizes, meta=meta), lazy:
                    moved, result = moved_by(client, partial(call, x, k))
                    assert (result[1].compute() == expected.indices).all()
                    ratios.append(moved * MIB / sum(a.nbytes for a in result))
            show(count, f"{call.__name__}, {rows} rows, k = {k:,}", *ratios)


def small_workers() -> None:
    n, k = 200_000_000, 60_000_000
    options = {"threads_per_worker": 1, "memory_limit": "900MiB", "dashboard_address": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=2, **options) as cluster,
        Client(cluster) as client,
    ):
        x = da.random.default_rng(0).random(n, np.float32, chunks=4_000_000)
        whole = x.compute(scheduler="sync")
        np.save(path := Path(folder, "x.npy"), whole)
        expected, workers = dtopk.topk(whole, k).indices, set(client.nthreads())
        run = [
            sys.executable,
            "-m",
            "dtopk",
            "run",
            path,
            "-k",
            str(k),
            "--cluster",
            cluster.scheduler_address,
        ]

        def by_command() -> Any:
            subprocess.run([*run, "--quiet", "-o", f"{folder}/top.zarr"], check=True)
            return zarr.open_group(f"{folder}/top.zarr")["indices"][:]

        for name, work in (
            (
                "Python",
                lambda: np.concatenate(dask.compute(*dtopk.topk(x, k).indices.to_delayed())),
            ),
            ("Command", by_command),
        ):
            started = time.perf_counter()
            assert (work() == expected).all()
            show(name, time.perf_counter() - started, len(workers - set(client.nthreads())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=["gpu", "bytes", "small"])
    parser.add_argument("workers", type=int, nargs="*", default=[4])
    arguments = parser.parse_args()
    if arguments.workload == "gpu":
        header("Workers", "Workload", "ms", "Moved, MiB", "Result, MiB", "Extra memory, MiB")
        for count in arguments.workers:
            on_gpus(count, everything=count == 4)
    elif arguments.workload == "bytes":
        patterns = "Random", "Sorted", "Equal", "On one"
        header(
            "Workers",
            "Bytes moved over the result's",
            *(f"{p}, {how}" for p in patterns for how in ("persisted", "lazy")),
        )
        for count in arguments.workers:
            bytes_moved(count)
    else:
        header("The top 30% of 2e8 on two workers of 900 MiB", "Seconds", "Restarts")
        small_workers()


if __name__ == "__main__":
    main()
