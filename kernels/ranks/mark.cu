// Marks the entries that rank at or before each row's cut, which is in `values` and `indices`.
//
// A thread moves WIDTH neighbours at a time: along the row, or with ACROSS one from each of as many
// rows. LANES threads stand side by side in memory, and the others of a block behind them.
#include "ranks/line.cuh"

using Load = Neighbours<Bits, WIDTH>;
using Flags = Neighbours<unsigned char, WIDTH>;

constexpr int kRowThreads = ACROSS ? LANES : THREADS / LANES, kAlongThreads = THREADS / kRowThreads;
constexpr int kRows = ACROSS ? WIDTH : 1, kAlong = ACROSS ? 1 : WIDTH;  // of each load

RANK_KERNEL(mark, 1) {
  // Blocks follow each other as the memory does.
  const u32 nearer = blockIdx.x % u32(params.team), further = blockIdx.x / u32(params.team);
  const u32 group = ACROSS ? nearer : further, stretch = ACROSS ? further : nearer;
  const u32 lane = threadIdx.x % LANES, rest = threadIdx.x / LANES;
  const u64 row = (u64(group) * kRowThreads + (ACROSS ? lane : rest)) * kRows;
  const Position first =
      (Position(stretch) * LOADS * kAlongThreads + (ACROSS ? rest : lane)) * kAlong;
  if (row >= params.rows) return;

  const Line line(params, row);
  Load loaded[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const Position index = first + i * kAlongThreads * kAlong;
    if (index >= params.n) break;
    loaded[i] = *reinterpret_cast<const Load*>(line.data + index * params.stride);
  }
  Key cuts[kRows];
  Position ends[kRows];  // entries that tie with the cut are marked before this position
#pragma unroll
  for (int j = 0; j < kRows; ++j) {
    const i64 position = static_cast<const i64*>(params.indices)[row + j];
    cuts[j] = key_of(params, params.values[row + j]), ends[j] = clipped(params, position + 1);
  }

  unsigned char* const marks = line.marks();
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const Position index = first + i * kAlongThreads * kAlong;
    if (index >= params.n) break;
    Flags flags;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) {
      const Key key = key_of(params, loaded[i].of[j]), cut = cuts[ACROSS ? j : 0];
      const Position at = ACROSS ? index : index + j;
      flags.of[j] = key > cut || (key == cut && at < ends[ACROSS ? j : 0]);
      if constexpr (MASKED) {
        flags.of[j] &= line.mask[at * params.where_stride + ACROSS * j * params.where_inner_stride];
      }
    }
    *reinterpret_cast<Flags*>(marks + index * params.marks_stride) = flags;
  }
}
