"""dtopk beside Dask's own `topk`, which finds no indices, on four dask-cuda workers.

    python -m benchmarks.dask_topk

The workers share the first GPU, and hold the 16 GiB of `benchmarks/clusters.py`.
"""

import time

import dask
from distributed import wait

import dtopk
from benchmarks.clusters import gpu_cluster, header, milliseconds, normal_on_gpu, show


def main() -> None:
    header("Four GPU workers", "dtopk, ms", "Dask's `topk`, ms")
    with gpu_cluster(4):
        x = normal_on_gpu((64, 1 << 26), (64, 1 << 21))
        for k in 100, 200_000:
            ours = milliseconds(lambda k=k: wait(dask.persist(*dtopk.topk(x, k))), 3)
            wait(x[:2].topk(k).persist())  # compiles on every worker; one whole run takes seconds
            started = time.perf_counter()
            wait(values := x.topk(k).persist())
            show(f"k = {k:,}", ours, 1e3 * (time.perf_counter() - started))
            assert (values.compute() == dtopk.topk(x, k).values.compute()).all()


if __name__ == "__main__":
    main()
