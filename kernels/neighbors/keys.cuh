// Scores as keys, of which the greater is the nearer neighbour. NaN is 0.
#pragma once
#include "neighbors/search.cuh"

constexpr u64 kSign = 1ull << 63, kQuietNaN = 0x7ff8ull << 48;

__device__ inline u64 key_of(double score, Metric metric) {
  const u64 bits = bits_as<u64>(score) ^ (metric == kL2 ? kSign : 0);
  return score != score ? 0 : bits & kSign ? ~bits : bits | kSign;
}

__device__ inline double score_of(u64 key, Metric metric) {
  const u64 bits = (key & kSign ? key ^ kSign : ~key) ^ (metric == kL2 ? kSign : 0);
  return bits_as<double>(key == 0 ? kQuietNaN : bits);
}
