// How `pick` maps entries to bins.
#pragma once
#include "ranks/line.cuh"

// What is binned: the key of an entry or, among entries that tie, the complement of its position.
using Value = Unsigned<INDEXED && sizeof(Position) == 8 ? 8 : sizeof(Key)>::Type;
using Values = Interval<Value>;

// Bins of equal width, of which bin 0 is the best. A *digit* is what a shift leaves of a value.
// Each digit from `top` down has a bin, and the end bins take all that lies outside. But `gap_bin`
// takes `gap` further digits: most keys of a float lie close to zero, where most data has none.
template <u32 Bins> struct Binning {
  Value top, gap_bin, gap, last_bin;
  int shift;

  Binning() = default;

  __device__ explicit Binning(Values values) : Binning(values, {values.low, values.low}, values) {}

  // Covers `values` but for the inside of `empty`. No bin lies wholly outside `limits`.
  __device__ Binning(Values values, Values empty, Values limits) {
    const Value width = (values.high - empty.high) + (empty.low - values.low);
    shift = larger(bit_width(width) - bit_width(Bins - 1), 0);
    top = values.high >> shift;
    // Of the bins that are left over, one keeps the greatest value out of an end bin, where its
    // ties would take another pass. The others narrow the gap.
    Value spare = Bins - 1 - (width >> shift);
    if (spare && top < limits.high >> shift) ++top, --spare;
    gap = (empty.high >> shift) - (empty.low >> shift);
    const Value step = smaller(spare, gap) / 2;
    gap_bin = top - (empty.high >> shift) + step, gap -= 2 * step;
    last_bin = Bins - 1;
    last_bin = of(limits.low);
  }

  __device__ u32 of(Value value) const {
    const Value depth = top - smaller(value >> shift, top);
    return smaller(smaller(depth, last_bin), larger(depth, gap_bin + gap) - gap);
  }

  // Of a bin that is not empty.
  __device__ Values values_of(u32 bin) const {
    const Value low = top - bin - (bin >= gap_bin ? gap : 0);
    const Value high = top - bin - (bin > gap_bin ? gap : 0);
    return {bin == last_bin ? 0 : low << shift, bin == 0 ? ~Value(0) : (high + 1 << shift) - 1};
  }
};

// From the worst entry that a row can have with `least` to the best with `most`.
__device__ inline Range entries_with(const RankParams& params, Key least, Key most) {
  return {entry_of(least, params.n - 1), entry_of(most, 0)};
}

__device__ inline Range overlap(const Range& a, const Range& b) {
  return {larger(a.low, b.low), smaller(a.high, b.high)};
}

__device__ inline bool has_one_key(const Range& range) {
  return key_in(range.low) == key_in(range.high);
}

// Tells which entries with rough keys lie in a range, and which above it. With `Tied` the range has
// one key.
template <bool Tied> struct Sieve {
  const Interval<Key> keys;
  const Interval<Position> positions;

  __device__ Sieve(const Line& line, const Range& range)
      : keys(line.rough_keys(key_in(range.low), key_in(range.high))),
        positions{Position(range.low), Position(range.high)} {}

  __device__ static Value value_of(Entry entry) { return Tied ? Position(entry) : key_in(entry); }
  __device__ bool holds(Entry entry) const {
    return keys.holds(key_in(entry)) & (!Tied || positions.holds(Position(entry)));
  }
  __device__ bool is_below(Entry entry) const {
    if (!Tied) return key_in(entry) > keys.high;
    return Position(entry) > positions.high ? key_in(entry) >= keys.low : key_in(entry) > keys.high;
  }
};
