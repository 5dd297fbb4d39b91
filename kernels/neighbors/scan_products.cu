// Scans products that cuBLAS has written. Each span of a sample is one row.
#include "neighbors/proposals.cuh"

constexpr int kLoads = 8;

KERNEL(scan_products) {
  const i64 query = blockIdx.x % search.query_count;
  const i64 first = blockIdx.x / search.query_count * THREADS * kLoads + threadIdx.x;
  const Bounding bounding(search, query);
  const float threshold = search.thresholds[query];
  const int lane = threadIdx.x % 32;

  float bounds[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const i64 column = first + i * THREADS, row = (search.first_column + column) * search.stride;
    bounds[i] = not_a_number();
    if (column >= search.columns) continue;
    bounds[i] =
        search.products[query * search.columns + column] + bounding.offset(search.row_terms[row]);
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const i64 column = first + i * THREADS, row = search.first_column + column;
    if (SAMPLING) {
      if (column < search.columns) search.maxima[query * search.spans + row] = bounds[i];
      continue;
    }
    const bool reaches = bounds[i] >= threshold;
    const unsigned lanes = __ballot_sync(kAllLanes, reaches);
    if (lanes == 0) continue;
    unsigned place = lane == 0 ? atomicAdd(search.counts + query, unsigned(__popc(lanes))) : 0;
    place = __shfl_sync(kAllLanes, place, 0) + __popc(lanes & ((1u << lane) - 1));
    if (reaches) put(search, query, place, row, bounding.below(bounds[i], search.row_terms[row]));
  }
}
