// What the kernels of a sample sort share: its source, and the counters of its buckets.
//
// `draw.cu` samples the source, and a smaller sort puts that sample in order. Evenly spaced draws
// then split the source into buckets, in one level of `partition.cu` or in several, and a block of
// `sort_buckets.cu` finishes each. Entries are distinct and draws are spread by a hash, so the
// sizes of the buckets do not depend on the data.
#pragma once
#include "common/row.cuh"
#include "common/team.cuh"

// Entries in any order: a list in the workspace or, if that is null, the row itself.
struct Unsorted {
  const Entry* list;
  Position length;

  __device__ static Unsorted source_of(const Row& row) {
    const KernelParams& params = row.params;
    if (!params.source_room) return {nullptr, row.n};
    const Position length =
        params.source_length ? params.source_length : tally_of(params, row.number)->candidates;
    return {params[params.source] + row.number * params.source_room, length};
  }

  __device__ Entry at(const Row& row, Position i) const { return list ? list[i] : row.entry_at(i); }

  // The block loads the entries from `first` on, with none past the end.
  template <int N> __device__ void load(const Row& row, Position first, Entry (&held)[N]) const {
    const u32 count = smaller<Position>(length - first, N * THREADS);
    if (list) {
      const Entry* const mine = as_one_address(list + first + threadIdx.x);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        held[i] = i * THREADS + threadIdx.x < count ? mine[i * THREADS] : 0;
      }
      return;
    }
    // Reading the last entry again is cheaper than a branch, and lets the loads overlap.
#pragma unroll
    for (int i = 0; i < N; ++i) {
      held[i] = row.entry_at(first + smaller<u32>(i * THREADS + threadIdx.x, count - 1));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) held[i] = i * THREADS + threadIdx.x < count ? held[i] : 0;
  }
};

// A row's counters. The sizes of its buckets follow the flag, level by level from the finest.
struct BucketCounters {
  Position* const words;

  __device__ BucketCounters(const Row& row)
      : words(row.params[row.params.bucket_counters] + row.number * row.params.counter_words) {}

  // Whether a bucket had no room for all its entries, so that those below it were miscounted.
  __device__ Position& miscounted() const { return words[0]; }
  __device__ Position* sizes(u64 finer_buckets) const { return words + 1 + finer_buckets; }
};
