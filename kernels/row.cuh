// One row of the input, and its place in the output.
#pragma once
#include "keys.cuh"

// Left alone, the compiler keeps a base and an offset, and adds them up again for every load.
__device__ inline const Bits* as_one_address(const Bits* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

// Elements are numbered by *slot*, from the last vector boundary at or before the row's start.
// A row that starts unaligned is then still read by aligned loads.
struct Row {
  const KernelParams& params;
  const u64 number;
  const Bits* const data;
  const Position begin, end;  // the slots that hold elements

  __device__ Row(const KernelParams& params, u64 number)
      : params(params),
        number(number),
        data(as_one_address(params.input + start_of(params, number))),
        begin(STRIDED ? 0 : reinterpret_cast<u64>(data) / sizeof(Bits) % kVector),
        end(begin + params.n) {}

  __device__ static i64 start_of(const KernelParams& params, i64 number) {
    if (params.inner == params.rows) return number * params.inner_stride;  // spares a 64-bit division
    const i64 inner = params.inner;
    return number / inner * params.outer_stride + number % inner * params.inner_stride;
  }

  __device__ Position vectors() const { return ceil_div<Position>(end, kVector); }
  __device__ bool holds(Position slot) const { return slot - begin < Position(params.n); }
  __device__ i64 stride() const { return STRIDED ? params.stride : 1; }
  __device__ const Bits* address(Position index) const { return data + index * stride(); }
  __device__ Bits at(Position index) const { return *address(index); }

  __device__ Entry entry_at(Position index) const {
    return make_entry(params, key_of(params, at(index)), begin + index);
  }

  // Slots outside the row read as the worst value.
  __device__ Vector load(Position vector) const {
    if (is_whole(vector, 1)) return aligned()[vector];
    Vector loaded = {};
    // At the ends of a contiguous row this is rare, and small code matters more than fast code.
#pragma unroll(STRIDED ? kVector : 1)
    for (Position slot = vector * kVector, i = 0; i < kVector; ++slot, ++i) {
      loaded.push(holds(slot) ? at(slot - begin) : Bits(params.worst));
    }
    return loaded;
  }

  // A warp loads `Loads * kWarp` vectors, all in flight at once, and lane after lane within each.
  template <int Loads> __device__ void load_tile(Position first, Vector (&tile)[Loads]) const {
    if (is_whole(first, Loads * kWarp)) {
      const Vector* mine = aligned() + first + lane_id();
#pragma unroll
      for (int i = 0; i < Loads; ++i) tile[i] = mine[i * kWarp];
    } else {
#pragma unroll
      for (int i = 0; i < Loads; ++i) {
        const Position vector = first + i * kWarp + lane_id();
        tile[i] = vector < vectors() ? load(vector) : Vector::of(params.worst);
      }
    }
  }

  // Writes the result of rank `rank`. An index past the row's end is padding.
  __device__ void write(Position rank, Key key, Position index) const {
    const u64 place = number * params.k + rank;
    const bool real = index < Position(params.n);
    // Most values follow from their keys. NaNs that tie have lost their bits, and are read again.
    const bool clamped = sizeof(Bits) > 1 && (key == Key(params.floor) || key == Key(params.ceiling));
    params.values[place] = !real ? Bits(params.padding) : clamped ? at(index) : bits_of(params, key);
    if (params.index_bytes == 8) {
      static_cast<i64*>(params.indices)[place] = real ? i64(index) : -1;
    } else {
      static_cast<int*>(params.indices)[place] = real ? int(index) : -1;
    }
  }

  __device__ void write(Position rank, Entry entry) const {
    write(rank, key_in(params, entry), slot_in(params, entry) - begin);
  }

  // Takes a winner whose rank is not known yet: to the sort, or straight to an unsorted result.
  __device__ void keep(Position place, Entry entry) const {
    if (params.sorted) {
      params[params.winners][number * params.k + place] = entry;
    } else {
      write(place, entry);
    }
  }

 private:
  __device__ const Vector* aligned() const { return reinterpret_cast<const Vector*>(data - begin); }

  __device__ bool is_whole(Position first, Position count) const {
    return !STRIDED && first * kVector >= begin && (first + count) * kVector <= end;
  }
};
