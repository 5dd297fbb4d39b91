"""Wall time of a call on the user's own kind of array, beside that library's top-k.

    python -m benchmarks.calls cpu
    python -m benchmarks.calls gpu

Prints a Markdown table, and checks every result that it times. On the CPU all have one core.
"""

import os
import statistics
import sys
import time
from functools import partial

import numpy as np

from benchmarks.rows import HEADER, Row

# (batch, n, k, dtype)
SERVING = [
    (128, 256, 8, "float32"),
    (16384, 256, 8, "bfloat16"),
    (16384, 896, 16, "float32"),
    (1, 151936, 50, "float32"),
    (32, 151936, 50, "bfloat16"),
    (256, 262144, 64, "bfloat16"),
    (64, 131072, 2048, "float32"),
]
TURN_SECONDS = 0.02


def microseconds(*calls, wait=lambda result: None, turns=7):
    """The calls take turns at a loop, which ends when the device has finished too."""

    def loop(call, count):
        began = time.perf_counter()
        for _ in range(count):
            result = call()
        wait(result)
        return (time.perf_counter() - began) / count

    for call in calls:
        loop(call, 1)
    counts = [max(1, min(int(TURN_SECONDS / loop(call, 1)), 1000)) for call in calls]
    times = [list(map(loop, calls, counts)) for _ in range(turns)]
    return [1e6 * statistics.median(column) for column in zip(*times, strict=True)]


def ratio(workload, ours, theirs, at_most):
    return Row(workload, f"{ours:.1f} µs, {theirs:.1f} µs", ours / theirs, at_most=at_most)


def tensor_rows(batch, n, k, dtype, device, at_most):
    import torch

    import dtopk

    x = torch.randn(batch, n, device=device).to(getattr(torch, dtype))
    wait = (lambda _: torch.cuda.synchronize()) if x.is_cuda else (lambda _: None)
    expected, name = x.topk(k).values, f"{batch} x {n}, k = {k}, {dtype}"
    calls = [partial(dtopk.topk, x, k), partial(torch.topk, x, k)]
    if x.is_cuda:
        from benchmarks.gpu_workloads import as_cupy

        calls.append(partial(dtopk.topk, as_cupy(x), k))
        assert np.array_equal(calls[2]().indices.get(), calls[0]().indices.cpu())
    assert torch.equal(calls[0]().values, expected)
    ours, theirs, *on_cupy = microseconds(*calls, wait=wait)
    if at_most:
        yield ratio(f"{name}: tensors, against `torch.topk`", ours, theirs, at_most)
    if on_cupy:
        yield ratio(f"{name}: CuPy, against tensors", on_cupy[0], ours, 1)
    with dtopk.patch_torch():
        assert torch.equal(x.topk(k).values, expected)
        (patched,) = microseconds(calls[1], wait=wait)
    yield ratio(f"{name}: `torch.topk` patched, against not", patched, theirs, 1.3)


def new_batch_sizes(device):
    import torch

    import dtopk

    x = torch.randn(400, 50257, device=device)
    wait = torch.cuda.synchronize if x.is_cuda else lambda: None

    def seconds(rows):
        began = time.perf_counter()
        dtopk.topk(rows, 50)
        wait()
        return time.perf_counter() - began

    for batch in range(2, 400, 2):  # compiles whatever the sizes between them need
        seconds(x[:batch])
    pairs = [(seconds(rows := x[:batch]), seconds(rows)) for batch in range(3, 60, 2)]
    new, warm = (1e6 * statistics.median(column) for column in zip(*pairs, strict=True))
    yield ratio("A batch size not seen before, against a warm call", new, warm, 10)


def inside_jit(batch, device):
    import jax

    from dtopk import xla

    with jax.default_device(jax.devices(device)[0]):
        x = jax.random.normal(jax.random.key(0), (batch, 131072))
    functions = partial(xla.top_k, k=50), partial(jax.lax.top_k, k=50), lambda x: x.max(1)
    calls = [partial(jax.jit(function), x) for function in functions]
    assert all(map(np.array_equal, calls[0](), calls[1]()))
    ours, theirs, read = microseconds(*calls, wait=jax.block_until_ready)
    name = f"{batch} x 131072, k = 50, inside `jax.jit`"
    if device == "gpu":
        yield ratio(f"{name}, against `max`", ours, read, 1.35)
    figures = f"{ours:.0f} µs, {theirs:.0f} µs"
    yield Row(f"{name}: speed against `lax.top_k`", figures, theirs / ours, at_least=3)


def on_the_cpu():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import dtopk
    from benchmarks.cpu import MAIN

    yield from tensor_rows(32, 64, 4, "float32", "cpu", 4)
    yield from tensor_rows(1, 50257, 50, "float32", "cpu", 0.5)
    for shape in *SERVING, *[(*shape, "float32") for shape in MAIN]:
        yield from tensor_rows(*shape, "cpu", None)
    x = np.random.default_rng(0).standard_normal((1, 50257), np.float32)
    assert np.array_equal(dtopk.topk(x, 50).values, np.sort(x)[:, :-51:-1])
    times = microseconds(partial(dtopk.topk, x, 50), x.max)
    yield ratio("1 x 50257, k = 50: NumPy, against a read", *times, 3)
    yield from new_batch_sizes("cpu")
    yield from inside_jit(64, "cpu")


def on_a_gpu():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for shape in SERVING:
        yield from tensor_rows(*shape, "cuda", 1.2 if shape == SERVING[0] else 0.5)
    yield from new_batch_sizes("cuda")
    yield from inside_jit(1024, "gpu")


if __name__ == "__main__":
    print(HEADER)
    for row in {"cpu": on_the_cpu, "gpu": on_a_gpu}[sys.argv[1]]():
        print(row, flush=True)
