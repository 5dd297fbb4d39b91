"""Times work on the GPU, and reads an array once, which is the yardstick."""

import statistics
from functools import cache

import cupy

READ = cupy.RawKernel(
    """
extern "C" __global__ void read(const uint4* x, long long count, unsigned* result) {
  const long long first = blockIdx.x * 1024ll + threadIdx.x;
  unsigned best = 0;
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint4 v = x[min(first + 256 * i, count - 1)];
    best = max(max(best, max(v.x, v.y)), max(v.z, v.w));
  }
  if (best == 0x12345678) *result = best;  // keeps the loads, at next to no cost in stores
}""",
    "read",
)


@cache
def _scratch():
    return cupy.random.default_rng(0).random(2**28, cupy.float32), cupy.empty(1, cupy.uint32)


def read(x):
    vectors = x.nbytes // 16
    READ((-(-vectors // 1024),), (256,), (x.data.ptr, vectors, _scratch()[1]))


def microseconds(run, repeats=9, lead=1):
    """The median time on the device. Reading `lead` GiB empties L2 and lets the host run ahead."""
    run()
    events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(repeats)]
    for start, end in events:
        for _ in range(lead):
            read(_scratch()[0])
        start.record()
        run()
        end.record()
    events[-1][1].synchronize()
    return 1000 * statistics.median(cupy.cuda.get_elapsed_time(*pair) for pair in events)


def replayed(run):
    """`run`, which launches on PyTorch's current stream, as a CUDA graph."""
    import torch

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            run()
        graph.capture_end()
    return graph.replay
