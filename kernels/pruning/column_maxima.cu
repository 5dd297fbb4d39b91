// Span maxima for `prune.cu` when rows are strided: a thread for each span, with neighbouring
// threads in neighbouring rows, which is where neighbouring addresses are.
#include "common/row.cuh"

constexpr int kSpan = SPAN * kVector;
constexpr int kAlong = THREADS / ACROSS;  // a block takes this many spans of ACROSS rows

__device__ inline Key best_in_span(const Row& row, Position first) {
  const KernelParams& params = row.params;
  const Bits* element = row.address(first);
  Key best = 0;
  const auto take_next = [&](Position index) {
    const Key raw = raw_key(params, Key(*element) << kSpareBits);
    if (row.allows(index)) best = larger(best, raw);
    element += params.stride;
  };
  if (first + kSpan <= row.n) {
#pragma unroll 32
    for (int i = 0; i < kSpan; ++i) take_next(first + i);
  } else {
#pragma unroll 4
    for (Position i = first; i < row.n; ++i) take_next(i);
  }
  return settle(params, best);
}

KERNEL(column_maxima, 1) {
  const u32 row_tiles = ceil_div<u64>(params.rows, ACROSS);
  const u64 first_row = u64(blockIdx.x % row_tiles) * ACROSS;
  const Position first_span = blockIdx.x / row_tiles * kAlong;

  // The maxima are stored row by row, so they are turned round here to fill whole sectors.
  __shared__ Key found[ACROSS][kAlong + 1];
  u32 across = threadIdx.x % ACROSS, along = threadIdx.x / ACROSS;
  const Row row(params, smaller(first_row + across, params.rows - 1));
  found[across][along] = best_in_span(row, (first_span + along) * kSpan);
  __syncthreads();

  across = threadIdx.x / kAlong, along = threadIdx.x % kAlong;
  if (first_row + across >= params.rows || first_span + along >= params.spans) return;
  params[params.maxima][(first_row + across) * params.spans + first_span + along] =
      found[across][along];
}
