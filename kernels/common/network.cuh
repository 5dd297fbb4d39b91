// Sorting networks on registers, which put the best first.
#pragma once
#include "common/warp.cuh"

// Comparisons keep the integer unit full while the multiplier idles. So some exchanges find the
// worse item by a multiply-add, whose factor the compiler must not know.
template <class T> struct Exchange {
  T minus_one;

  __device__ void operator()(T& first, T& second, int turn) const {
    const T better = larger(first, second);
    const bool multiplies = sizeof(T) == 4 && turn % 3;
    second = multiplies ? (better - first) * minus_one + second : smaller(first, second);
    first = better;
  }
};

// Batcher's odd-even merge sort of each run of `Run` items.
template <int Run, class T, int N> __device__ void sort_runs(T (&items)[N], Exchange<T> exchange) {
  int turn = 0;
#pragma unroll
  for (int half = 1; half < Run; half *= 2) {
#pragma unroll
    for (int distance = half; distance > 0; distance /= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int low = i % Run, high = low + distance;
        if (high >= Run || (low ^ high) >= 2 * half) continue;
        if (bool(low & distance) != (distance < half)) continue;
        exchange(items[i], items[i + distance], turn++);
      }
    }
  }
}

// The same for runs that are bitonic.
template <int Run, class T, int N>
__device__ void sort_bitonic_runs(T (&items)[N], Exchange<T> exchange) {
  if constexpr (Run % 2) {
    sort_runs<Run>(items, exchange);
  } else {
    int turn = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i % Run < Run / 2) exchange(items[i], items[i + Run / 2], turn++);
    }
    sort_bitonic_runs<Run / 2>(items, exchange);
  }
}

// Sorts items that first fall and then rise. It is the network for the next power of two, without
// the exchanges of the best of all items, which are taken to stand before these.
template <class T, int N> __device__ void sort_valley(T (&items)[N]) {
  constexpr int kMissing = 64 - N;
  static_assert(kMissing >= 0);
#pragma unroll
  for (int distance = 32; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i + distance >= N || (i + kMissing) & distance) continue;
      Exchange<T>{}(items[i], items[i + distance], 0);
    }
  }
}

// Sorts the items of `Lanes` neighbouring lanes together. The first lane gets the best N.
template <int Lanes, class T, int N> __device__ void sort_items(T (&items)[N], T minus_one) {
  sort_runs<N>(items, {minus_one});
#pragma unroll
  for (int half = 1; half < Lanes; half *= 2) {
#pragma unroll
    for (int distance = half; distance > 0; distance /= 2) {
      const bool mirrors = distance == half, is_later = lane_id() & distance;
      T theirs[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        theirs[i] = shuffle_xor(items[mirrors ? N - 1 - i : i], mirrors ? 2 * half - 1 : distance);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        items[i] = is_later ? smaller(items[i], theirs[i]) : larger(items[i], theirs[i]);
      }
    }
    sort_bitonic_runs<N>(items, {minus_one});
  }
}
