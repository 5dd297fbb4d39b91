// The argument of the kernels for order statistics. `dtopk/core/ranks.py` explains the terms.
//
// Beyond the common macros the host defines INDEXED, whether positions are wanted; SKIPS_NAN,
// whether any key is too low to count; and PLACES, a bound on the number of places. Without INDEXED
// an entry is just a key, and entries may tie.
#pragma once
#include "common/extent.cuh"
#include "common/keys.cuh"

// What the filter found in one row, and the entries between which it listed. `reached` counts those
// that are no worse than `low`. Most that equal an end are only counted, as `high_ties` and
// `low_ties`, and the list then has each end once more to stand for them.
struct Filtered {
  static constexpr u32 kEnds = INDEXED ? 0 : 2;

  u64 count, reached, high_ties, low_ties, listed;
  Entry low, high;

  __device__ Entry guess() const { return low + (high - low) / 2; }
};

// The part of a list in which a rank was left for a later launch. A size of 0 means none.
struct Part { u64 start, size, rank; };

struct Place { double share, offset; };

// The host reads this declaration (`dtopk/gpu/ranks/launching.py`). Every field takes eight bytes.
struct RankParams : KernelParams {
  u64 least_key, length, per_place;
  double less, back;
  i64 minus_one;  // which the compiler must not know: see `common/network.cuh`
  i64* counts;

  // A sample of each row, and the two entries that were picked from it.
  u64 draws;
  double low_offset, high_offset;
  Bits* sample;
  unsigned char* sample_where;
  const Bits* sample_bits;
  const i64 *sample_positions, *sample_counts;

  // The list that the filter writes.
  Filtered* filtered;
  Entry* bracketed;
  u64 bracket_room;

  // What the blocks of a team share, and the lists that it leaves to a later launch.
  u64 team, list_room;
  Position *sums, *arrivals;
  Key* extremes;
  Entry* lists;
  Part* parts;

  // Interpolation.
  u64 stepped, skipna, everything;
  double step_at, step_before, step_on_even, step_on_odd, step_after;
  const i64* competing;
  void* quantiles;
  double* weights;

  // Counting into intervals, and marking.
  u64 intervals, bins, origin;
  const u64 *first, *last, *shift, *tied, *depth;
  u32* bin_counts;
  u64 *ends, *totals;
  unsigned char* marks;
  i64 marks_outer_stride, marks_inner_stride, marks_stride;

  Place places[PLACES];

  __device__ bool is_counted(Key key) const { return !SKIPS_NAN || key >= Key(least_key); }

  __device__ double place(int number, Position count, double offset) const {
    return (double(count) - less) * places[number].share + offset - back;
  }

  // The rank of a row's result number `target`, if `count` entries count.
  __device__ Position rank(int target, Position count) const {
    const int side = per_place == 2 && target % 2;
    const int number = PLACES == 1 ? 0 : per_place == 2 ? target / 2 : target;
    const double lower = ::floor(place(number, count, places[number].offset));
    return fmax(fmin(lower + side, count - 1.0), 0.0);
  }
};

#define RANK_KERNEL(name, blocks)                               \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks) \
      name(const __grid_constant__ RankParams params)
