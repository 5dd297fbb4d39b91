// The first step in sorting any number of winners: a block sorts each run of `params.run` in place.
#include "common/row.cuh"
#include "common/sort.cuh"

KERNEL(sort_runs, 1) {
  const u32 blocks_per_row = params.blocks_per_row;
  const Row row(params, blockIdx.x / blocks_per_row);
  const Position first = blockIdx.x % blocks_per_row * params.run;
  const int count = smaller<Position>(params.run, params.k - first);
  Entry* const run = params[params.winners] + row.number * params.k + first;

  Entry* const list = dynamic_shared<Entry>();
  for (int i = threadIdx.x; i < count; i += THREADS) list[i] = run[i];
  __syncthreads();
  const Entry* sorted = block_sort(list, list + params.run, count);
  for (int i = threadIdx.x; i < count; i += THREADS) {
    if (blocks_per_row == 1) {
      row.write(i, sorted[i]);
    } else {
      run[i] = sorted[i];
    }
  }
}
