// How the blocks of a team in `pick` share what their passes have found.
#pragma once
#include "ranks/round.cuh"

// A round has two barriers, unless it is the last. Several blocks need a cooperative launch.
__device__ inline void wait_for_team(const Round& round, u32 barrier) {
  __syncthreads();
  if (threadIdx.x == 0) {
    Position* const arrivals = round.params.arrivals + round.group;
    const Position due = (2 * round.number + barrier) * round.team;
    __threadfence();
    atomicAdd(arrivals, Position(1));
    while (*static_cast<volatile Position*>(arrivals) < due) __nanosleep(20);
    __threadfence();
  }
  __syncthreads();
}

// Two sets of sums take turns, so that one can be cleared while the other is in use.
__device__ inline Position* team_sum(const Round& round, int own_bin) {
  const u64 set = 2 * round.group + round.number % 2;
  return round.params.sums + (set * BINS_PER_THREAD + own_bin) * THREADS + threadIdx.x;
}

// Also notes how many entries of each bin other blocks will list before this one's.
__device__ inline void share_counts(const Round& round) {
  OwnBins counts = round.own_bins(), earlier;
#pragma unroll
  for (int i = 0; i < BINS_PER_THREAD; ++i) {
    earlier.of[i] = counts.of[i] ? atomicAdd(team_sum(round, i), counts.of[i]) : 0;
  }
  round.own_bins(1) = earlier;
  wait_for_team(round, 1);
#pragma unroll
  for (int i = 0; i < BINS_PER_THREAD; ++i) counts.of[i] = __ldcg(team_sum(round, i));
  round.own_bins() = counts;
}

__device__ inline void share_extremes(const Round& round) {
  const auto extremes_of = [&](int t, u32 member) {
    return round.params.extremes + 2 * ((round.slot * round.targets + t) * round.team + member);
  };
  for (int t = round.in_crew; t < round.targets; t += kCrew) {
    extremes_of(t, round.member)[0] = round.state.targets[t].least;
    extremes_of(t, round.member)[1] = round.state.targets[t].most;
  }
  wait_for_team(round, 2);
  for (int i = round.member; i < BINS_PER_THREAD; i += round.team) *team_sum(round, i) = 0;
  for (int t = round.in_crew / kWarp; t < round.targets; t += kCrewWarps) {
    Target& target = round.state.targets[t];
    if (target.stage != kSought || target.listed || target.leader != t) continue;
    Key least = ~Key(0), most = 0;
    for (u32 member = lane_id(); member < round.team; member += kWarp) {
      least = smaller(least, __ldcg(extremes_of(t, member)));
      most = larger(most, __ldcg(extremes_of(t, member) + 1));
    }
    least = warp_min(least), most = warp_max(most);
    if (lane_id() == 0) target.least = least, target.most = most;
  }
}
