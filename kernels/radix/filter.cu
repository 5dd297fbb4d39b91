// The one read of the input for a large k. The sample gives a bracket that very likely holds the
// k-th entry. What lies above it is a winner, and what lies in it is left to `radix_select.cu`,
// which also checks that the bracket was right.
//
// The bracket is made of entries, not keys, so heavy ties are cut by position like any other data.
#include "common/row.cuh"
#include "common/sort.cuh"
#include "common/team.cuh"
#include "radix/outbox.cuh"

constexpr int kTile = LOADS * kWarp;
using Hits = Unsigned<(LOADS * kVector > 32 ? 8 : 4)>::Type;  // a bit for each of a lane's elements

// Every block of the row comes to the same bracket, which is quicker than waiting for one that did.
__device__ Range find_bracket(const Row& row) {
  const KernelParams& params = row.params;
  const int groups = params.groups;
  Entry* const sample = dynamic_shared<Entry>();
  for (int i = threadIdx.x; i < groups; i += THREADS) {
    sample[i] = params[params.samples][row.number * groups + i];
  }
  __syncthreads();
  const Entry* sorted = block_sort(sample, sample + groups, groups);
  Range bracket = all_entries(params);
  if (params.low_rank) bracket.low = sorted[params.low_rank - 1];
  if (params.high_rank) bracket.high = sorted[params.high_rank - 1] - 1;
  __syncthreads();  // the outboxes take this memory over
  return bracket;
}

// Which of a lane's elements might reach `bound`, in the tile whose first slot is `slot`.
__device__ Hits find_hits(const KernelParams& params, const Vector (&tile)[LOADS], Position slot,
                          Entry bound) {
  const Hurdle hurdle(params, bound, slot);
  if (!hurdle.is_possible) return 0;
  Hits hits = 0;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    if (best_raw_key(params, tile[i]) < hurdle.raw_key) continue;
#pragma unroll
    for (int j = 0; j < kVector; ++j) {
      const bool reaches = raw_key(params, tile[i].on_top(j)) >= hurdle.raw_key;
      if (reaches) hits |= Hits(1) << (i * kVector + j);
    }
  }
  return hits;
}

KERNEL(filter, BLOCKS) {
  const u32 blocks = params.blocks_per_row, block = blockIdx.x % blocks;
  const Row row(params, blockIdx.x / blocks);
  // Blocks take turns along the row, because the hits of a sorted row lie together.
  Position first = Position(block * kWarps + warp_id()) * kTile;
  Vector tile[LOADS];
  row.load_tile(first, tile);  // in flight while the bracket is found

  const Range bracket = find_bracket(row);
  if (block == 0 && threadIdx.x == 0) params[params.brackets][row.number] = bracket;
  Tally* const tally = tally_of(params, row.number);
  auto certain = outbox(0, &tally->certain, [&](Position place, Entry entry) {
    if (place < params.k) row.keep(place, entry);
  });
  auto candidates = outbox(1, &tally->candidates, [&](Position place, Entry entry) {
    if (place < params.capacity) {
      params[params.candidates][row.number * params.capacity + place] = entry;
    }
  });

  while (first < row.vectors()) {
    const Position my_slot = (first + lane_id()) * kVector;
    Hits hits = find_hits(params, tile, first * kVector, bracket.low);
    first += blocks * kWarps * kTile;
    if (first < row.vectors()) row.load_tile(first, tile);

    // Hits are few, so they are read again from the cache: registers cannot be indexed.
    while (__any_sync(kAllLanes, hits != 0)) {
      const int hit = bit_width(hits) - 1;
      const Position slot = my_slot + hit / kVector * kWarp * kVector + hit % kVector;
      const Entry entry = hits && slot - row.begin < row.n ? row.entry_at(slot - row.begin) : 0;
      if (hits) hits ^= Hits(1) << hit;
      certain.offer(entry, entry > bracket.high);
      candidates.offer(entry, bracket.holds(entry));
    }
  }
  close(certain, candidates);
}
