// Sorts a block's entries, best first. They are distinct, so an entry's place in a sorted list is
// simply the number of better ones, and each thread can find it alone.
#pragma once
#include "common/warp.cuh"

// Up to this many entries, sorting them takes less time than selecting among them.
constexpr int kQuickToSort = 256;

// How many entries of a sorted list are better than `entry`.
__device__ inline int count_better(const Entry* sorted, int length, Entry entry) {
  int better = 0;
  for (int step = 1 << bit_width(u32(length)) >> 1; step > 0; step /= 2) {
    if (better + step <= length && sorted[better + step - 1] > entry) better += step;
  }
  return better;
}

// Needs a barrier after `list` is filled. Returns `list` or `spare`, whichever has the result.
__device__ inline const Entry* block_sort(Entry* list, Entry* spare, int count) {
  // Runs of a warp's width, by comparing all pairs: every lane reads the same address.
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += THREADS) {
    const int first = i / kWarp * kWarp, last = smaller(first + kWarp, count);
    const Entry entry = list[i];
    int place = first;
#pragma unroll 8
    for (int other = first; other < last; ++other) place += list[other] > entry;
    spare[place] = entry;
  }
  __syncthreads();

  Entry *from = spare, *to = list;
  for (int run = kWarp; run < count; run *= 2) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const int sibling = (i & -run) ^ run;
      const int length = larger(smaller(run, count - sibling), 0);
      to[(i & ~run) + count_better(from + sibling, length, from[i])] = from[i];
    }
    __syncthreads();
    Entry* const merged = to;
    to = from;
    from = merged;
  }
  return from;
}
