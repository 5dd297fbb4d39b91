// Finds many ranks of a crew's row. Each half of the crew sorts its keys, and then any lane can
// search both halves for a rank, which is cheaper than to merge them.
#pragma once
#include "common/network.cuh"
#include "ranks/crew.cuh"

// The two sorted halves of a row in shared memory. A crew of one lane has only the first.
struct SortedRow {
  static constexpr u32 kSecond = LANES / 2 * ITEMS, kFirst = LANES * ITEMS - kSecond;
  const Key* const keys;

  __device__ SortedRow(const RankParams& params, Share own, const Key (&held)[ITEMS], u32)
      : keys(reinterpret_cast<const Key*>(Share{own.row, 0}.quads())) {
    Key sorted[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sorted[i] = held[i];
    sort_items<(LANES + 1) / 2>(sorted, Key(params.minus_one));
    own.store(sorted);
    __syncwarp();
  }

  __device__ Key at(u32 i) const { return keys[i + i / ITEMS * (4 * kLanePitch - ITEMS)]; }
  __device__ Key in_first(u32 i) const { return i < kFirst ? at(i) : 0; }
  __device__ Key in_second(u32 i) const { return i < kSecond ? at(kFirst + i) : 0; }

  // Those of `rank` and of the next rank. It looks for how many earlier keys the first half has.
  __device__ Pair keys_at(u32 rank) const {
    u32 taken = larger(rank, kSecond) - kSecond;
    for (u32 most = smaller(rank, kFirst); taken < most;) {
      const u32 middle = (taken + most) / 2;
      at(middle) > at(kFirst + rank - 1 - middle) ? taken = middle + 1 : most = middle;
    }
    const Key one = in_first(taken), other = in_second(rank - taken);
    const Key behind = one > other ? in_first(taken + 1) : in_second(rank - taken + 1);
    return {larger(one, other), larger(smaller(one, other), behind)};
  }
};
