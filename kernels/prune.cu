// A block selects and sorts one row's winners in shared memory, after pruning by span maxima.
//
// The best k spans, ties to the lower one, hold the whole answer: each has an element that beats
// everything in the other spans. Only those spans are read a second time.
//
// SPAN is their length in vectors, or 0 where k is so large a part of the row that none could be
// left out. With FUSED the block finds the maxima itself; otherwise an earlier kernel has.
#include "radix.cuh"
#include "sort.cuh"
#if FUSED
#include "maxima.cuh"
#endif

// Counts the entries that reach `bound`. If they all fit, `list` then holds them.
template <class Source>
__device__ Position gather(const KernelParams& params, const Source& source, Entry bound, Entry* list) {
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
    if (place + mine > Position(params.capacity)) return;
    Entry* free = list + place;
#pragma unroll
    for (const Entry entry : batch) {
      if (entry >= bound) *free++ = entry;
    }
  });
  __syncthreads();
  return count;
}

// Fills `list` with at least k entries, among them all winners. Returns how many.
__device__ Position find_candidates(const Row& row, Entry* list, Entry* spare) {
  const KernelParams& params = row.params;
  const Position k = params.k, capacity = params.capacity;
#if SPAN == 0
  const auto elements = vectors_of(row, row.vectors(), [](Position i) { return i; });
  if (params.n <= capacity) return gather(params, elements, 1, list);
  const Range range = range_of(params, elements);
#else
  constexpr int kSpan = SPAN * kVector;
#if FUSED
  Bits* const maxima = reinterpret_cast<Bits*>(spare + capacity);
  for (Position first = warp_id() * kTile; first < row.vectors(); first += kWarps * kTile) {
    store_tile_maxima(row, first, maxima);
  }
  __syncthreads();
#else
  const Bits* const maxima = params[params.maxima] + row.number * params.spans;
#endif
  const auto spans = entries(ceil_div<Position>(row.end, kSpan), [&](Position span) {
    return make_entry(params, maxima[span], span * kSpan);
  });
  Range range = range_of(params, spans);
  // A span can hold several candidates, so the spans get only a part of the slack.
  const Entry bound = radix_threshold(spans, range, k, k + (capacity - k) / 4);
  const Position kept = gather(params, spans, bound, spare);

  const auto elements = vectors_of(row, kept * SPAN, [&](Position i) {
    return slot_in(params, spare[i / SPAN]) / kVector + i % SPAN;
  });
  // A span's best element may be its last, and so lie this far below the span's own entry.
  range.low = larger<Entry>(bound, kSpan) - (kSpan - 1);
  const Position count = gather(params, elements, range.low, list);
  if (count <= capacity) return count;
  // Sorted rows and heavy ties get here: most of each span reaches the bound.
#endif
  return gather(params, elements, radix_threshold(elements, range, k, capacity), list);
}

KERNEL(prune, BLOCKS) {
  const Row row(params, blockIdx.x);
  Entry* const list = dynamic_shared<Entry>();
  Entry* const spare = list + params.capacity;
  const Position count = find_candidates(row, list, spare);

  const Entry* winners = spare;
  if (params.sorted || count <= kQuickToSort) {
    winners = block_sort(list, spare, count);
  } else {
    const auto candidates = list_of(list, count);
    const Range tight = range_of(params, candidates);
    gather(params, candidates, radix_threshold(candidates, tight, params.k, params.k), spare);
  }
#pragma unroll 1
  for (Position rank = threadIdx.x; rank < params.k; rank += THREADS) row.write(rank, winners[rank]);
}
