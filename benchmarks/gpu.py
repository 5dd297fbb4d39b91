"""Times dtopk beside CUB, RAFT, torch.topk and a read of the input, and checks every result.

    benchmarks/peers/build build/peers
    python -m benchmarks.gpu --peers build/peers --out build/gpu

It writes the measurements as JSON, a table with each target, and a chart.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from timeit import timeit

import cupy
import torch

import dtopk
from benchmarks import gpu_report
from benchmarks import gpu_workloads as workloads
from benchmarks.gpu_timing import microseconds, read
from benchmarks.gpu_workloads import as_cupy, check, make
from benchmarks.peers import Peers

FIRST_CALL = """
import time, cupy, dtopk
x = cupy.empty({shape}, "float32")
start = time.perf_counter()
dtopk.topk(x, {k})
cupy.cuda.Device().synchronize()
print(time.perf_counter() - start)
"""


def planned(x, k, sorted, index_dtype):
    """A function that runs a plan on its own buffers, those buffers, and the workspace's size."""
    array = as_cupy(x)
    plan = dtopk.SelectK(*x.shape, k, array.dtype, sorted=sorted, index_dtype=index_dtype)
    values = x.new_zeros((len(x), k))
    indices = torch.zeros_like(values, dtype=getattr(torch, index_dtype))
    out, workspace = (as_cupy(values), as_cupy(indices)), cupy.empty(plan.workspace_bytes, "u1")
    return lambda: plan(array, out, workspace=workspace), (values, indices), plan.workspace_bytes


def measure(x, k, sorted, rivals):
    array = as_cupy(x)
    cell = {"batch": len(x), "n": x.shape[1], "k": k, "dtype": array.dtype.name}
    cell |= {"bytes": array.nbytes, "read": microseconds(lambda: read(array))}
    for name, index_dtype in [("dtopk32", "int32"), ("dtopk", "int64")]:
        run, (values, indices), cell["workspace"] = planned(x, k, sorted, index_dtype)
        cell[name] = microseconds(run)
        check(x, values, indices, sorted)
    cell["output"] = values.nbytes + indices.nbytes
    for name, (run, their_values) in rivals.items():
        cell[name] = microseconds(run, repeats=5)
        assert torch.equal(their_values.sort().values, values.sort().values), f"{name} differs"
    return cell


def torch_topk(x, k, sorted):
    out = torch.topk(x, k, sorted=sorted)
    return lambda: torch.topk(x, k, sorted=sorted, out=tuple(out)), out.values


def compile_kernels():
    """Side by side, which takes a fraction of the time that the grids would spend on it."""
    a = product([1], workloads.A_LENGTHS, workloads.A_COUNTS, workloads.A_DTYPES)
    b = product(workloads.B_SHAPES, ["float32", "float16"])
    problems = [*(problem for problem in a if problem[2] < problem[1]), *((*s, d) for s, d in b)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda problem: dtopk.SelectK(*problem), problems))


def grid_a(peers):
    grid = product(workloads.A_DTYPES, workloads.A_LENGTHS, workloads.DRAWS_FOR_ENTROPY)
    for dtype, n, entropy in grid:
        x = make(entropy, (1, n), dtype)
        for k in (k for k in workloads.A_COUNTS if k < n):
            rivals = {"CUB": peers.cub(x, k)}
            if dtype == "float32":
                rivals |= {"RAFT": peers.raft(x, k, False), "torch": torch_topk(x, k, False)}
            yield {"grid": "A", "data": entropy} | measure(x, k, False, rivals)


def grid_b(peers):
    variants = [(pattern, "float32") for pattern in workloads.B_PATTERNS]
    variants += [("normal", "float16"), ("normal", "bfloat16")]
    for (batch, n, k), (pattern, dtype) in product(workloads.B_SHAPES, variants):
        x = make(pattern, (batch, n), dtype)
        rivals = {"torch": torch_topk(x, k, True)} if pattern == "normal" else {}
        if (pattern, dtype) == ("normal", "float32"):
            rivals["RAFT"] = peers.raft(x, k, True)
        yield {"grid": "B", "data": pattern} | measure(x, k, True, rivals)


def along_axis_0():
    x = make("normal", (3650, 65536), "float32")
    array = as_cupy(x)
    check(x.T, *(torch.from_dlpack(a.T) for a in dtopk.topk(array, 10, axis=0)), sorted=True)
    return {
        "read": microseconds(lambda: read(array)),
        "dtopk": microseconds(lambda: dtopk.topk(array, 10, axis=0)),
        "torch": microseconds(lambda: torch.topk(x, 10, dim=0)),
    }


def host_time(batch, n, k, calls=100):
    x = make("normal", (batch, n), "float32")
    array = as_cupy(x)
    runs = {
        "SelectK": planned(x, k, True, "int64")[0],
        "topk": lambda: dtopk.topk(array, k),
        "torch": lambda: torch.topk(x, k),
    }
    # The host's speed drifts, so the three take turns.
    rounds = [
        [timeit(run, torch.cuda.synchronize, number=calls) for run in runs.values()]
        for _ in range(30)
    ]
    best = [1e6 * min(seconds) / calls for seconds in zip(*rounds, strict=True)]
    return {"shape": [batch, n, k], **dict(zip(runs, best, strict=True))}


def first_call_seconds(shape, k):
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"CUPY_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-c", FIRST_CALL.format(shape=shape, k=k)]
        return float(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", type=Path, required=True, help="what peers/build made")
    parser.add_argument("--out", type=Path, required=True, help="a directory for the results")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    compile_kernels()
    peers = Peers(arguments.peers)
    results = {
        "card": torch.cuda.get_device_name(),
        "cells": [*grid_b(peers), *grid_a(peers)],
        "axis 0": along_axis_0(),
        "host": [host_time(1, 131072, 50), host_time(32, 4096, 16), host_time(8, 256, 8)],
        "first call": max(first_call_seconds((64, 2**17), 50), first_call_seconds(2**26, 10**5)),
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "gpu.json").write_text(json.dumps(results))
    gpu_report.write(results, arguments.out)


if __name__ == "__main__":
    main()
