// A block sets a query's threshold to the lower bound of a given rank in its sample.
#include "neighbors/lists.cuh"

KERNEL(set_thresholds) {
  const i64 query = blockIdx.x;
  float* const maxima = search.maxima + query * search.spans;
  const auto maximum = [&](unsigned span) { return maxima[span]; };
  float lower = value_of_rank(search.spans, search.rank, maximum);
  if (search.excluded) {
    // Excluded rows tend to be the nearest, and would set the threshold above all the others.
    for (i64 i = search.excluded_starts[query] + threadIdx.x; i < search.excluded_stops[query];
         i += THREADS) {
      const i64 row = search.excluded[i] - search.first_row;
      if (row < 0 || row % search.stride || row / search.stride >= search.scanned) continue;
      maxima[row / search.stride % search.spans] = -infinity();
    }
    __syncthreads();
    // A long run of rows reaches into every span. The whole sample is then the best guess.
    const float without = value_of_rank(search.spans, search.rank, maximum);
    if (without > -infinity()) lower = without;
  }
  if (threadIdx.x == 0) search.thresholds[query] = lower - 2 * search.query_terms[query].slack;
}
