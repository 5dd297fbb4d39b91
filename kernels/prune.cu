// A block selects and sorts one row's winners in shared memory, after pruning by window maxima.
//
// The best k windows, ties to the lower one, hold the whole answer: each has an element that beats
// everything in the other windows. Only those windows are read a second time.
//
// WINDOW is their length in vectors, or 0 where k is so large a part of the row that none could be
// left out. With FUSED the block finds the maxima itself; otherwise an earlier kernel has.
#include "radix.cuh"
#include "sort.cuh"
#if FUSED
#include "maxima.cuh"
#endif

// Counts the entries that reach `bound`. If they all fit, `list` then holds them.
template <class Source>
__device__ Position gather(const Job& job, const Source& source, Entry bound, Entry* list) {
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
    if (place + mine > Position(job.capacity)) return;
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
  const Job& job = row.job;
  const Position k = job.k, capacity = job.capacity;
#if WINDOW == 0
  const auto elements = vectors_of(row, row.vectors(), [](Position i) { return i; });
  if (job.n <= capacity) return gather(job, elements, 1, list);
  const Range range = span_of(job, elements);
#else
  constexpr int kWindow = WINDOW * kVector;
#if FUSED
  Bits* const maxima = reinterpret_cast<Bits*>(spare + capacity);
  for (Position first = warp_id() * kTile; first < row.vectors(); first += kWarps * kTile) {
    store_tile_maxima(row, first, maxima);
  }
  __syncthreads();
#else
  const Bits* const maxima = job[job.maxima] + row.number * job.windows;
#endif
  const auto windows = entries(ceil_div<Position>(row.end, kWindow), [&](Position window) {
    return make_entry(job, maxima[window], window * kWindow);
  });
  Range range = span_of(job, windows);
  // A window can hold several candidates, so the windows get only a part of the slack.
  const Entry bound = radix_threshold(windows, range, k, k + (capacity - k) / 4);
  const Position kept = gather(job, windows, bound, spare);

  const auto elements = vectors_of(row, kept * WINDOW, [&](Position i) {
    return slot_in(job, spare[i / WINDOW]) / kVector + i % WINDOW;
  });
  // A window's best element may be its last, and so lie this far below the window's own entry.
  range.low = larger<Entry>(bound, kWindow) - (kWindow - 1);
  const Position count = gather(job, elements, range.low, list);
  if (count <= capacity) return count;
  // Sorted rows and heavy ties get here: most of each window reaches the bound.
#endif
  return gather(job, elements, radix_threshold(elements, range, k, capacity), list);
}

KERNEL(prune, BLOCKS) {
  const Row row(job, blockIdx.x);
  Entry* const list = dynamic_shared<Entry>();
  Entry* const spare = list + job.capacity;
  const Position count = find_candidates(row, list, spare);

  const Entry* winners = spare;
  if (job.sorted || count <= kQuickToSort) {
    winners = block_sort(list, spare, count);
  } else {
    const auto candidates = list_of(list, count);
    const Range span = span_of(job, candidates);
    gather(job, candidates, radix_threshold(candidates, span, job.k, job.k), spare);
  }
#pragma unroll 1
  for (Position rank = threadIdx.x; rank < job.k; rank += THREADS) row.write(rank, winners[rank]);
}
