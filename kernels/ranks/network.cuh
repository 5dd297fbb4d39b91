// Bitonic sorting networks on registers, which put the best first.
#pragma once
#include "ranks/line.cuh"

// One step within a thread, between the items whose numbers differ in the bits `partner`.
template <class T, int N> __device__ void exchange_items(T (&items)[N], int partner) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if ((i ^ partner) < i) continue;
    const T first = items[i], second = items[i ^ partner];
    items[i] = larger(first, second), items[i ^ partner] = smaller(first, second);
  }
}

// Sorts the items of `Lanes` neighbouring lanes together. The first lane gets the best N.
template <int Lanes, class T, int N> __device__ void sort_items(T (&items)[N]) {
#pragma unroll
  for (int run = 2; run <= N * Lanes; run *= 2) {
#pragma unroll
    for (int distance = run / 2; distance > 0; distance /= 2) {
      const int partner = 2 * distance == run ? run - 1 : distance;
      if (distance < N) {
        exchange_items(items, partner);
        continue;
      }
      T theirs[N];
#pragma unroll
      for (int i = 0; i < N; ++i) theirs[i] = shuffle_xor(items[i ^ partner % N], partner / N);
      const bool is_later = lane_id() & distance / N;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        items[i] = is_later ? smaller(items[i], theirs[i]) : larger(items[i], theirs[i]);
      }
    }
  }
}

__device__ inline Key warp_sorted(Key key) {
  Key items[1] = {key};
  sort_items<kWarp>(items);
  return items[0];
}
