// Aggregated approximate top-k is the exact ranking without the entries whose window holds a better
// one. Where windows are many, thinning out the sieve's list is cheaper than visiting them all.
#pragma once
#include "common/windows.cuh"
#include "sieving/sieve.cuh"

// An entry's link in a hash chain: the next place, and the part of its window that the hash drops.
constexpr u32 kChainEnd = 0xffff;

// Erases from the first `count` of the list all but the best of each window. Counts what is left.
__device__ inline u32 thin_out(const Row& row, u32 count) {
  __shared__ u32 left;
  Distribution& shared = distribution();
  u32* const heads = &shared.bins[0];
  __syncthreads();
  if (threadIdx.x == 0) left = 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) heads[Held::place(i)] = kChainEnd;
  __syncthreads();

  Held held;
  held.load(count);
  u32 windows[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (!held.of[i]) continue;
    windows[i] = window_of(row.params, slot_in(row.params, held.of[i]) - row.begin);
    const u32 next = atomicExch(&heads[windows[i] % kCapacity], held.place(i));
    shared.bucket_at[held.place(i)].word = windows[i] / kCapacity << 16 | next;
  }
  __syncthreads();

  u32 mine = 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (!held.of[i]) continue;
    for (u32 place = heads[windows[i] % kCapacity]; place != kChainEnd && held.of[i];) {
      const u32 link = shared.bucket_at[place].word;
      if (link >> 16 == windows[i] / kCapacity && shared.list[place] > held.of[i]) held.of[i] = 0;
      place = link & kChainEnd;
    }
    mine += held.of[i] != 0;
  }
  mine = warp_sum(mine);
  if (lane_id() == 0) atomicAdd(&left, mine);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < HELD; ++i) shared.list[held.place(i)] = held.of[i];
  return left;
}

// For the rare row whose best entries crowd into too few windows.
__device__ __noinline__ u32 list_windows(const Row& row) {
  const KernelParams& params = row.params;
  const Position count = params.windows;
  const auto best_of_each = entries(count, [&](Position window) {
    Entry best = 0;
#pragma unroll 1
    for (Position lap = 0; lap < params.laps; ++lap) {
      const Position place = lap * count + place_in_lap(window, shift_of(params, lap), count);
      const Position index = place - params.lead;
      if (index < row.n) best = larger(best, row.entry_at(index));
    }
    return best;
  });
  return gather_best(params, best_of_each, params.k, distribution().list, kCapacity);
}
