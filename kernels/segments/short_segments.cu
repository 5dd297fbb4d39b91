// A k of up to 32 in segments of any lengths: a warp takes one, and lane r keeps its entry of rank
// r. The few segments that would hold a warp up for long are queued for `long_segments.cu`.
#include "common/row.cuh"
#include "segments/pieces.cuh"

constexpr int kLoads = 4;
constexpr int kManyToInsert = 10;  // sorting a warp's worth and merging it takes as long

// Of this lane's entry and that at `distance`, the better one goes to the lower lane.
__device__ inline Entry exchange(Entry mine, int distance, int highest_bit) {
  const Entry other = shuffle_xor(mine, distance);
  return (other > mine) == !(lane_id() & highest_bit) ? other : mine;
}

// Sorts each group of `2 * distance` lanes, whose entries rise and then fall, or the reverse.
template <int Distance> __device__ Entry sort_bitonic(Entry mine) {
#pragma unroll
  for (int distance = Distance; distance > 0; distance /= 2) {
    mine = exchange(mine, distance, distance);
  }
  return mine;
}

template <int Lanes> __device__ Entry sort_lanes(Entry mine) {
  if constexpr (Lanes > 2) mine = sort_lanes<Lanes / 2>(mine);
  return sort_bitonic<Lanes / 4>(exchange(mine, Lanes - 1, Lanes / 2));
}

// The best k of the sorted `best` and of one `rival` in each lane.
__device__ inline Entry challenge(Entry best, Entry rival, int k) {
  u32 lanes = __ballot_sync(kAllLanes, rival > shuffle(best, k - 1));
  if (__popc(lanes) > kManyToInsert) {
    return sort_bitonic<kWarp / 2>(larger(best, shuffle_xor(sort_lanes<kWarp>(rival), kWarp - 1)));
  }
  for (; lanes; lanes &= lanes - 1) {
    const Entry entering = shuffle(rival, __ffs(lanes) - 1), above = shuffle(best, lane_id() - 1);
    if (entering > best) best = lane_id() > 0 && entering > above ? above : entering;
  }
  return best;
}

__device__ inline Entry best_of(const Row& row) {
  Entry best = 0;
#pragma unroll 1
  for (Position first = 0; first < row.n; first += kLoads * kWarp) {
    Entry rivals[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const Position mine = first + i * kWarp + lane_id();
      rivals[i] = mine < row.n ? row.entry_at(mine) : 0;
    }
    if (first == 0) best = sort_lanes<kWarp>(rivals[0]);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if ((i || first) && first + i * kWarp < row.n) {
        best = challenge(best, rivals[i], row.params.k);
      }
    }
  }
  return best;
}

KERNEL(short_segments, BLOCKS) {
  // A warp takes several segments in turn, whose extents its lanes look up all at once.
  const u64 first = thread_in_grid() / kWarp * params.run;
  if (first >= params.rows) return;
  const int count = smaller(params.run, params.rows - first);
  u64 my_number = first + smaller(lane_id(), count - 1);
  if constexpr (STRIDED) {  // neighbouring addresses are then in the same segment of other rows
    const u64 rows = params.rows / params.segment_count;
    my_number = my_number % rows * params.segment_count + my_number / rows;
  }
  const Extent mine = extent_of(params, my_number);
  const bool is_long = mine.n > params.short_length;
  if (is_long && lane_id() < count) enqueue(params, my_number, mine.n);

#pragma unroll 1
  for (int turn = 0; turn < count; ++turn) {
    const Extent extent{shuffle(mine.start, turn), shuffle(mine.n, turn)};
    if (extent.n > params.short_length) continue;
    const Row row(params, STRIDED ? shuffle(my_number, turn) : first + turn, extent);
    const Entry best = best_of(row);
    if (lane_id() < params.k) row.write(lane_id(), best ? best : row.padding(0));
  }
}
