// The read for `sieve.cu` when rows are too few to fill the device. The blocks of a row all draw
// the same sample and come to the same bound, which is quicker than waiting for one that did.
#include "sieving/sieve.cuh"

KERNEL(sift_parts, BLOCKS) {
  let_next_kernel_start();
  const u32 parts = params.parts;
  const Row row(params, blockIdx.x / parts);
  u32 count = 0;  // too few, which has `sieve.cu` read the row itself
  if (row.n > kCapacity) {
    const Turns turns(blockIdx.x % parts, parts);
    const Sample sample(row);
    turns.prefetch(row);
    const Entry bound = sample.bound(params);
    if (can_sift(params, bound)) count = smaller(sift(row, bound, turns), kCapacity + 1);
  }
  if (threadIdx.x == 0) params[params.tallies][blockIdx.x] = count;
  for (u32 place = threadIdx.x; place < count && count <= kCapacity; place += THREADS) {
    const Entry entry = entry_of(params, sifting().hits[place]);
    params[params.partials][u64(blockIdx.x) * kCapacity + place] = entry;
  }
}
