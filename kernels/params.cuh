// The types that a kernel is compiled for, and the one argument that every kernel takes.
//
// The host defines KEY_BYTES, ENTRY_BYTES, POSITION_BYTES, VECTOR_BYTES, THREADS, and the switches
// that `dtopk/gpu/recipe.py` explains. All else about a dtype, a direction or a NaN rule is a
// run-time constant in the KernelParams.
#pragma once

template <int Bytes> struct Unsigned;
template <> struct Unsigned<1> { using Type = unsigned char; };
template <> struct Unsigned<2> { using Type = unsigned short; };
template <> struct Unsigned<4> { using Type = unsigned int; };
template <> struct Unsigned<8> { using Type = unsigned long long; };
#if ENTRY_BYTES == 16
template <> struct Unsigned<16> { using Type = unsigned __int128; };
#endif

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

using Bits = Unsigned<KEY_BYTES>::Type;                       // an element in memory
using Key = Unsigned<(KEY_BYTES < 4 ? 4 : KEY_BYTES)>::Type;  // its rank, in a register
using Position = Unsigned<POSITION_BYTES>::Type;              // a place or a count in one row
using Entry = Unsigned<ENTRY_BYTES>::Type;                    // a key and its place: see keys.cuh

// Whether a row may have fewer than k competitors.
constexpr bool kMayFallShort = RAGGED || SEGMENTED;

struct Extent;
struct Piece;

// A part of the workspace, by its offset in bytes.
template <class T> struct Region { u64 offset; };

// A closed interval of entries.
struct Range {
  Entry low, high;
  __device__ bool holds(Entry entry) const { return low <= entry && entry <= high; }
};

// `dtopk/gpu/params.py` has the same fields in the same order, and says what each one means.
struct KernelParams {
  const Bits* input;
  Bits* values;
  void* indices;
  char* workspace;
  const void *starts, *lengths;
  const unsigned char* where;
  const void *segments, *labels;

  u64 rows, outer, inner, n, k;
  i64 outer_stride, inner_stride, stride;
  u64 sorted, index_bytes, slot_bits;
  u64 negative_flip, scale, offset, floor, ceiling, worst, padding;

  u64 starts_bytes, lengths_bytes;
  i64 where_outer_stride, where_inner_stride, where_stride;
  u64 segment_count, bound_bytes, label_bytes;
  u64 short_length, piece_length, most_pieces, most_partials;

  u64 blocks_per_row, capacity, spans;
  u64 groups, group_size, low_rank, high_rank, sigmas, least_listed, tally_words, cleared_words;
  u64 run;
  u64 windows, seed, first_lap, lead, laps, parts, aggregate;

  Region<Bits> maxima;
  Region<Entry> samples;
  Region<Position> tallies;
  Region<Range> brackets;
  Region<Entry> partials, candidates, doubtful, winners, merged;
  Region<Extent> groups_found;
  Region<Position> members;
  Region<Piece> pieces;

  template <class T> __device__ T* operator[](Region<T> region) const {
    return reinterpret_cast<T*>(workspace + region.offset);
  }
};

// `blocks` is how many blocks must fit on a multiprocessor at once, which caps the registers.
#define KERNEL(name, blocks)                                    \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks) \
      name(const __grid_constant__ KernelParams params)
