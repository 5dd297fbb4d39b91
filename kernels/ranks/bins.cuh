// How `pick` maps entries to bins, and how it selects within one short bin.
#pragma once
#include "ranks/line.cuh"

// Bins of equal width from `top` down to `bottom`, where bin 0 is the best. The end bins take all
// that lies outside. So does one bin for the gap from `gap_top` down to `gap_bottom`: most keys of
// a float lie close to zero, where most data has none.
struct Binning {
  Entry top, gap_top, gap_bottom, bottom;
  int shift;

  __device__ static Binning over(Entry top, Entry gap_top, Entry gap_bottom, Entry bottom,
                                 u32 bins) {
    gap_bottom = smaller(gap_bottom, gap_top);
    const Entry width = (top - gap_top) + (gap_bottom - bottom);
    const int shift = larger(bit_width(width) - bit_width(bins - 1), 0);
    // The bins that are left over narrow the gap.
    const Entry spare = (Entry(bins - 1) << shift | (Entry(1) << shift) - 1) - width;
    const Entry step = smaller(spare, gap_top - gap_bottom) / 2;
    return {top, gap_top - step, gap_bottom + step, bottom, shift};
  }

  __device__ u32 of(Entry entry) const {
    const Entry upper = smaller(larger(entry, gap_top), top);
    const Entry lower = smaller(larger(entry, bottom), gap_bottom);
    return (top + gap_bottom - upper - lower) >> shift;
  }

  __device__ Range range_of(u32 bin) const {
    const Entry upper = top - gap_top, width = upper + (gap_bottom - bottom);
    const Entry from = Entry(bin) << shift, to = from | (Entry(1) << shift) - 1;
    return {to >= width ? 0 : to < upper ? top - to : gap_bottom - (to - upper),
            from == 0 ? kLastEntry : from <= upper ? top - from : gap_bottom - (from - upper)};
  }
};

// The entry of rank `rank` in a list, found by one warp.
__device__ inline Entry warp_select(const Entry* list, u32 size, u32 rank) {
  if (size <= kWarp) {
    // The answer is the worst entry that has no more than `rank` better ones.
    const Entry mine = list[smaller<u32>(lane_id(), size - 1)];
    u32 better = 0;
#pragma unroll 4
    for (u32 i = 0; i < size; ++i) better += list[i] > mine;
    return warp_min(better <= rank ? mine : kLastEntry);
  }
  Entry low = kLastEntry, high = 0;
  for (u32 i = lane_id(); i < size; i += kWarp) {
    low = smaller(low, list[i]), high = larger(high, list[i]);
  }
  low = warp_min(low), high = warp_max(high);
  while (low < high) {
    const Entry middle = low + (high - low) / 2;
    Entry least_above = high, best_below = low;
    u32 above = 0;
#pragma unroll 4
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
