// One row as the kernels for order statistics read it, and its place in their results.
#pragma once
#include "ranks/reading.cuh"

constexpr int kSlotBits = INDEXED ? 8 * (sizeof(Entry) - sizeof(Bits)) : 0;
constexpr Entry kLastEntry = ~Entry(0);

__device__ inline Entry entry_of(Key key, Position index) {
  if constexpr (!INDEXED) return key;
  return Entry(key) << kSlotBits | Position(~index);
}
__device__ inline Entry first_with(Key key) { return Entry(key) << kSlotBits; }
__device__ inline Entry last_with(Key key) { return first_with(key) | (Entry(1) << kSlotBits) - 1; }
__device__ inline Key key_in(Entry entry) { return entry >> kSlotBits; }

// Where draw number `draw` of `draws` falls in a row: somewhere in its own stretch.
__device__ inline Position drawn_index(Position n, u32 draws, u32 draw) {
  const u32 mixed = (draw + 1) * 0x9E3779B9u, random = (mixed ^ mixed >> 15) * 0x85EBCA6Bu;
  const Position stretch = n / draws, start = u64(draw) * n / draws;
  return start + __umulhi(random, smaller<Position>(stretch, ~0u));
}

struct Line {
  const RankParams& params;
  const u64 number;
  const Bits* const data;
  const i64 stride;
  const unsigned char* const mask;

  __device__ Line(const RankParams& params, u64 number)
      : params(params),
        number(number),
        data(params.input + offset_of(params, number, params.outer_stride, params.inner_stride)),
        stride(STRIDED ? params.stride : 1),
        mask(!MASKED ? nullptr
                     : params.where + offset_of(params, number, params.where_outer_stride,
                                                params.where_inner_stride)) {}

  __device__ Bits at(Position index) const { return data[index * stride]; }
  __device__ bool allows(Position index) const {
    return !MASKED || mask[index * params.where_stride];
  }

  __device__ unsigned char* marks() const {
    const RankParams& p = params;
    return p.marks + offset_of(p, number, p.marks_outer_stride, p.marks_inner_stride);
  }
  __device__ void mark(Entry entry, bool is_marked) const { marks()[Position(~entry)] = is_marked; }

  // A *rough* key is one whose NaNs have not been made to tie, which saves two instructions. That
  // only matters for positions, and where NaNs count.
  static constexpr bool kTiesNan = INDEXED && !SKIPS_NAN;
  __device__ Key rough_key(Key word) const { return raw_key(params, word) >> kSpareBits; }
  __device__ Key key(Key word) const { return settled(rough_key(word)); }
  __device__ Key key_at(Position index) const { return key(Key(at(index)) << kSpareBits); }

  __device__ Interval<Key> limits() const {
    if constexpr (!kTiesNan) return {0, Bits(~Bits(0))};
    return {Key(params.floor), Key(params.ceiling)};
  }
  __device__ Key settled(Key rough) const {
    return kTiesNan ? smaller(larger(rough, limits().low), limits().high) : rough;
  }
  // Those that settle from `low` to `high`.
  __device__ Interval<Key> rough_keys(Key low, Key high) const {
    return {low <= limits().low ? 0 : low, high >= limits().high ? ~Key(0) : high};
  }

  // Calls `judge(rough_key, index)` for this reader's share of the entries within the mask, with
  // `Loads` loads in flight. After each such batch it calls `follow_up` likewise where the
  // `Verdict` asked for it, and then all readers call `pause()` together.
  // `marking` needs a contiguous row, with marks that are aligned alike.
  template <int Loads, class Judge, class FollowUp, class Pause>
  __device__ void sift(Readers readers, bool marking, Judge judge, FollowUp follow_up,
                       Pause pause) const {
    const auto look_at = [&](Key word, Position index, auto note) {
      const Key key = rough_key(word);
      const Verdict verdict = allows(index) ? judge(key, index) : Verdict{};
      note(key, verdict.follows_up);
      return verdict.is_marked;
    };
    if constexpr (STRIDED) {
      const i64 step = readers.count * stride;  // to step is cheaper than to multiply
      const Bits* address;
      const auto load = [&](Position index, bool is_first) {
        return *(address = is_first ? data + index * stride : address + step);
      };
      const auto use = [&](Bits bits, Position index, auto note) {
        look_at(Key(bits) << kSpareBits, index, note);
      };
      readers.in_batches<Key, Loads, 1>(params.n, load, use, follow_up, pause);
    } else {
      using Word = Unsigned<kVector < 4 ? kVector : 4>::Type;
      using Flags = Neighbours<Word, kVector / sizeof(Word)>;
      const Position to_boundary = -reinterpret_cast<u64>(data) / sizeof(Bits) % kVector;
      const Position n = params.n, head = smaller(to_boundary, n), vectors = (n - head) / kVector;
      unsigned char* const marks = this->marks();
      const auto load = [&](Position i, bool) {
        return reinterpret_cast<const Vector*>(data + head)[i];
      };
      const auto use = [&](const Vector& vector, Position i, auto note) {
        Flags flags = {};
#pragma unroll
        for (int j = 0; j < kVector; ++j) {
          const bool is_marked = look_at(vector.on_top(j), head + i * kVector + j, note);
          add_if<Word>(is_marked, flags.of[j / 4], 1 << j % 4 * 8);
        }
        if (marking) reinterpret_cast<Flags*>(marks + head)[i] = flags;
      };
      // The vector is still in the nearest cache, and to read it again frees registers.
      const auto in_vectors = [&](Key, Position i) {
        follow_up(rough_key(Key(at(head + i)) << kSpareBits), head + i);
      };
      readers.in_batches<Key, Loads, kVector>(vectors, load, use, in_vectors, pause);

      // A row has more readers than elements outside its vectors.
      const Position index = readers.own < head ? readers.own : readers.own + vectors * kVector;
      if (index >= n) return;
      const auto note = [&](Key key, bool follows_up) {
        if (follows_up) follow_up(key, index);
      };
      const bool is_marked = look_at(Key(at(index)) << kSpareBits, index, note);
      if (marking) marks[index] = is_marked;
    }
  }

  __device__ void write(int target, Entry entry) const {
    const Position index = ~Position(entry);
    params.values[number * params.length + target] =
        INDEXED ? at(index) : bits_of(params, key_in(entry));
    if (INDEXED) positions()[target] = index;
  }

  __device__ void pad(int target) const {
    params.values[number * params.length + target] = params.padding;
    if (INDEXED) positions()[target] = -1;
  }

 private:
  __device__ i64* positions() const {
    return static_cast<i64*>(params.indices) + number * params.length;
  }
};
