// Copies the better entries of any source into a list in shared memory, in any order.
#pragma once
#include "common/radix.cuh"

// Counts the entries that reach `bound`. If they all fit, `list` then holds them.
template <class Source>
__device__ Position gather(const Source& source, Entry bound, Entry* list, Position capacity) {
  __shared__ Position count;
  __syncthreads();
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  source.for_each_batch(Block{}, [&](const auto& batch) {
    Position mine = 0;
#pragma unroll
    for (const Entry entry : batch) mine += entry >= bound;
    if (mine == 0) return;
    const Position place = atomicAdd(&count, mine);
    if (place + mine > capacity) return;
    Entry* free = list + place;
#pragma unroll
    for (const Entry entry : batch) {
      if (entry >= bound) *free++ = entry;
    }
  });
  __syncthreads();
  return count;
}

// Fills `list` with the best `k` entries or more, or with all there are. Returns how many.
template <class Source>
__device__ Position gather_best(const KernelParams& params, const Source& source, Position k,
                                Entry* list, Position capacity) {
  for (Entry bound = 1;; bound = radix_threshold(source, range_of(params, source), k, capacity)) {
    const Position count = gather(source, bound, list, capacity);
    if (count <= capacity) return count;
  }
}
