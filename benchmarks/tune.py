"""Sweeps the constants of `dtopk/gpu/tuning.py`, and reports what the table should hold.

    python -m benchmarks.tune [FIELD ...]

Each field is varied alone, on the shapes whose launches it changes. The shapes are not those of
the benchmark, so that the table is not fitted to it.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean

import cupy
import torch

from benchmarks.gpu_timing import microseconds
from benchmarks.gpu_workloads import check, make
from dtopk.core.order import order_for
from dtopk.gpu import strategy
from dtopk.gpu.program import Program, describe
from dtopk.gpu.recipe import Problem
from dtopk.gpu.tuning import TUNING

CHOICES = {
    "vector_bytes": [8, 16],
    "short_n": [256, 1024, 4096],
    "short_threads": [32, 64, 128],
    "binned_k": [12, 20, 33],
    "binned_share_per_thread": [1 / 12000, 1 / 6000, 1 / 3000],
    "binning_residents": [768, 1024],
    "losing_groups": [2, 4, 8],
    "lookahead_bytes": [2**22, 2**23, 2**24],
    "cluster_elements": [4096, 8192, 16384],
    "sieve_k": [128, 384, 1024],
    "sieve_threads": [32, 128, 512],
    "sieve_residents": [768, 1024, 1536],
    "sieve_loads": [2, 4],
    "sieve_draws": [4, 8, 16],
    "few_rows_threads": [256, 512, 1024],
    "second_launch_bytes": [65536, 131072, 262144],
    "block_entries": [14336, 28672, 57344],
    "span_scale": [0.5, 1, 2],
    "fused_rows": [0.1, 0.4, 1],
    "fused_row_bytes": [16384, 65536, 262144],
    "fused_maxima_bytes": [16384, 32768],
    "fused_loads": [4, 8],
    "fused_bytes_per_thread": [192, 384, 768],
    "winners_per_thread": [2, 4],
    "prune_threads": [256, 512, 1024],
    "prune_residents": [1024, 1280],
    "maxima_threads": [128, 256, 512],
    "maxima_loads": [2, 4, 8],
    "unsampled_elements": [2**19, 2**21, 2**24],
    "free_draws": [8192, 32768, 131072],
    "sample_groups": [256, 512, 1024, 2048],
    "filter_threads": [128, 256, 512],
    "filter_loads": [4, 8],
    "filter_block_bytes": [65536, 131072, 2**30],
    "team_threads": [256, 512, 1024],
    "few_entries": [1024, 4096, 8192],
    "tree_n": [0, 256, 512],
    "tree_elements": [20, 36, 68],
    "whole_share": [0.12, 0.25, 0.5],
    "listed_share": [0.001, 0.005, 0.05],
    "unlisted_share": [0.2, 0.4, 0.8],
    "bucket_threads": [128, 256],
    "bucket_held": [8, 10, 12],
    "bucket_filling": [0.7, 0.75, 0.85],
    "partition_held": [8, 12],
}
SHAPES = [
    *[(4_000_000, 60, 4), (1_000_000, 240, 8), (250_000, 1000, 15), (60_000, 4000, 30)],
    *[(8000, 32_000, 60), (1000, 128_000, 40), (1000, 128_000, 250), (1000, 128_000, 2000)],
    *[(4000, 16_000, 2000), (1000, 32_000, 1000), (100, 60_000, 500), (1, 30_000, 2000)],
    *[(1, 12_000, 20), (1, 60_000, 2000), (1, 128_000, 40), (60, 128_000, 40), (250, 50_001, 40)],
    *[(250, 1_000_000, 90), (15, 16_000_000, 900), (1, 1_000_000, 2000), (1, 16_000_000, 100)],
    *[(1, 60_000, 30_000), (1, 250_000_000, 2000), (1, 250_000_000, 500_000)],
    *[(1, 1_000_000, 30_000), (1, 4_000_000, 30_000), (1, 250_000_000, 8_000_000)],
    *[
        (6_000_000, 41, 10),
        (100_000, 2500, 700),
        (1000, 250_000, 30_000),
        (60, 4_000_000, 2_000_000),
    ],
]
PROBLEMS = [(*shape, "float32") for shape in SHAPES]
PROBLEMS += [(8000, 32_000, 60, "float16"), (1, 250_000_000, 2000, "float16")]


def recipe_for(batch, n, k, dtype, **changes):
    order = order_for(cupy.dtype(dtype))
    size = order.dtype.itemsize
    problem = Problem((1, batch, n), (0, n * size, size), order, k, sorted=batch > 1 or k < 100)
    return strategy.choose(problem, describe(0), TUNING._replace(**changes))


def time_recipe(recipe, x):
    params, program = recipe.launches[0].params, Program(recipe, 0)
    values = x.new_zeros((len(x), params.k))
    indices = torch.zeros_like(values, dtype=torch.int64)
    time = microseconds(lambda: program(x.data_ptr(), values.data_ptr(), indices.data_ptr()))
    check(x, values, indices, params.sorted)
    return time


def main(fields):
    recipes = {
        (problem, field, value): recipe_for(*problem, **{field: value})
        for problem in PROBLEMS
        for field in fields
        for value in CHOICES[field]
    }
    with ThreadPoolExecutor() as pool:  # compiles them all
        list(pool.map(lambda recipe: Program(recipe, 0), set(recipes.values())))
    times = {}
    for problem in PROBLEMS:
        x = make("normal", problem[:2], problem[3])
        for recipe in {recipe for (of, *_), recipe in recipes.items() if of == problem}:
            times[recipe] = time_recipe(recipe, x)

    for field in fields:
        values = CHOICES[field]
        tried = {problem: [recipes[problem, field, v] for v in values] for problem in PROBLEMS}
        rows = {p: [times[r] for r in each] for p, each in tried.items() if len(set(each)) > 1}
        if not rows:
            continue
        means = [geometric_mean(column) for column in zip(*rows.values(), strict=True)]
        best = values[means.index(min(means))]
        print(f"\n{field} is {getattr(TUNING, field)}, and should be {best}. µs for {values}:")
        for problem, row in rows.items():
            print(f"  {problem!s:40}", *(f"{time:7.1f}" for time in row))


if __name__ == "__main__":
    main(sys.argv[1:] or list(CHOICES))
