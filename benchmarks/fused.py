"""What `topk_logprobs` and `by_magnitude` cost, with every result checked. Needs PyTorch.

python -m benchmarks.fused gpu
python -m benchmarks.fused cpu    # on one core
"""

import sys
from functools import partial

import dask
import torch

import dtopk
from benchmarks.rows import HEADER, Row

K = 64
MOST_READS = {torch.float32: 1.3, torch.bfloat16: 1.6}


def checked_calls(x):
    """Plain top-k, top-k by magnitude, and log-probabilities."""
    calls = [partial(dtopk.topk, x, K, by_magnitude=on) for on in (False, True)]
    calls.append(partial(dtopk.topk_logprobs, x, K))
    head = x[:16].double()
    for call, scores in zip(calls, (head, head.abs(), head), strict=True):
        values, indices = (result[:16] for result in call())
        assert indices.equal(scores.sort(stable=True, descending=True).indices[:, :K])
    expected = head.log_softmax(-1).gather(-1, indices)
    torch.testing.assert_close(values.double(), expected, rtol=1e-6, atol=1e-6)
    return calls


def on_the_gpu(dtype):
    import cupy

    from benchmarks.gpu_timing import microseconds, read

    x = (3 * torch.randn(4096, 131072, device="cuda")).to(dtype)
    calls = partial(read, cupy.from_dlpack(x.view(torch.uint8))), *checked_calls(x)
    bare, plain, magnitudes, ours = map(microseconds, calls)
    figures = f"{ours:.0f} and {bare:.0f} µs"
    yield Row(
        f"Log-probabilities, {dtype}, in reads", figures, ours / bare, None, MOST_READS[dtype]
    )
    figures = f"{magnitudes:.0f} and {plain:.0f} µs"
    yield Row(f"By magnitude, {dtype}, against plain", figures, magnitudes / plain, at_most=1.1)


def on_the_cpu(dtype):
    from benchmarks.cpu import milliseconds

    torch.set_num_threads(1)
    dask.config.set({"dtopk.threads": 1})
    x = (3 * torch.randn(256, 151936)).to(dtype)
    calls = *checked_calls(x), lambda: x.log_softmax(-1).topk(K)
    plain, magnitudes, ours, theirs = milliseconds(*calls)
    figures = f"{ours:.1f} and {theirs:.1f} ms"
    yield Row(f"Log-probabilities, {dtype}, lead over PyTorch", figures, theirs / ours, at_least=4)
    figures = f"{magnitudes:.1f} and {plain:.1f} ms"
    yield Row(f"By magnitude, {dtype}, against plain", figures, magnitudes / plain, at_most=1.1)


if __name__ == "__main__":
    torch.manual_seed(0)
    measure = {"gpu": on_the_gpu, "cpu": on_the_cpu}[sys.argv[1]]
    print(HEADER, *(row for dtype in MOST_READS for row in measure(dtype)), sep="\n")
