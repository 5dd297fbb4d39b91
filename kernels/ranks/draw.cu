// Copies a sample of each row, and of its mask. It also clears the counters of the filter.
#include "ranks/line.cuh"

RANK_KERNEL(draw, 1) {
  const u32 blocks_per_row = params.draws / THREADS;
  const u32 number = blockIdx.x / blocks_per_row;
  const u32 which = blockIdx.x % blocks_per_row * THREADS + threadIdx.x;
  const Line line(params, number);
  const Position index = drawn_index(params.n, params.draws, which);
  params.sample[thread_in_grid()] = line.at(index);
  if (MASKED) params.sample_where[thread_in_grid()] = line.allows(index);
  if (which == 0) params.filtered[number] = {};
}
