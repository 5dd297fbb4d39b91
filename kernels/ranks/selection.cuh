// How one warp selects in the list of a bin.
#pragma once
#include "ranks/line.cuh"

// The entry of rank `rank` in a list, found by one warp.
__device__ inline Entry warp_bisect(const Entry* list, u32 size, u32 rank) {
  Entry low = kLastEntry, high = 0;
#pragma unroll 1
  for (u32 i = lane_id(); i < size; i += kWarp) {
    low = smaller(low, list[i]), high = larger(high, list[i]);
  }
  low = warp_min(low), high = warp_max(high);
  while (low < high) {
    const Entry middle = low + (high - low) / 2;
    Entry least_above = high, best_below = low;
    u32 above = 0;
#pragma unroll 2
    for (u32 i = lane_id(); i < size; i += kWarp) {
      const Entry entry = list[i];
      if (entry > middle) {
        ++above, least_above = smaller(least_above, entry);
      } else {
        best_below = larger(best_below, entry);
      }
    }
    if (warp_sum(above) > rank) {
      low = warp_min(least_above);
    } else {
      high = warp_max(best_below);
    }
  }
  return low;
}

// A list from which one warp selects. The ranks of a short one share most of the work.
struct WarpSelection {
  const Entry* const list;
  const u32 size;
  const Entry mine = list[smaller<u32>(lane_id(), size - 1)];
  u32 better = 0;

  __device__ WarpSelection(const Entry* list, u32 size) : list(list), size(size) {
    if (size > kWarp) return;
#pragma unroll 4
    for (u32 i = 0; i < size; ++i) better += list[i] > mine;
  }

  // The answer is the worst entry that has no more than `rank` better ones.
  __device__ Entry at(u32 rank) const {
    if (size > kWarp) return warp_bisect(list, size, rank);
    return warp_min(better <= rank ? mine : kLastEntry);
  }
};
