"""A stream through `RunningTopK` against one `topk` of all of it, with the results compared.

python -m benchmarks.streams cpu
python -m benchmarks.streams gpu
"""

import sys
import time

import numpy as np

import dtopk
from benchmarks.rows import HEADER, Row

PIECES, LENGTH, WIDTH, K = 16, 4096, 16384, 32


def streamed(x):
    best = dtopk.RunningTopK(K, axis=0)
    for start in range(0, len(x), LENGTH):
        best.add(x[start : start + LENGTH])
    return best.result()


def at_once(x):
    return dtopk.topk(x, K, axis=0)


def milliseconds(call, x):
    began = time.perf_counter()
    int(call(x).indices[0, 0])  # which waits for a GPU
    return 1e3 * (time.perf_counter() - began)


def measure(xp):
    x = xp.random.default_rng(0).standard_normal((PIECES * LENGTH, WIDTH), dtype=np.float32)
    assert all((ours == its).all() for ours, its in zip(streamed(x), at_once(x), strict=True))
    rounds = [[milliseconds(call, x) for call in (streamed, at_once)] for _ in range(7)]
    stream, whole = np.median(rounds, axis=0)
    name = f"{PIECES} pieces of {LENGTH} x {WIDTH} along axis 0, k = {K}, against one topk"
    return Row(name, f"{stream:.1f} and {whole:.1f} ms", stream / whole, at_most=2)


if __name__ == "__main__":
    print(HEADER, measure(__import__({"cpu": "numpy", "gpu": "cupy"}[sys.argv[1]])), sep="\n")
