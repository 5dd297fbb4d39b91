// Gives each candidate its score, in the order of operations of dtopk/core/scoring.py.
//
// A team of eight threads has two candidates, which share its loads of the query, and each thread
// has four of the 32 lanes. `shares` blocks have a query. Lists are roughly in the order of the
// rows, so blocks with the same share, which run together, find each other's rows in the cache.
#include "neighbors/keys.cuh"
#include "neighbors/vectors.cuh"

constexpr Metric kMetric = Metric(METRIC);
constexpr int kTeam = 8, kPack = 4, kLanes = kTeam * kPack;
constexpr int kRows = 2;   // of a team
constexpr int kLoads = 4;  // of each row, in flight at once
constexpr int kTurn = 32 / kTeam * kRows;  // candidates of a warp
constexpr double kRescale = 0x1p250;
constexpr int kRescalings = 4;

using Lefts = Pack<double, kPack>;
using Rights = Pack<Element, kPack>;

struct Sums { double both, left_square, right_square; };

// A thread's share of the sums of one pair.
struct Lanes {
  double left_scale = 1, right_scale = 1;
  double both[kPack], left_square[kPack], right_square[kPack];

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kPack; ++i) both[i] = left_square[i] = right_square[i] = 0;
  }

  __device__ void add(const Lefts& lefts, const Rights& rights) {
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

  __device__ Sums sums() const {
    const auto total = [](const double (&lanes)[kPack]) {
      return sum_over<kTeam>((lanes[0] + lanes[1]) + (lanes[2] + lanes[3]));
    };
    if (kMetric == kCosine) return {total(both), total(left_square), total(right_square)};
    const double sum = total(both);
    return {sum, sum, sum};
  }

  // Whether the terms must be added anew, as their sums are out of range.
  __device__ bool rescale() {
    const auto rescaling = [](double square) {
      return square > kRescale * kRescale         ? 1 / kRescale
             : square < 1 / (kRescale * kRescale) ? kRescale
                                                  : 1;
    };
    const Sums all = sums();
    const double left = rescaling(all.left_square), right = rescaling(all.right_square);
    left_scale *= left, right_scale *= right;
    return left != 1 || right != 1;
  }
};

__device__ double score_of(Sums sums, double left_scale) {
  if (kMetric == kInnerProduct) return sums.both;
  if (kMetric == kL2) return sqrt(sums.both) / left_scale;
  const double cosine = sums.both == 0 ? 0 : sums.both / sqrt(sums.left_square * sums.right_square);
  return cosine > 1 ? 1 : cosine < -1 ? -1 : cosine + 0.0;  // which leaves only one zero
}

__device__ void add_terms(const Search& search, const double* query, const unsigned (&rows)[kRows],
                          Lanes (&pairs)[kRows]) {
  const int width = search.width;
  const auto row = [&](int r) { return Vector(search.base, search.base_pitch, rows[r], width); };
  const auto lefts = [&](int first) { return *reinterpret_cast<const Lefts*>(query + first); };
#pragma unroll
  for (Lanes& pair : pairs) pair.clear();

  // Loads that need no checks can all be in flight at once.
  const bool aligned =
      (reinterpret_cast<u64>(search.base) | search.base_pitch) % alignof(Rights) == 0;
  int first = threadIdx.x % kTeam * kPack;
#pragma unroll 1
  for (; aligned && first + (kLoads - 1) * kLanes + kPack <= width; first += kLoads * kLanes) {
    Rights rights[kLoads][kRows];
#pragma unroll
    for (int i = 0; i < kLoads * kRows; ++i) {
      const Element* const elements = row(i % kRows).elements + first + i / kRows * kLanes;
      rights[i / kRows][i % kRows] = *reinterpret_cast<const Rights*>(elements);
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const Lefts shared = lefts(first + load * kLanes);
#pragma unroll
      for (int r = 0; r < kRows; ++r) pairs[r].add(shared, rights[load][r]);
    }
  }
#pragma unroll 1
  for (; first < width; first += kLanes) {
    const Lefts shared = lefts(first);
#pragma unroll
    for (int r = 0; r < kRows; ++r) pairs[r].add(shared, row(r).pack<kPack>(first));
  }
}

KERNEL(score) {
  const unsigned query = blockIdx.x % unsigned(search.query_count);
  const unsigned share = blockIdx.x / unsigned(search.query_count), shares = search.shares;
  const i64 list = query * search.capacity;
  const unsigned count = search.counts[query], turns = (count + kTurn - 1) / kTurn;
  const unsigned each = (turns + shares - 1) / shares;
  const unsigned end = (share + 1) * each < turns ? (share + 1) * each : turns;
  for (unsigned turn = share * each + threadIdx.x / 32; turn < end; turn += THREADS / 32) {
    // A warp stays together, so its last teams may repeat a candidate.
    const unsigned first = turn * kTurn + threadIdx.x % 32 / kTeam * kRows;
    unsigned rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[r] = search.candidates[list + (first + r < count ? first + r : count - 1)];
    }
    Lanes pairs[kRows];
    for (int round = 0;; ++round) {
      add_terms(search, search.wide_queries + query * search.padded_width, rows, pairs);
      // Squares of narrower types are in range, unless they are zero or infinite at any scale.
      if (!RESCALES || kMetric == kInnerProduct || round == kRescalings) break;
      bool again = false;
#pragma unroll
      for (Lanes& pair : pairs) again |= pair.rescale();
      if (!__any_sync(kAllLanes, again)) break;
    }

    // Roots are slow, so each is taken by one thread of the team.
    const int member = threadIdx.x % kTeam;
    Sums mine = {};
    double left_scale = 1;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Sums sums = pairs[r].sums();
      if (r == 0 || r == member) mine = sums, left_scale = pairs[r].left_scale;
    }
    if (member < kRows && first + member < count) {
      search.slots[list + first + member].key = key_of(score_of(mine, left_scale), kMetric);
    }
  }
}
