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
  const Job& job;
  const u64 number;
  const Bits* const data;
  const Position begin, end;  // the slots that hold elements

  __device__ Row(const Job& job, u64 number)
      : job(job),
        number(number),
        data(as_one_address(job.input + start_of(job, number))),
        begin(STRIDED ? 0 : reinterpret_cast<u64>(data) / sizeof(Bits) % kVector),
        end(begin + job.n) {}

  __device__ static i64 start_of(const Job& job, i64 number) {
    if (job.inner == job.rows) return number * job.inner_stride;  // spares a 64-bit division
    const i64 inner = job.inner;
    return number / inner * job.outer_stride + number % inner * job.inner_stride;
  }

  __device__ Position vectors() const { return ceil_div<Position>(end, kVector); }
  __device__ bool holds(Position slot) const { return slot - begin < Position(job.n); }
  __device__ i64 stride() const { return STRIDED ? job.stride : 1; }
  __device__ const Bits* address(Position index) const { return data + index * stride(); }
  __device__ Bits at(Position index) const { return *address(index); }

  __device__ Entry entry_at(Position index) const {
    return make_entry(job, key_of(job, at(index)), begin + index);
  }

  // Slots outside the row read as the worst value.
  __device__ Vector load(Position vector) const {
    if (is_whole(vector, 1)) return aligned()[vector];
    Vector loaded = {};
    // At the ends of a contiguous row this is rare, and small code matters more than fast code.
#pragma unroll(STRIDED ? kVector : 1)
    for (Position slot = vector * kVector, i = 0; i < kVector; ++slot, ++i) {
      loaded.push(holds(slot) ? at(slot - begin) : Bits(job.worst));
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
        tile[i] = vector < vectors() ? load(vector) : Vector::of(job.worst);
      }
    }
  }

  // Writes the result of rank `rank`. An index past the row's end is padding.
  __device__ void write(Position rank, Key key, Position index) const {
    const u64 place = number * job.k + rank;
    const bool real = index < Position(job.n);
    // Most values follow from their keys. NaNs that tie have lost their bits, and are read again.
    const bool clamped = sizeof(Bits) > 1 && (key == Key(job.floor) || key == Key(job.ceiling));
    job.values[place] = !real ? Bits(job.padding) : clamped ? at(index) : bits_of(job, key);
    if (job.index_bytes == 8) {
      static_cast<i64*>(job.indices)[place] = real ? i64(index) : -1;
    } else {
      static_cast<int*>(job.indices)[place] = real ? int(index) : -1;
    }
  }

  __device__ void write(Position rank, Entry entry) const {
    write(rank, key_in(job, entry), slot_in(job, entry) - begin);
  }

  // Takes a winner whose rank is not known yet: to the sort, or straight to an unsorted result.
  __device__ void keep(Position place, Entry entry) const {
    if (job.sorted) {
      job[job.winners][number * job.k + place] = entry;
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
