// Draws a sample of each row or list, and keeps the best entry of each group of draws.
//
// There is one draw in each of many equal strata. Groups take their strata in laps, and a hash
// shuffles each lap, so that neither a period nor a smooth peak in the data favours some groups.
// All rows draw the same positions, so ACROSS neighbouring columns share their reads.
#include "common/columns.cuh"
#include "sorting/lists.cuh"

constexpr int kOwned = 4;  // groups in a thread, which divides their number
constexpr int kAlong = THREADS / ACROSS;

__device__ inline u32 scrambled(u32 x) {
  x = (x ^ x >> 15) * 0x9E3779B1u;
  x = (x ^ x >> 13) * 0x85EBCA77u;
  return x ^ x >> 16;
}

// The place of a group's draw in one lap.
__device__ inline Position place_of(const KernelParams& params, Position length, u32 group,
                                    u32 lap) {
  const u32 groups = params.groups;  // a power of two, unless there is only one lap
  const u32 stratum = lap ? lap * groups + shuffled(group, groups, scrambled(lap)) : group;
  const u64 start = stratum * params.stratum_share;
  const Position first = __umul64hi(start, length);
  const Position end = __umul64hi(start + params.stratum_share, length);
  return first + __umulhi(scrambled(~stratum), end - first);
}

KERNEL(draw, 1) {
  join_chain();
  clear_counters(params);
  const ColumnTile tile(params);
  const u64 number = tile.first_row + threadIdx.x % ACROSS;
  const u32 groups = params.groups, first = (tile.slab * kAlong + threadIdx.x / ACROSS) * kOwned;
  if (number >= params.rows || first >= groups) return;

  const Row row(params, number);
  const Unsorted source = Unsorted::source_of(row);
  Entry best[kOwned] = {};
#pragma unroll 2
  for (u32 lap = 0; lap < params.group_size; ++lap) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      const Position place = place_of(params, source.length, first + i, lap);
      best[i] = larger(best[i], FROM_ROW ? row.entry_at(place) : source.list[place]);
    }
  }
  struct alignas(16) Sector { Entry of[kOwned]; };
  Entry* const sample = params[params.samples] + number * groups;
  *reinterpret_cast<Sector*>(sample + first) = {best[0], best[1], best[2], best[3]};
}
