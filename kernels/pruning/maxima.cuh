// Span maxima: the best key in each run of SPAN vectors. This is the one read of the input.
#pragma once
#include "common/row.cuh"
#if MANTISSA_BITS
#include "softmax/exponentials.cuh"
#else
// Without a softmax there is nothing to sum.
struct Exponentials {
  __device__ void add(const Row&, Position, const Vector&) {}
  template <int Lanes> __device__ void store(const Row&, u32) {}
};
#endif

constexpr int kTile = LOADS * kWarp;  // the vectors that a warp has in flight

// A span covers `kLanes` lanes of `kLoads` loads, so a lane has a part in `kParts` spans.
constexpr int kLanes = SPAN < kWarp ? SPAN : kWarp;
constexpr int kLoads = SPAN / kLanes;
constexpr int kParts = LOADS / kLoads;

// A warp stores the maxima of the spans in the tile that starts at vector `first`.
__device__ inline void store_tile_maxima(const Row& row, Position first, Bits* maxima,
                                         Exponentials& exponentials) {
  Vector tile[LOADS];
  row.load_tile(first, tile);
  Key best[kParts] = {};
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    best[i / kLoads] = larger(best[i / kLoads], best_raw_key(row.params, tile[i]));
    exponentials.add(row, first + i * kWarp + lane_id(), tile[i]);
  }

  // Two lanes that share two spans finish one each, which halves the shuffles at every step.
  // In the end `best[i]` is the whole maximum of part `i + lane_id() % kSharers`.
  constexpr int kSharers = kLanes < kParts ? kLanes : kParts;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kParts; i += 2 * distance) {
      const bool upper = distance < kSharers && (lane_id() & distance);
      const Key other = best[distance < kSharers ? i + distance : i];
      best[i] = larger(upper ? other : best[i], shuffle_xor(upper ? best[i] : other, distance));
    }
  }

#pragma unroll
  for (int i = 0; i < kParts; i += kSharers) {
    const int part = i + lane_id() % kLanes;
    const Position vector = first + part * kLoads * kWarp + (lane_id() & -kLanes);
    if (part < kParts && vector < row.vectors()) {
      maxima[vector / SPAN] = settle(row.params, best[i]);
    }
  }
}
