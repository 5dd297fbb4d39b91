// How a block writes the winners of ROWS neighbouring rows, which it has in shared memory.
//
// With INTERLEAVED the result is laid out like columns: `params.interleaved` rows take turns in it.
#pragma once
#include "common/row.cuh"

struct alignas(2 * sizeof(Key)) Winner {
  Key key;
  u32 index;
};

// Divides small numbers by `divisor` with one multiplication.
struct Divider {
  u32 factor;
  __device__ Divider(u32 divisor) : factor((1u << 31) / divisor + 1) {}
  __device__ u32 operator()(u32 x) const { return __umulhi(2 * x, factor); }
};

// Writes `count` winners of each row, for the ranks from `rank` on, with lanes along the result.
// Those of one row lie `pitch` before those of the next.
__device__ inline void write_winners(const KernelParams& params, u64 first_row, u32 rank, u32 count,
                                     const Winner* winners, u32 pitch) {
  const u32 rows = smaller<u64>(params.rows - first_row, ROWS), k = params.k;
  const auto write = [&](const Output& output, u64 place, u32 across, u32 along) {
    const Winner winner = winners[across * pitch + along];
    Bits bits = bits_of(params, winner.key);
    if (!tells_its_value(params, winner.key)) {
      bits = Row(params, first_row + across).at(winner.index);
    }
    output.store(place, bits, winner.index);
  };
  if constexpr (INTERLEAVED) {
    const u32 across = threadIdx.x % ROWS, row = first_row + across, step = params.interleaved;
    const Output output(params, (u64(row / step) * k + rank) * step + row % step);
#pragma unroll 2
    for (u32 along = threadIdx.x / ROWS; along < count && across < rows; along += THREADS / ROWS) {
      write(output, u64(along) * step, across, along);
    }
  } else {
    const Output output(params, first_row * k + rank);
    const Divider by_count(count);
#pragma unroll 2
    for (u32 i = threadIdx.x; i < rows * count; i += THREADS) {
      const u32 across = by_count(i), along = i - across * count;
      write(output, across * k + along, across, along);
    }
  }
}
