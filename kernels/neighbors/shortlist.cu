// A block keeps the candidates of a query whose upper bound reaches the k-th lower bound.
//
// The query is settled if the scan has listed all such rows. Otherwise its list is emptied.
#include "neighbors/lists.cuh"

__device__ bool is_excluded(const Search& search, i64 query, unsigned row) {
  const i64 wanted = search.first_row + row;
  for (i64 low = search.excluded_starts[query], high = search.excluded_stops[query]; low < high;) {
    const i64 middle = (low + high) / 2, excluded = search.excluded[middle];
    if (excluded == wanted) return true;
    if (excluded < wanted) low = middle + 1;
    else high = middle;
  }
  return false;
}

KERNEL(shortlist) {
  const i64 query = blockIdx.x;
  const List list = List::of(search, query);
  unsigned count = search.counts[query];
  bool settled = count <= search.capacity;
  if (settled) {
    if (search.excluded) {
      count =
          list.keep(count, [&](unsigned row, Slot) { return !is_excluded(search, query, row); });
    }
    const float lower =
        value_of_rank(count, search.k, [&](unsigned i) { return list.slots[i].interval.lower; });
    const float cut = lower - 2 * search.query_terms[query].slack;
    settled = cut >= search.thresholds[query];
    count = list.keep(count, [&](unsigned, Slot slot) { return slot.interval.upper >= cut; });
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    search.counts[query] = settled ? count : 0, search.unsettled[query] = !settled;
  }
}
