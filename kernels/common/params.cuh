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

struct Exponentials;
struct Extent;
struct Piece;

// A part of the workspace, by its offset in bytes.
template <class T> struct Region { u64 offset; };

// A closed interval of entries.
struct Range {
  Entry low, high;
  __device__ bool holds(Entry entry) const { return low <= entry && entry <= high; }
};

// The host reads this declaration (`dtopk/gpu/params.py`). Every field takes eight bytes.
struct KernelParams {
  // The buffers, which are the arguments of `Program.run`. All that follows is packed only once.
  const Bits* input;
  Bits* values;
  void* indices;
  char* workspace;
  const void *starts, *lengths;
  const unsigned char* where;
  const void *segments, *labels;
  void* logprobs;  // these two are the results of a softmax, and either may be null
  double* sums;

  // The rows, with strides in elements.
  u64 rows;  // of the result
  u64 outer, inner, n;
  u64 k;  // the length of a row of the result
  i64 outer_stride, inner_stride, stride;
  u64 sorted, index_bytes;
  u64 interleaved;  // rows that take turns in the result, where the kernel can write it so
  u64 slot_bits;  // the low bits of an entry, which hold its place in the row

  // The order. The first four act on an element that is shifted to the top of a register.
  u64 magnitude_mask, negative_flip, scale, offset, floor, ceiling, worst, padding;

  // Which entries compete. A width is 0 where there is no such array.
  u64 starts_bytes, lengths_bytes;
  i64 where_outer_stride, where_inner_stride, where_stride;

  // The segments that each row of the input is cut into, each of which is a row of the result.
  u64 segment_count;
  u64 bound_bytes;  // the width of an offset, or of a group's number
  u64 label_bytes;
  u64 short_length;  // a warp takes a segment up to this long
  u64 piece_length;  // and a block so much of a longer one
  u64 most_pieces;
  u64 most_partials;  // pieces that are not a whole segment

  u64 blocks_per_row;
  u64 turns;     // that a block takes along its rows
  u64 capacity;  // of the kernel's list of entries, or of a tree's batch of winners
  u64 leap;      // from one batch of a row to the next that is read
  u64 lookahead;  // from a block's row to the one that it prefetches, or 0
  u64 spans;     // that pruning cuts a row into

  // The sample, and the ranks in it that bracket the k-th entry; 0 leaves an end open.
  u64 groups, group_size, low_rank, high_rank;
  u64 filtered;       // whether a filter has listed the entries in the bracket
  u64 passed_on;      // whether that list goes to the sort as it is
  u64 sigmas;         // the margin, where the kernel finds the rank itself
  u64 least_listed;   // of the row's best entries, that the sieve must find
  u64 tally_words;    // the counters that a row's blocks share
  u64 cleared_words;  // the counters from `cleared` on, which must start from zero

  u64 run;  // a warp's share of the segments

  // A sort: see `sorting/lists.cuh`. The room of a list is the distance from one row's to the next.
  u64 winner_room;    // of the list that a selection leaves for it
  u64 wanted;         // of the source's best entries
  u64 source_room;    // or 0 if the source is the row itself
  u64 source_length;  // or 0 if the row's tally has counted it
  u64 stratum_share;  // of the source, from which one draw comes, in units of 2^-64
  u64 splitter_room;  // the sorted draws
  u64 bucket_times_draws;  // the mean size of the finest buckets, times the number of draws
  u64 finest_buckets, fanout, counter_words;
  u64 bucket_count, bucket_room, parent_room;  // of the level at hand, and of the one above
  u64 finest_per_bucket, finer_buckets;        // in one bucket of this level; in all levels below

  // Approximate top-k.
  u64 windows, seed;
  u64 first_lap;  // of the whole row, in which this part of it starts
  u64 lead;       // the places of that lap before the start
  u64 laps, parts, aggregate;

  // A softmax.
  double rate;       // 1 / (temperature * log(2))
  u64 summed_parts;  // of each row

  Region<Bits> maxima;
  Region<Entry> samples;
  Region<Position> tallies, bucket_counters, cleared;
  Region<Range> brackets;
  Region<Entry> partials, candidates, doubtful, winners;
  Region<Entry> source, splitters, parents, buckets, ranked;
  Region<Extent> groups_found;
  Region<Position> members;
  Region<Piece> pieces;
  Region<Exponentials> exponentials;

  template <class T> __device__ T* operator[](Region<T> region) const {
    return reinterpret_cast<T*>(workspace + region.offset);
  }
};

// `blocks` is how many blocks must fit on a multiprocessor at once, which caps the registers.
#define KERNEL(name, blocks)                                    \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks) \
      name(const __grid_constant__ KernelParams params)
