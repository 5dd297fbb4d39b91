// Lists the positions of each group's members side by side, in any order, so that groups in any
// order can be ranked as segments. The three steps are a launch each, after `clear.cu`.
#include "common/extent.cuh"

enum Step { kCount, kReserve, kPlace };

// Adds the lanes of each group to its count, at one atomic a group. Returns this lane's place.
__device__ Position join_group(Extent* groups, i64 group) {
  const u32 peers = __match_any_sync(kAllLanes, group), leader = __ffs(peers) - 1;
  const bool adds = lane_id() == leader && group >= 0;
  const Position before = adds ? atomicAdd(&groups[group].n, Position(__popc(peers))) : 0;
  return shuffle(before, leader) + __popc(peers & ((1u << lane_id()) - 1));
}

// Gives each group its room in the list, and has it counted afresh.
__device__ void reserve_room(const KernelParams& params, Extent* groups) {
  __shared__ Position first;
  const u64 group = thread_in_grid();
  const Position size = group < params.segment_count ? groups[group].n : 0;
  const Position before = block_exclusive_sum(size);
  Position* const reserved = &groups[params.segment_count].n;
  if (threadIdx.x == THREADS - 1) first = atomicAdd(reserved, before + size);
  __syncthreads();
  if (group < params.segment_count) groups[group] = {first + before, 0};
}

KERNEL(list_members, 1) {
  Extent* const groups = params[params.groups_found];
  if (STEP == kReserve) return reserve_room(params, groups);
  const u64 position = thread_in_grid();
  i64 group = position < params.n ? integer_at(params.segments, params.bound_bytes, position) : -1;
  if (u64(group) >= params.segment_count) group = -1;
  const Position place = join_group(groups, group);
  if (STEP == kPlace && group >= 0) params[params.members][groups[group].start + place] = position;
}
