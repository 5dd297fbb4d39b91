// Small operations on integers, warps and blocks.
#pragma once
#include "common/params.cuh"

constexpr int kWarp = 32;
constexpr int kWarps = THREADS / kWarp;
constexpr u32 kAllLanes = 0xffffffffu;

template <class T> __device__ T larger(T a, T b) { return a < b ? b : a; }
template <class T> __device__ T smaller(T a, T b) { return a < b ? a : b; }
template <class T> __device__ T ceil_div(T a, T b) { return (a + b - 1) / b; }

// It includes both ends.
template <class T> struct Interval {
  T low, high;
  __device__ bool holds(T x) const { return x - low <= high - low; }
};

template <class T> __device__ int bit_width(T x) {
  if constexpr (sizeof(T) == 16) {
    return x >> 64 ? 64 + bit_width(u64(x >> 64)) : bit_width(u64(x));
  } else {
    return sizeof(T) == 8 ? 64 - __clzll(x) : 32 - __clz(x);
  }
}

// Left alone, the compiler takes two instructions for this instead of one.
template <class T> __device__ void add_if(bool condition, T& sum, T amount = 1) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p add.u32 %0, %0, %2; }"
        : "+r"(sum)
        : "r"(u32(condition)), "r"(amount));
    return;
  }
#endif
  sum += condition ? amount : 0;
}

// Hides where a number came from, so that the compiler works it out neither sooner nor again.
template <class T> __device__ void pin(T& number) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) asm volatile("" : "+r"(number));
#endif
}

// SplitMix64's output number `count`.
__device__ inline u64 splitmix(u64 seed, u64 count) {
  u64 z = seed + count * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

// Where `i` goes in a shuffle, chosen by `hash`, of the numbers below a power of two. A product
// alone would keep them evenly spaced, and two such shuffles could then agree far too often.
__device__ inline u32 shuffled(u32 i, u32 count, u32 hash) {
  const int half = bit_width(count) / 2;
  i = (i * (hash | 1) + (hash >> 16)) & (count - 1);
  i = (i ^ i >> half) * 0x9E3779B1u & (count - 1);
  return i ^ i >> half;
}

__device__ inline int lane_id() { return threadIdx.x % kWarp; }
__device__ inline int warp_id() { return kWarps == 1 ? 0 : threadIdx.x / kWarp; }
__device__ inline u64 thread_in_grid() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

// For a launch that `starts_early`, and for the one before it.
__device__ inline void wait_for_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Comes first in a kernel whose launch may overlap with the end of the one before it.
__device__ inline void join_chain() {
  let_next_kernel_start();
  wait_for_earlier_kernel();
}

// Has the second-level cache fetch these bytes, of which there are a multiple of 16.
__device__ inline void prefetch(const void* aligned, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(aligned), "r"(bytes));
#endif
}

extern __shared__ uint4 dynamic_shared_memory[];
template <class T> __device__ T* dynamic_shared() {
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

template <class T> __device__ T shuffle(T x, int lane) {
  if constexpr (sizeof(T) == 16) {
    return T(shuffle(u64(x >> 64), lane)) << 64 | shuffle(u64(x), lane);
  } else {
    return __shfl_sync(kAllLanes, x, lane);
  }
}

template <class T> __device__ T shuffle_xor(T x, int distance) {
  if constexpr (sizeof(T) == 16) {
    return T(shuffle_xor(u64(x >> 64), distance)) << 64 | shuffle_xor(u64(x), distance);
  } else {
    return __shfl_xor_sync(kAllLanes, x, distance);
  }
}

// The maximum over each aligned group of `Lanes` lanes, in all of them.
template <int Lanes, class T> __device__ T group_max(T x) {
  if constexpr (Lanes == kWarp && sizeof(T) == 8) {  // by halves, each of which is one instruction
    const u32 high = group_max<Lanes>(u32(x >> 32));
    return T(high) << 32 | group_max<Lanes>(x >> 32 == high ? u32(x) : 0u);
  }
#if __CUDA_ARCH__ >= 800
  if (Lanes == kWarp && sizeof(T) == 4) return __reduce_max_sync(kAllLanes, u32(x));
#endif
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) x = larger(x, shuffle_xor(x, distance));
  return x;
}

template <class T> __device__ T warp_max(T x) { return group_max<kWarp>(x); }
template <class T> __device__ T warp_min(T x) { return ~group_max<kWarp, T>(~x); }

template <class T> __device__ T warp_or(T x) {
#if __CUDA_ARCH__ >= 800
  if (sizeof(T) == 4) return __reduce_or_sync(kAllLanes, u32(x));
#endif
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) x |= shuffle_xor(x, distance);
  return x;
}

template <class T> __device__ T warp_inclusive_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, x, distance);
    if (lane_id() >= distance) x += below;
  }
  return x;
}

template <class T> __device__ T warp_sum(T x) {
#if __CUDA_ARCH__ >= 800
  if (sizeof(T) == 4) return __reduce_add_sync(kAllLanes, u32(x));
#endif
  return shuffle(warp_inclusive_sum(x), kWarp - 1);
}

// The sum over all lower threads. The block must pass a barrier between two calls.
template <class T> __device__ T block_exclusive_sum(T x) {
  const T inclusive = warp_inclusive_sum(x);
  if constexpr (kWarps == 1) return inclusive - x;
  __shared__ T totals[kWarps];
  if (lane_id() == kWarp - 1) totals[warp_id()] = inclusive;
  __syncthreads();
  return warp_sum(lane_id() < warp_id() ? totals[lane_id()] : T(0)) + inclusive - x;
}
