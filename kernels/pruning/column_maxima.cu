// Span maxima for `prune.cu` when rows are strided: a thread for OWNED spans, with neighbouring
// threads in neighbouring rows, which is where neighbouring addresses are.
#include "common/columns.cuh"
#include "common/row.cuh"

constexpr int kSpan = SPAN * kVector;
constexpr int kAlong = THREADS / ACROSS;

// The best raw key in each of the spans from the element `first` on.
__device__ inline void find_maxima(const Row& row, Position first, Key (&best)[OWNED]) {
  const KernelParams& params = row.params;
  const Bits* element = row.address(first);
  const auto take_next = [&](Position index, bool exists, Key& best) {
    const Key raw = raw_key_of(params, exists ? *element : Bits(params.worst));
    if (exists && row.allows(index)) best = larger(best, raw);
    element += params.stride;
  };
  if (first + OWNED * kSpan <= row.n) {
#pragma unroll
    for (int span = 0; span < OWNED; ++span) {
      best[span] = 0;
#pragma unroll 32
      for (int i = 0; i < kSpan; ++i) take_next(first + span * kSpan + i, true, best[span]);
    }
    return;
  }
#pragma unroll
  for (int span = 0; span < OWNED; ++span, first += kSpan) {
    best[span] = 0;
    if (first >= row.n) continue;
#pragma unroll 16
    for (int i = 0; i < kSpan; ++i) take_next(first + i, first + i < row.n, best[span]);
  }
}

KERNEL(column_maxima, 1) {
  join_chain();
  const ColumnTile tile(params);
  const Position first_span = tile.slab * kAlong * OWNED;

  // The maxima are stored row by row, so they are turned round here to fill whole sectors.
  __shared__ Key found[ACROSS][kAlong * OWNED + 1];
  const Row row(params, smaller(tile.first_row + threadIdx.x % ACROSS, params.rows - 1));
  const u32 mine = threadIdx.x / ACROSS * OWNED;
  Key best[OWNED];
  find_maxima(row, (first_span + mine) * kSpan, best);
#pragma unroll
  for (int i = 0; i < OWNED; ++i) found[threadIdx.x % ACROSS][mine + i] = settle(params, best[i]);
  __syncthreads();

#pragma unroll
  for (u32 i = threadIdx.x; i < THREADS * OWNED; i += THREADS) {
    const u32 across = i / (kAlong * OWNED), along = i % (kAlong * OWNED);
    const u64 number = tile.first_row + across, span = first_span + along;
    if (number >= params.rows || span >= params.spans) continue;
    params[params.maxima][number * params.spans + span] = found[across][along];
  }
}
