// The one argument of every kernel of a neighbour search. dtopk/core/scoring.py explains the terms.
#pragma once
#include "common/casts.cuh"
#include "neighbors/instructions.cuh"

using i64 = long long;
using u64 = unsigned long long;

// kRawCosine is the cosine of rows that are multiplied before their lengths are known.
enum Metric : i64 { kL2, kInnerProduct, kCosine, kRawCosine };

// The margin is +inf for a row that every query must score, -inf for one that scores NaN, and NaN
// for one that must not be found. The point and the half square of such rows are zero.
struct alignas(8) RowTerms { float half_square, margin; };
struct alignas(8) QueryTerms { float weight, slack; };
struct alignas(8) Interval { float lower, upper; };
// A candidate has an interval around its proposal, and later a key made of its score.
union Slot { Interval interval; u64 key; };

// The host reads this declaration. Every field takes eight bytes, and pitches are in bytes.
struct Search {
  Metric metric;
  i64 width, padded_width, k;
  double relative, absolute, summing, deciding, longest;

  const char* base;
  i64 base_pitch, rows;
  double* frame;
  unsigned short* points;
  RowTerms* row_terms;

  const char* queries;
  i64 query_pitch, query_count;
  double* wide_queries;
  unsigned short* directions;
  QueryTerms* query_terms;

  const bool* where;
  const i64 *excluded, *excluded_starts, *excluded_stops;
  i64 first_row;

  // A scan takes every `stride`-th row, `scanned` of them. A sample keeps the best of each of
  // `spans`, into which it deals them in turn, so that a run of similar rows counts many times.
  i64 stride, scanned, spans, rank, tiles_per_block;
  float *maxima, *thresholds;
  const float* products;
  i64 first_column, columns;

  i64 capacity, shares;
  unsigned *counts, *candidates;
  Slot* slots;
  bool* unsettled;
  double* scores;
  i64* found;
  unsigned* narrowed;

  // The frame: the scale, the length of the scaled centre, the centre, and -scale * centre.
  __device__ double& scale() const { return frame[0]; }
  __device__ double& reach() const { return frame[1]; }
  __device__ double* centre() const { return frame + 4; }
  __device__ float* shifts() const { return reinterpret_cast<float*>(centre() + padded_width); }
};

#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(THREADS, ##__VA_ARGS__) name(const Search search)

// Warp groups take the swizzle of a line from its address.
extern __shared__ __align__(1024) uint4 dynamic_shared_memory[];

constexpr unsigned kAllLanes = ~0u;
constexpr double kTame = 0x1p400;

__device__ inline float infinity() { return bits_as<float>(0x7f800000u); }
__device__ inline float not_a_number() { return bits_as<float>(0x7fc00000u); }

__device__ inline unsigned from_lane_xor(unsigned x, int distance) {
  return __shfl_xor_sync(kAllLanes, x, distance);
}

__device__ inline float from_lane_xor(float x, int distance) {
  return bits_as<float>(from_lane_xor(bits_as<unsigned>(x), distance));
}

__device__ inline double from_lane_xor(double x, int distance) {
  return bits_as<double>(__shfl_xor_sync(kAllLanes, bits_as<u64>(x), distance));
}

// The sum over each group of `kLanes` lanes, neighbours first.
template <int kLanes, class T> __device__ T sum_over(T x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) x += from_lane_xor(x, distance);
  return x;
}
