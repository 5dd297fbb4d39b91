// One row as the kernels for order statistics read it, and its place in their results.
#pragma once
#include "ranks/params.cuh"

constexpr int kSlotBits = INDEXED ? 8 * (sizeof(Entry) - sizeof(Bits)) : 0;
constexpr Entry kLastEntry = ~Entry(0);

__device__ inline Entry entry_of(Key key, Position index) {
  if constexpr (!INDEXED) return key;
  return Entry(key) << kSlotBits | Position(~index);
}
__device__ inline Entry first_with(Key key) { return Entry(key) << kSlotBits; }
__device__ inline Entry last_with(Key key) { return first_with(key) | (Entry(1) << kSlotBits) - 1; }
__device__ inline Key key_in(Entry entry) { return entry >> kSlotBits; }

template <class T> __device__ T warp_max(T x) { return group_max<kWarp>(x); }
template <class T> __device__ T warp_min(T x) { return ~group_max<kWarp, T>(~x); }

// Left alone, the compiler takes three instructions for this instead of two.
template <class Count, class T> __device__ void count_if_reaches(Count& count, T x, T bound) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Count) == 4 && sizeof(T) == 4) {
    asm("{ .reg .pred p; setp.ge.u32 p, %1, %2; @p add.u32 %0, %0, 1; }"
        : "+r"(count)
        : "r"(x), "r"(bound));
    return;
  }
#endif
  count += x >= bound;
}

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
  const unsigned char* const mask;

  __device__ Line(const RankParams& params, u64 number)
      : params(params),
        number(number),
        data(params.input + offset_of(params, number, params.outer_stride, params.inner_stride)),
        mask(!MASKED ? nullptr
                     : params.where + offset_of(params, number, params.where_outer_stride,
                                                params.where_inner_stride)) {}

  __device__ Bits at(Position index) const { return data[index * (STRIDED ? params.stride : 1)]; }
  __device__ bool allows(Position index) const {
    return !MASKED || mask[index * params.where_stride];
  }

  __device__ unsigned char* marks() const {
    const RankParams& p = params;
    return p.marks + offset_of(p, number, p.marks_outer_stride, p.marks_inner_stride);
  }

  // NaNs that do not count need not be made to tie.
  __device__ Key key(Key word) const {
    const Key raw = raw_key(params, word);
    return INDEXED && !SKIPS_NAN ? settle(params, raw) : raw >> kSpareBits;
  }
  __device__ Key key_at(Position index) const { return key(Key(at(index)) << kSpareBits); }

  // Calls `visit(key, index)` for this reader's share of the entries within the mask, with `Loads`
  // loads in flight. All readers call `pause()` together, after `Loads` loads at most.
  // `Aligned` promises that the row consists of whole vectors.
  template <int Loads, bool Aligned = false, class Visit, class Pause>
  __device__ void for_each(Position reader, Position readers, Visit visit, Pause pause) const {
    const Position n = params.n;
    if constexpr (STRIDED) {
      const Bits* address = data + reader * params.stride;
      const i64 step = readers * params.stride;
      for_each_load<Loads>(
          n, reader, readers, [&](Position) { return address += step, *(address - step); },
          [&](Bits bits, Position index) {
            if (allows(index)) visit(key(Key(bits) << kSpareBits), index);
          },
          pause);
    } else {
      const Position to_boundary = -reinterpret_cast<u64>(data) / sizeof(Bits) % kVector;
      const Position head = Aligned ? 0 : smaller(to_boundary, n), vectors = (n - head) / kVector;
      const Position loose = Aligned ? 0 : n - vectors * kVector;
      const Vector* const body = reinterpret_cast<const Vector*>(data + head);
      for_each_load<Loads>(
          vectors, reader, readers, [&](Position i) { return body[i]; },
          [&](const Vector& vector, Position i) {
#pragma unroll
            for (int j = 0; j < kVector; ++j) {
              const Position index = head + i * kVector + j;
              if (allows(index)) visit(key(vector.on_top(j)), index);
            }
          },
          pause);
      if (reader < loose) {  // a row has more readers than elements outside its vectors
        const Position index = reader < head ? reader : reader + vectors * kVector;
        if (allows(index)) visit(key_at(index), index);
      }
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

  template <int Loads, class Load, class Use, class Pause>
  __device__ static void for_each_load(Position count, Position reader, Position readers, Load load,
                                       Use use, Pause pause) {
    decltype(load(0)) loaded[Loads];
    Position start = 0;
    for (; count - start >= Loads * readers; start += Loads * readers) {
#pragma unroll
      for (int i = 0; i < Loads; ++i) loaded[i] = load(start + i * readers + reader);
#pragma unroll
      for (int i = 0; i < Loads; ++i) use(loaded[i], start + i * readers + reader);
      pause();
    }
    if (start == count) return;
    const Position first = start + reader;
#pragma unroll
    for (int i = 0; i < Loads; ++i) {
      if (first + i * readers < count) loaded[i] = load(first + i * readers);
    }
#pragma unroll
    for (int i = 0; i < Loads; ++i) {
      if (first + i * readers < count) use(loaded[i], first + i * readers);
    }
    pause();
  }

 private:
  __device__ i64* positions() const {
    return static_cast<i64*>(params.indices) + number * params.length;
  }
};
