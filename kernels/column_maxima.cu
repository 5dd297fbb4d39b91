// Window maxima for `prune.cu` when rows are strided: a thread for each window, with neighbouring
// threads in neighbouring rows, which is where neighbouring addresses are.
#include "row.cuh"

constexpr int kWindow = WINDOW * kVector;

KERNEL(column_maxima, 1) {
  // A block takes a few rows and several windows of each, so that its stores fill whole sectors.
  const u32 across = smaller<u64>(job.rows, kWarp), row_tiles = ceil_div<u64>(job.rows, across);
  const u64 item = u64(blockIdx.x / row_tiles) * THREADS + threadIdx.x;
  const u64 number = u64(blockIdx.x % row_tiles) * across + item % across;
  const u64 window = item / across;
  if (number >= job.rows || window * kWindow >= job.n) return;

  const Row row(job, number);
  const int length = smaller<u64>(kWindow, job.n - window * kWindow);
  const Bits* element = row.data + i64(window * kWindow) * job.stride;
  Key best = 0;
#pragma unroll 16
  for (int i = 0; i < length; ++i, element += job.stride) {
    best = larger(best, raw_key(job, Key(*element) << kSpareBits));
  }
  job[job.maxima][number * job.windows + window] = settle(job, best);
}
