// Gives each candidate its score, in the order of operations of dtopk/scoring.py.
//
// Eight threads have a candidate, and each has four of the 32 lanes. `shares` blocks have a query.
#include "keys.cuh"
#include "vectors.cuh"

constexpr int kTeam = 8, kPack = 4;
constexpr double kRescale = 0x1p250;
constexpr int kRescalings = 4;

struct Sums { double both, left_square, right_square; };

template <Metric kMetric>
__device__ Sums sums_of(const double* query, const Vector& row, double left_scale,
                        double right_scale) {
  double both[kPack] = {}, left_square[kPack] = {}, right_square[kPack] = {};
#pragma unroll 4
  for (int first = threadIdx.x % kTeam * kPack; first < row.width; first += kTeam * kPack) {
    const auto lefts = *reinterpret_cast<const Pack<double, kPack>*>(query + first);
    const auto rights = row.pack<kPack>(first);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      double left = lefts.at[i], right = as_double(rights.at[i]);
      if (kMetric == kL2) left = right = (left - right) * left_scale;
      if (kMetric == kCosine) {
        left *= left_scale, right *= right_scale;
        left_square[i] += left * left, right_square[i] += right * right;
      }
      both[i] += left * right;
    }
  }
  const auto total = [](const double (&lanes)[kPack]) {
    return sum_over<kTeam>((lanes[0] + lanes[1]) + (lanes[2] + lanes[3]));
  };
  if (kMetric == kCosine) return {total(both), total(left_square), total(right_square)};
  const double sum = total(both);
  return {sum, sum, sum};
}

__device__ double rescaling(double square) {
  return square > kRescale * kRescale         ? 1 / kRescale
         : square < 1 / (kRescale * kRescale) ? kRescale
                                              : 1;
}

template <Metric kMetric> __device__ double score_pair(const double* query, const Vector& row) {
  double left_scale = 1, right_scale = 1;
  Sums sums;
  for (int round = 0;; ++round) {
    sums = sums_of<kMetric>(query, row, left_scale, right_scale);
    if (kMetric == kInnerProduct) return sums.both;
    // Squares of narrower types are in range, unless they are zero or infinite at any scale.
    if (!RESCALES || round == kRescalings) break;
    const double left = rescaling(sums.left_square), right = rescaling(sums.right_square);
    if (!__any_sync(kAllLanes, left != 1 || right != 1)) break;
    left_scale *= left, right_scale *= right;
  }
  if (kMetric == kL2) return sqrt(sums.both) / left_scale;
  const double cosine = sums.both == 0 ? 0 : sums.both / sqrt(sums.left_square * sums.right_square);
  return cosine > 1 ? 1 : cosine < -1 ? -1 : cosine + 0.0;  // which leaves only one zero
}

KERNEL(score) {
  const i64 query = blockIdx.x / search.shares, list = query * search.capacity;
  const double* const wide = search.wide_queries + query * search.padded_width;
  const i64 count = search.counts[query];
  const i64 team = (blockIdx.x % search.shares * THREADS + threadIdx.x) / kTeam;
  // A warp stays together, so its last teams may repeat a candidate.
  for (i64 i = team; i - team % (32 / kTeam) < count; i += search.shares * THREADS / kTeam) {
    const unsigned number = search.candidates[list + (i < count ? i : count - 1)];
    const Vector row(search.base, search.base_pitch, number, search.width);
    const double score = search.metric == kL2             ? score_pair<kL2>(wide, row)
                         : search.metric == kInnerProduct ? score_pair<kInnerProduct>(wide, row)
                                                          : score_pair<kCosine>(wide, row);
    if (i < count && threadIdx.x % kTeam == 0) {
      search.slots[list + i].key = key_of(score, search.metric);
    }
  }
}
