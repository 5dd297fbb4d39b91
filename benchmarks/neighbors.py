"""Times `dtopk.knn`, preparation included, beside FAISS on one core or beside cuBLAS and FlashLib.

    python -m benchmarks.neighbors cpu [PART ...]
    python -m benchmarks.neighbors gpu [PART ...] [--earlier DIR] [--embeddings FILE.npy]

Prints a Markdown table, and checks every result that it times. A row shows the metric that fared
worst. The embeddings are by default those of sentence-transformers/all-MiniLM-L6-v2.
"""

import argparse
import os
import subprocess
import sys
import tracemalloc
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import dtopk
from benchmarks.calls import microseconds
from benchmarks.rows import HEADER, Row

METRICS, DTYPES = ("l2", "ip", "cosine"), ("float32", "float16")
CHECKED_QUERIES = 8
IN_AN_EARLIER_RELEASE = """
import sys, time, cupy, dtopk
queries, base = (cupy.random.randn(n, 384, dtype="f4").astype(sys.argv[1]) for n in (4096, 2**20))
for metric in sys.argv[2:]:
    for _ in range(2):
        began = time.perf_counter()
        dtopk.knn(queries, base, 4096, metric=metric)
        cupy.cuda.Device().synchronize()
    print(1000 * (time.perf_counter() - began))
"""


class Benchmark:
    """Each public method is a part. These run on both devices."""

    def __init__(self, xp, batch, options):
        self._xp, self._batch, self._options = xp, batch, options
        self._rng = xp.random.default_rng(0)

    def exclusions(self):
        count, rows, width = self._batch
        for dtype in DTYPES:
            queries, base = self._normal(count, rows, width, dtype)
            pairs = {}
            for metric in METRICS:  # those that a user has seen are among the nearest
                seen = dtopk.knn(queries, base, 100, metric=metric).indices
                calls = (self._checked(queries, base, 10, metric, x) for x in (seen, None))
                pairs[metric] = self._times(*calls)
            yield _worst(f"{_name(queries, base)}, 100 exclusions, against none", pairs, 1.25)

    def hard(self):
        for dtype in DTYPES:
            originals, noise = self._normal(100, 4000, 384, "float32")
            copies = (originals[self._rng.integers(0, 100, 4000)] + 1e-6 * noise).astype(dtype)
            yield self._against_normal("Near copies", copies, copies, 15, 3)
            words = self._xp.asarray(_embeddings(self._options.embeddings)).astype(dtype)
            yield self._against_normal("MiniLM's words", words[: self._batch[0]], words, 10, 1.5)
            far = (x + 1000 for x in self._normal(*self._batch, dtype))
            yield self._against_normal("Normal data plus 1000", *far, 10, 1.5)

    def memory(self):
        """The peak beyond the inputs, the result and a copy of the base in half precision."""
        queries, base = self._normal(*self._batch, "float32")
        for k in 10, 4096:
            call = self._checked(queries, base, k, "l2")
            # The result is in float64 at first, and only a GPU makes the copy.
            extra = (
                self._peak(call) - 20 * len(queries) * k - base.nbytes // 2 * (self._xp is not np)
            )
            figures = f"{extra >> 20} MiB, {self.TILE_BYTES >> 20} MiB"
            name = f"{_name(queries, base)}, k = {k}: memory, against a tile"
            yield Row(name, figures, extra / self.TILE_BYTES, at_most=1)

    def _against_normal(self, label, queries, base, k, at_most):
        data = (queries, base), self._normal(len(queries), *base.shape, base.dtype)
        pairs = {m: self._times(*(self._checked(*x, k, m) for x in data)) for m in METRICS}
        return _worst(f"{label}, {_name(queries, base)}, against normal data", pairs, at_most)

    def _normal(self, count, rows, width, dtype):
        draw = partial(self._rng.standard_normal, dtype=np.float32)
        return [draw((n, width)).astype(dtype, copy=False) for n in (count, rows)]

    def _times(self, *calls):
        wait = lambda _: self._xp is np or self._xp.cuda.Device().synchronize()  # noqa: E731
        return [time / 1000 for time in microseconds(*calls, wait=wait, turns=3)]

    def _checked(self, queries, base, k, metric, exclude=None, index=None):
        """The call to time, once sampled queries have had the scores that float64 finds."""
        call = partial(dtopk.knn, queries, base, k, metric=metric, exclude=exclude)
        call = partial(index.search, queries, k) if index else call
        xp, some = self._xp, slice(None, None, -(-len(queries) // CHECKED_QUERIES))
        values, indices = (x[some] for x in call())
        parts = xp.array_split(base, 1 + base.size // 2**24)
        scores = xp.concatenate([_scores(xp, queries[some], part, metric) for part in parts], 1)
        if exclude is not None:
            scores[xp.arange(len(scores))[:, None], exclude[some]] = -np.inf
        expected = xp.sort(scores, axis=1)[:, ::-1][:, :k]
        for found in -values if metric == "l2" else values, xp.take_along_axis(scores, indices, 1):
            assert xp.allclose(found, expected, 2e-7, 1e-5), f"wrong {metric} neighbours"
        return call


class OnTheCpu(Benchmark):
    TILE_BYTES = 64 << 20

    def _peak(self, call):
        tracemalloc.start()
        call()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    def faiss(self):
        import faiss

        for count, dtype in product((1, 1000), DTYPES):
            queries, base = self._normal(count, 122_000, 384, dtype)
            plain, indexed = {}, {}
            for metric in METRICS:
                flat = (faiss.IndexFlatL2 if metric == "l2" else faiss.IndexFlatIP)(384)
                flat.add(base.astype(np.float32))
                calls = [partial(flat.search, queries.astype(np.float32), 10)]
                for index in (None, dtopk.Index(base, metric, copy=False))[: 1 + (count == 1)]:
                    calls.append(self._checked(queries, base, 10, metric, index=index))
                theirs, ours, *through_an_index = self._times(*calls)
                plain[metric], indexed[metric] = (ours, theirs), (*through_an_index, theirs)
            name = f"{_name(queries, base)}, against FAISS"
            yield _worst(name, plain, 1.2 if count == 1 else 1)
            if count == 1:
                yield _worst(f"{name}, through an `Index`", indexed, 0.8)

    def wide(self):
        queries, base = self._normal(500, 500, 100_000, "float32")

        def in_numpy():
            squares = np.einsum("ij,ij->i", base, base)
            return np.argpartition(squares - 2 * (queries @ base.T), 10)[:, :10]

        pairs = {"l2": self._times(self._checked(queries, base, 10, "l2"), in_numpy)}
        yield _worst(f"{_name(queries, base)}, against NumPy", pairs, 3)


class OnAGpu(Benchmark):
    TILE_BYTES = 2 << 30

    def _peak(self, call):
        with self._xp.cuda.using_allocator((pool := self._xp.cuda.MemoryPool()).malloc):
            call()
        return pool.total_bytes()

    def batches(self):
        import torch

        for (width, k), dtype in product([(128, 10), (384, 100), (768, 10)], DTYPES):
            queries, base = self._normal(4096, 2**20, width, dtype)
            left, right = (torch.from_dlpack(x).half() for x in (queries, base))
            calls = [self._checked(queries, base, k, metric) for metric in METRICS]
            *ours, alone = self._times(*calls, partial(torch.mm, left, right.T))
            pairs = {metric: (time, alone) for metric, time in zip(METRICS, ours, strict=True)}
            name = f"{_name(queries, base)}, k = {k}, against the float16 product"
            yield _worst(name, pairs, 1.2 if width == 128 else 2.2)

    def flashlib(self):
        import torch
        from flashlib import flash_knn

        for dtype in DTYPES:
            queries, base = self._normal(4096, 2**20, 128, dtype)
            peer = partial(
                flash_knn, *map(torch.from_dlpack, (queries, base)), 10, backend="triton"
            )
            pairs = {"l2": self._times(self._checked(queries, base, 10, "l2"), peer)}
            yield _worst(f"{_name(queries, base)}, k = 10, against FlashLib", pairs, 0.5)

    def earlier(self):
        if not (folder := self._options.earlier):
            return
        for dtype in DTYPES:
            command = sys.executable, "-c", IN_AN_EARLIER_RELEASE, dtype, *METRICS
            theirs = map(float, subprocess.check_output(command, cwd=folder).split())
            queries, base = self._normal(4096, 2**20, 384, dtype)
            ours = self._times(*(self._checked(queries, base, 4096, metric) for metric in METRICS))
            pairs = dict(zip(METRICS, zip(ours, theirs, strict=True), strict=True))
            yield _worst(f"{_name(queries, base)}, k = 4096, against that release", pairs, 0.5)

    def few(self):
        from benchmarks.gpu_timing import read

        for count, dtype in product((1, 32), DTYPES):
            queries, base = self._normal(count, 2**22, 384, dtype)
            for is_indexed in (False, True)[: 1 + (dtype == "float32")]:
                pairs = {}
                for metric in METRICS:
                    index = dtopk.Index(base, metric, copy=False) if is_indexed else None
                    call = self._checked(queries, base, 10, metric, index=index)
                    pairs[metric] = self._times(call, partial(read, base))
                name = f"{_name(queries, base)}, against a read"
                name += ", through an `Index`" * is_indexed
                yield _worst(name, pairs, 0.8 if is_indexed else 1.4)


def _scores(xp, queries, base, metric):
    """In float64. The greater is the nearer."""
    queries, base = queries.astype(np.float64), base.astype(np.float64)
    if metric == "l2":
        return xp.stack([-xp.linalg.norm(base - query, axis=1) for query in queries])
    if metric == "cosine":
        queries, base = (x / xp.linalg.norm(x, axis=1, keepdims=True) for x in (queries, base))
    return queries @ base.T


def _embeddings(path):
    if path:
        return np.load(path)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    file = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    return load_file(file)["embeddings.word_embeddings.weight"]


def _name(queries, base):
    return f"{len(queries)} x {len(base)} x {base.shape[1]}, {base.dtype}"


def _worst(workload, pairs, at_most):
    metric = max(pairs, key=lambda metric: pairs[metric][0] / pairs[metric][1])
    ours, theirs = pairs[metric]
    return Row(workload, f"{ours:.2f} ms ({metric}), {theirs:.2f} ms", ours / theirs, None, at_most)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--earlier", type=Path, help="a folder with another release's package")
    parser.add_argument("--embeddings", type=Path, help="word embeddings, for a machine offline")
    options = parser.parse_args()
    if options.device == "gpu":
        import cupy

        benchmark = OnAGpu(cupy, (4096, 2**20, 384), options)
    elif len(cores := os.sched_getaffinity(0)) > 1:  # BLAS has counted them already
        os.sched_setaffinity(0, {min(cores)})
        os.execv(sys.executable, sys.orig_argv)
    else:
        benchmark = OnTheCpu(np, (1000, 122_000, 384), options)
    print(HEADER)
    for part in options.parts or [name for name in dir(benchmark) if name[0].islower()]:
        for row in getattr(benchmark, part)():
            print(row, flush=True)


if __name__ == "__main__":
    main()
