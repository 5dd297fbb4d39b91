// A block selects and sorts one row's winners in shared memory, after pruning by span maxima.
//
// The best k spans, ties to the lower one, hold the whole answer: each has an element that beats
// everything in the other spans. Only those spans are read a second time.
//
// SPAN is their length in vectors, or 0 where k is so large a part of the row that none could be
// left out. With FUSED the block finds the maxima itself; otherwise an earlier kernel has.
#include "common/gather.cuh"
#include "common/sort.cuh"
#if FUSED
#include "pruning/maxima.cuh"
#endif

// Fills `list` with the winners, among others. Returns how many it holds.
__device__ Position find_candidates(const Row& row, Entry* list, Entry* spare) {
  const KernelParams& params = row.params;
  const Position k = params.k, capacity = params.capacity;
  if (kMayFallShort && row.n == 0) return 0;
  const auto whole_row = vectors_of(row, row.vectors(), [](Position i) { return i; });
#if SPAN == 0
  if (kMayFallShort) return gather_best(params, whole_row, k, list, capacity);
  const Entry bound =
      row.n <= capacity ? 1 : radix_threshold(whole_row, range_of(params, whole_row), k, capacity);
  return gather(whole_row, bound, list, capacity);
#else
  constexpr int kSpan = SPAN * kVector;
  const Position span_count = ceil_div<Position>(row.end, kSpan);
#if FUSED
  Bits* const maxima = reinterpret_cast<Bits*>(spare + capacity);
  Exponentials exponentials;
  for (Position first = warp_id() * kTile; first < row.vectors(); first += kWarps * kTile) {
    store_tile_maxima(row, first, maxima, exponentials);
  }
  exponentials.store<kWarp>(row, warp_id());
  __syncthreads();
#else
  const Bits* const maxima = params[params.maxima] + row.number * params.spans;
#endif
  const auto spans = entries(span_count, [&](Position span) {
    return make_entry(params, maxima[span], span * kSpan);
  });
  Range range = range_of(params, spans);
  // A span can hold several candidates, so the spans get only a part of the slack.
  const bool too_few = kMayFallShort && span_count < k;
  const Entry bound = too_few ? 1 : radix_threshold(spans, range, k, k + (capacity - k) / 4);
  // A span whose maximum is the worst value may be hidden altogether, and so vouch for nothing.
  if (too_few || (MASKED && key_in(params, bound) <= Key(params.floor))) {
    return gather_best(params, whole_row, k, list, capacity);
  }
  const Position kept = gather(spans, bound, spare, capacity);

  const auto elements = vectors_of(row, kept * SPAN, [&](Position i) {
    return slot_in(params, spare[i / SPAN]) / kVector + i % SPAN;
  });
  // A span's best element may be its last, and so lie this far below the span's own entry.
  range.low = larger<Entry>(bound, kSpan) - (kSpan - 1);
  const Position count = gather(elements, range.low, list, capacity);
  if (count <= capacity) return count;
  // Sorted rows and heavy ties get here: most of each span reaches the bound.
  return gather(elements, radix_threshold(elements, range, k, capacity), list, capacity);
#endif
}

KERNEL(prune, BLOCKS) {
  const Row row(params, blockIdx.x);
  Entry* const list = dynamic_shared<Entry>();
  Entry* const spare = list + params.capacity;
  const Position count = find_candidates(row, list, spare);
  const Position found = kMayFallShort ? smaller<Position>(count, params.k) : params.k;

  const Entry* winners = spare;
  if (params.sorted || count <= kQuickToSort) {
    winners = block_sort(list, spare, count);
  } else {
    const auto candidates = list_of(list, count);
    const Entry bound = radix_threshold(candidates, range_of(params, candidates), found, found);
    gather(candidates, bound, spare, params.capacity);
  }
#pragma unroll 1
  for (Position rank = threadIdx.x; rank < found; rank += THREADS) row.write(rank, winners[rank]);
  row.pad(found);
}
