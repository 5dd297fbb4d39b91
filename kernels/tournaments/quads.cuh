// Four elements or keys that are loaded together.
#pragma once
#include "common/warp.cuh"

constexpr int kQuad = 4;
template <class T> struct alignas(sizeof(T) < 4 ? kQuad * sizeof(T) : 16) QuadOf { T of[kQuad]; };
using Quad = QuadOf<Bits>;
using Keys = QuadOf<Key>;

__device__ inline Key best_of(const Keys& keys) {
  return larger(larger(keys.of[0], keys.of[1]), larger(keys.of[2], keys.of[3]));
}

// The first place that holds `key`, or else the last place.
__device__ inline int first_with(const Keys& keys, Key key) {
  int place = kQuad - 1;
#pragma unroll
  for (int i = kQuad - 2; i >= 0; --i) place = keys.of[i] == key ? i : place;
  return place;
}
