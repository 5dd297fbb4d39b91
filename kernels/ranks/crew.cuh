// How a *crew* of LANES neighbouring lanes holds a short row in its registers. Each has ITEMS keys,
// and they take turns along the row, WIDTH at a time.
#pragma once
#include "ranks/line.cuh"

struct alignas(16) Quad { Key of[4]; };
using Items = Unsigned<ITEMS <= 32 ? 4 : 8>::Type;  // a bit for each item of a lane

constexpr int kRows = THREADS / LANES;
// In quads. Odd pitches spread the threads over the banks.
constexpr int kLanePitch = ITEMS / 4 | 1, kRowPitch = LANES * kLanePitch | 1;

// What one thread has of a row.
struct Share {
  u32 row, lane;  // in the block, and in the crew

  __device__ u64 number() const { return u64(blockIdx.x) * kRows + row; }
  __device__ u32 position(int item) const {
    return (item / WIDTH * LANES + lane) * WIDTH + item % WIDTH;
  }
  // The host has chosen ITEMS so that WHOLE always exist.
  __device__ bool has(int item, u32 n) const { return item < WHOLE || position(item) < n; }

  __device__ Items before(u32 end) const {
    const int partly = end % (LANES * WIDTH) - lane * WIDTH;
    const u32 count = end / (LANES * WIDTH) * WIDTH + smaller(larger(partly, 0), WIDTH);
    return count >= 8 * sizeof(Items) ? ~Items(0) : (Items(1) << count) - 1;
  }

  __device__ Quad* quads() const {
    return dynamic_shared<Quad>() + row * kRowPitch + lane * kLanePitch;
  }
  __device__ void store(const Key (&keys)[ITEMS]) const {
#pragma unroll
    for (int i = 0; i < ITEMS; i += 4) {
      quads()[i / 4] = {keys[i], keys[i + 1], keys[i + 2], keys[i + 3]};
    }
  }
  __device__ void load(Key (&keys)[ITEMS]) const {
#pragma unroll
    for (int i = 0; i < ITEMS; i += 4) {
      const Quad quad = quads()[i / 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) keys[i + j] = quad.of[j];
    }
  }
};

// The keys of a rank and of the next one.
struct Pair { Key first, second; };

__device__ inline u32 crew_sum(u32 x) {
  if constexpr (LANES == kWarp) return warp_sum(x);
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x += shuffle_xor(x, distance);
  return x;
}
