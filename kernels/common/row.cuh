// One row of the input, or the part of it that competes, and its place in the output.
#pragma once
#include "common/extent.cuh"
#include "common/keys.cuh"

// Left alone, the compiler keeps a base and an offset, and adds them up again for every load.
template <class T> __device__ T* as_one_address(T* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// The compiler may split a plain copy of a vector into a load for each word.
template <bool Once = false> __device__ Vector load_vector(const Vector* from) {
#if defined(__CUDA_ARCH__) && VECTOR_BYTES == 16
  const uint4* const source = reinterpret_cast<const uint4*>(from);
  const uint4 words = Once ? __ldcs(source) : *source;
  Vector vector;
  memcpy(&vector, &words, sizeof(vector));
  return vector;
#else
  return *from;
#endif
}

// Most values follow from their keys. Magnitudes and NaNs that tie do not, and are read again.
__device__ inline bool tells_its_value(const KernelParams& params, Key key) {
  const bool clamped = (key == Key(params.floor)) | (key == Key(params.ceiling));
  return !BY_MAGNITUDE && (sizeof(Bits) == 1 || !clamped);
}

// The result, from some place on.
struct Output {
  Bits* values;
  char* indices;
  u32 index_bytes;

  __device__ Output(const KernelParams& params)
      : values(params.values),
        indices(static_cast<char*>(params.indices)),
        index_bytes(params.index_bytes) {}

  // For a loop of stores. It costs four registers, and spares each store its 64-bit arithmetic.
  __device__ Output(const KernelParams& params, u64 first) : Output(params) {
    values = as_one_address(values + first);
    indices = as_one_address(indices + first * index_bytes);
  }

  __device__ void store(u64 place, Bits bits, i64 index) const {
    values[place] = bits;
    if (index_bytes == 8) {
      reinterpret_cast<i64*>(indices)[place] = index;
    } else {
      reinterpret_cast<int*>(indices)[place] = index;
    }
  }
};

// The mask's bytes for one vector.
struct alignas(kVector) Flags { unsigned char of[kVector]; };

// An *index* counts elements from `data`. A *slot* counts them from the last vector boundary at or
// before that, so that a row that starts unaligned is still read by aligned loads.
//
// With SHUFFLED the competitors lie anywhere in the row, and only `entry_at` finds them.
struct Row {
  const KernelParams& params;
  const u64 number;
  const Position start, n;  // the extent
  const Position origin;    // the position of index 0
  const Bits* const data;
  const unsigned char* const mask;
  const Position begin, end;  // the slots that hold elements

  __device__ Row(const KernelParams& params, u64 number)
      : Row(params, number, extent_of(params, number)) {}

  __device__ Row(const KernelParams& params, u64 number, Extent extent)
      : params(params),
        number(number),
        start(extent.start),
        n(extent.n),
        origin(SHUFFLED ? 0 : start),
        data(as_one_address(params.input + origin * stride() +
                            offset_of(params, number, params.outer_stride, params.inner_stride))),
        mask(!MASKED ? nullptr
                     : params.where + origin * params.where_stride +
                           offset_of(params, number, params.where_outer_stride,
                                     params.where_inner_stride)),
        begin(STRIDED ? 0 : reinterpret_cast<u64>(data) / sizeof(Bits) % kVector),
        end(SHUFFLED ? params.n : begin + n) {}

  __device__ Position vectors() const { return ceil_div<Position>(end, kVector); }
  __device__ i64 stride() const { return STRIDED ? params.stride : 1; }
  __device__ const Bits* address(Position index) const { return data + index * stride(); }
  __device__ Bits at(Position index) const { return *address(index); }

  __device__ bool allows(Position index) const {
    return !MASKED || mask[index * params.where_stride];
  }
  __device__ bool competes(Position slot) const { return slot - begin < n && allows(slot - begin); }

  // The entry of element `i` of the extent, or none if the mask hides it.
  __device__ Entry entry_at(Position i) const {
    const Position index = SHUFFLED ? params[params.members][start + i] : i;
    const Entry entry = make_entry(params, key_of(params, at(index)), begin + index);
    return allows(index) ? entry : 0;
  }

  // Entries that rank after all others, and are written as padding.
  __device__ Entry padding(Position i) const { return make_entry(params, 0, end + i); }

  // What does not compete reads as the worst value.
  __device__ Vector load(Position vector) const {
    if (is_whole(vector, 1)) {
      return unhidden(load_vector(aligned() + vector), flags_of(vector, mask_is_aligned()));
    }
    Vector loaded = {};
    // At the ends of a contiguous row this is rare, and small code matters more than fast code.
#pragma unroll(STRIDED ? kVector : 1)
    for (Position slot = vector * kVector, i = 0; i < kVector; ++slot, ++i) {
      loaded.push(competes(slot) ? at(slot - begin) : Bits(params.worst));
    }
    return loaded;
  }

  // A warp loads `Loads * kWarp` vectors, all in flight at once, and lane after lane within each.
  // What is read only `Once` leaves the cache first.
  template <bool Once = false, int Loads>
  __device__ void load_tile(Position first, Vector (&tile)[Loads]) const {
    const bool whole = is_whole(first, Loads * kWarp);
    if (whole && (!MASKED || mask_is_aligned())) {
      load_whole_tile<Once, true>(first, tile);
    } else if (whole) {
      load_whole_tile<Once, false>(first, tile);
    } else {
#pragma unroll
      for (int i = 0; i < Loads; ++i) {
        const Position vector = first + i * kWarp + lane_id();
        tile[i] = vector < vectors() ? load(vector) : Vector::of(params.worst);
      }
    }
  }

  // One thread loads the vectors `first`, `first + step` and so on, all in flight at once.
  template <int Loads>
  __device__ void load_spread(Position first, Position step, Vector (&vectors)[Loads]) const {
    static_assert(!MASKED || !Loads);
    const bool whole = is_whole(first, (Loads - 1) * step + 1);
#pragma unroll
    for (int i = 0; whole && i < Loads; ++i) vectors[i] = aligned()[first + i * step];
#pragma unroll
    for (int i = 0; !whole && i < Loads; ++i) vectors[i] = load(first + i * step);
  }

  __device__ void prefetch_tile(Position first, u32 count) const {
    if (VECTOR_BYTES % 16) return;  // shorter vectors are not aligned for it
    if (is_whole(first, count)) prefetch(aligned() + first, count * sizeof(Vector));
  }

  __device__ Output output(Position first_rank = 0) const {
    return Output(params, number * params.k + first_rank);
  }

  // Writes one place of the result. An index past the row's end is padding.
  __device__ void write(const Output& output, u64 place, Key key, Position index) const {
    const bool real = !(kMayFallShort || WINDOWED) || index < end - begin;
    Bits bits = real ? bits_of(params, key) : Bits(params.padding);
    if (real & !tells_its_value(params, key)) bits = at(index);
    i64 found = real ? i64(origin + index) : -1;
    if (SEGMENTED && real && params.label_bytes) {
      found = integer_at(params.labels, params.label_bytes, found);
    }
    output.store(place, bits, found);
  }

  __device__ void write(const Output& output, u64 place, Entry entry) const {
    write(output, place, key_in(params, entry), slot_in(params, entry) - begin);
  }
  __device__ void write(Position rank, Entry entry) const {
    write(Output(params), number * params.k + rank, entry);
  }

  // The whole block fills the result with padding from rank `first` on.
  __device__ void pad(Position first) const {
    if constexpr (!kMayFallShort) return;
#pragma unroll 1
    for (Position rank = first + threadIdx.x; rank < params.k; rank += THREADS) {
      write(rank, padding(0));
    }
  }

  // Takes a winner whose rank is not known yet: to the sort, or straight to an unsorted result.
  __device__ void keep(Position place, Entry entry) const {
    if (params.sorted) {
      params[params.winners][number * params.winner_room + place] = entry;
    } else {
      write(place, entry);
    }
  }

 private:
  __device__ const Vector* aligned() const { return reinterpret_cast<const Vector*>(data - begin); }

  __device__ bool is_whole(Position first, Position count) const {
    return !STRIDED && first * kVector >= begin && (first + count) * kVector <= end;
  }

  __device__ bool mask_is_aligned() const {
    return params.where_stride == 1 && (reinterpret_cast<u64>(mask) - begin) % kVector == 0;
  }

  __device__ Flags flags_of(Position vector, bool is_aligned) const {
    Flags flags = {};
    if constexpr (MASKED) {
      if (is_aligned) return reinterpret_cast<const Flags*>(mask - begin)[vector];
      const unsigned char* first = mask + (vector * kVector - begin) * params.where_stride;
#pragma unroll
      for (int i = 0; i < kVector; ++i) flags.of[i] = first[i * params.where_stride];
    }
    return flags;
  }

  __device__ Vector unhidden(Vector vector, Flags flags) const {
#pragma unroll
    for (int i = 0; MASKED && i < kVector; ++i) {
      if (!flags.of[i]) vector.set(i, params.worst);
    }
    return vector;
  }

  template <bool Once, bool MaskIsAligned, int Loads>
  __device__ void load_whole_tile(Position first, Vector (&tile)[Loads]) const {
    const Vector* const vectors = aligned() + first + lane_id();
    Flags flags[Loads];
#pragma unroll
    for (int i = 0; i < Loads; ++i) {
      // Winners by magnitude are read again.
      tile[i] = load_vector<Once && !BY_MAGNITUDE>(vectors + i * kWarp);
      flags[i] = flags_of(first + lane_id() + i * kWarp, MaskIsAligned);
    }
#pragma unroll
    for (int i = 0; i < Loads; ++i) tile[i] = unhidden(tile[i], flags[i]);
  }
};
