// Window maxima for `prune.cu` when rows are strided: a thread for each window, with neighbouring
// threads in neighbouring rows, which is where neighbouring addresses are.
#include "row.cuh"

constexpr int kWindow = WINDOW * kVector;
constexpr int kAlong = THREADS / ACROSS;  // a block takes this many windows of ACROSS rows

__device__ inline Key best_in_window(const Row& row, Position first) {
  const Job& job = row.job;
  const Bits* element = row.address(first);
  Key best = 0;
  const auto take_next = [&] {
    best = larger(best, raw_key(job, Key(*element) << kSpareBits));
    element += job.stride;
  };
  if (first + kWindow <= job.n) {
#pragma unroll 32
    for (int i = 0; i < kWindow; ++i) take_next();
  } else {
#pragma unroll 4
    for (Position i = first; i < job.n; ++i) take_next();
  }
  return settle(job, best);
}

KERNEL(column_maxima, 1) {
  const u32 row_tiles = ceil_div<u64>(job.rows, ACROSS);
  const u64 first_row = u64(blockIdx.x % row_tiles) * ACROSS;
  const Position first_window = blockIdx.x / row_tiles * kAlong;

  // The maxima are stored row by row, so they are turned round here to fill whole sectors.
  __shared__ Key found[ACROSS][kAlong + 1];
  u32 across = threadIdx.x % ACROSS, along = threadIdx.x / ACROSS;
  const Row row(job, smaller(first_row + across, job.rows - 1));
  found[across][along] = best_in_window(row, (first_window + along) * kWindow);
  __syncthreads();

  across = threadIdx.x / kAlong, along = threadIdx.x % kAlong;
  if (first_row + across >= job.rows || first_window + along >= job.windows) return;
  job[job.maxima][(first_row + across) * job.windows + first_window + along] = found[across][along];
}
