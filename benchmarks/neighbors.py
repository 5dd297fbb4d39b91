"""Times `dtopk.knn` beside its matrix product on the CPU, or beside PyTorch on a GPU.

python benchmarks/neighbors.py [--device cpu|gpu]
"""

import statistics
import time
import tracemalloc

import click
import numpy as np

import dtopk

CHECKED_QUERIES = 32


def check(xp, result, queries, base, metric):
    """Sampled queries have the scores that float64 finds, and the rows that have those scores."""
    sample = slice(None, None, len(queries) // CHECKED_QUERIES)
    values, indices = result.values[sample], result.indices[sample]
    queries, base = queries[sample].astype(np.float64), base.astype(np.float64)
    scores = queries @ base.T
    query_squares, base_squares = (queries**2).sum(1)[:, None], (base**2).sum(1)
    if metric == "l2":
        scores, values = -xp.sqrt(query_squares + base_squares - 2 * scores), -values
    elif metric == "cosine":
        scores /= xp.sqrt(query_squares * base_squares)
    expected = xp.sort(scores, axis=1)[:, ::-1][:, : values.shape[1]]
    for found in values, xp.take_along_axis(scores, indices, 1):
        assert xp.allclose(found, expected, rtol=2e-5), f"wrong {metric} neighbours"


def tiled_product(queries, base, rows, columns):
    tile = np.empty((rows, columns), np.float32)
    for row in range(0, len(queries), rows):
        for column in range(0, len(base), columns):
            left, right = queries[row : row + rows], base[column : column + columns]
            np.matmul(left, right.T, out=tile[: len(left), : len(right)])


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def on_the_cpu():
    rng = np.random.default_rng(0)
    queries, base = (rng.standard_normal((n, 128), np.float32) for n in (2000, 200_000))
    print("2,000 x 200,000 x 128, float32, k = 10; the product in the best of three tilings\n")
    print("| metric | product, s | knn, s | ratio (at most 1.4) | extra MB (under 300) |")
    print("|---|---|---|---|---|")
    for metric in "l2", "ip", "cosine":
        check(np, dtopk.knn(queries, base, 10, metric=metric), queries, base, metric)
        products, searches = [], []
        for _ in range(3):
            for tiling in (500, 4000), (2000, 2000), (2000, 8000):
                products.append(seconds(tiled_product, queries, base, *tiling))
            searches.append(seconds(dtopk.knn, queries, base, 10, metric=metric))
        tracemalloc.start()
        dtopk.knn(queries, base, 10, metric=metric)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        product, search = min(products), min(searches)
        ratio = search / product
        print(f"| {metric} | {product:.2f} | {search:.2f} | {ratio:.2f} | {peak / 1e6:.0f} |")


def on_the_gpu():
    import cupy
    import torch

    def milliseconds(function, *arguments, **options):
        def finish():
            function(*arguments, **options)
            torch.cuda.synchronize()

        finish()
        return 1000 * statistics.median(seconds(finish) for _ in range(5))

    def product(queries, base):
        return queries @ base.T

    def product_and_topk(queries, base):
        return product(queries, base).topk(100)

    torch.manual_seed(0)
    print(f"4096 x 2^20 x 384, k = 100, on {torch.cuda.get_device_name()}, in milliseconds\n")
    print("| dtype | torch product | with topk | knn ip | speed-up | target | knn l2 | cosine |")
    print("|---|---|---|---|---|---|---|---|")
    for name, target in ("float32", 1.4), ("float16", 2.5):
        dtype = getattr(torch, name)
        tensors = [torch.randn(n, 384, dtype=dtype, device="cuda") for n in (4096, 2**20)]
        alone, peer = milliseconds(product, *tensors), milliseconds(product_and_topk, *tensors)
        torch.cuda.empty_cache()
        queries, base = map(cupy.from_dlpack, tensors)
        ours = {}
        for metric in "ip", "l2", "cosine":
            check(cupy, dtopk.knn(queries, base, 100, metric=metric), queries, base, metric)
            ours[metric] = milliseconds(dtopk.knn, queries, base, 100, metric=metric)
        cupy.get_default_memory_pool().free_all_blocks()
        print(
            f"| {name} | {alone:.1f} | {peer:.1f} | {ours['ip']:.1f} | {peer / ours['ip']:.2f} "
            f"| {target} | {ours['l2']:.1f} | {ours['cosine']:.1f} |",
            flush=True,
        )


@click.command()
@click.option("--device", type=click.Choice(["cpu", "gpu"]), default="cpu")
def main(device):
    {"cpu": on_the_cpu, "gpu": on_the_gpu}[device]()


if __name__ == "__main__":
    main()
