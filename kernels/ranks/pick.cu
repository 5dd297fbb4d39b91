// Finds the entries at given ranks of each row. All ranks share two passes: one counts the entries
// into bins, and one lists those of the bins that hold a rank. A bin that is too full to list gets
// another round of passes, over its keys or, if they all tie, over their positions. For one place
// the pass that finds them to tie also counts the positions, and the last reads only a stretch.
//
// A block takes ROWS neighbouring rows. In a pass its threads take turns among the rows, which
// suits rows that lie side by side. Between passes each row has a *crew* of whole warps.
// With TEAMED, several blocks share the passes, and leave the lists to a RESUMED launch.
// With MARKS the result is the mask of the only rank: the pass that lists a bin also marks the
// better ones, and the list then marks its own entries.
#include "ranks/passes.cuh"
#include "ranks/selection.cuh"
#include "ranks/sharing.cuh"

// Notes how many entries come before each thread's bins, and returns how many there are in all.
__device__ inline Position add_up_bins(const Round& round) {
  const OwnBins counts = round.own_bins();
  Position sum = 0;
#pragma unroll
  for (const Position count : counts.of) sum += count;
  const Position through = warp_inclusive_sum(sum);
  Position before = through - sum, total = shuffle(through, kWarp - 1);
  if constexpr (kCrewWarps > 1) {
    if (lane_id() == 0) round.state.totals[round.in_crew / kWarp] = total;
    __syncthreads();
    const Position theirs = lane_id() < kCrewWarps ? round.state.totals[lane_id()] : 0;
    before += warp_sum(lane_id() < round.in_crew / kWarp ? theirs : Position(0));
    total = warp_sum(theirs);
  }
  round.state.starts[round.in_crew] = before;
  kCrewWarps > 1 ? __syncthreads() : __syncwarp();
  return total;
}

__device__ inline void start_targets(const Round& round, Position total) {
  const Source& own = round.own;
  if (!RESUMED && !MARKS && round.writes && round.in_crew == 0) {
    round.params.counts[round.slot] = own.is_listed() ? own.count : total;
  }
  round.for_each_target([&](int t, Target& target) {
    target.rank = own.rank(t, total), target.stage = total ? kSought : kFound;
    if (!MARKS && total == 0 && round.writes) own.line.pad(t);
    if (TEAMED && round.writes) round.params.parts[round.slot * round.targets + t].size = 0;
  });
  __syncwarp();  // the compiler may have a lane load the stage of a target that is not its own
}

// Narrows the target to its bin.
__device__ inline void find_bin(const Round& round, Target& target) {
  const RowState& state = round.state;
  u32 owner = 0;
#pragma unroll
  for (u32 step = kCrew / 2; step; step /= 2) {
    if (state.starts[owner + step] <= target.rank) owner += step;
  }
  const OwnBins counts = reinterpret_cast<const OwnBins*>(round.bins_of(round.crew))[owner];
  Position rank = target.rank - state.starts[owner], size = 0;
  u32 bin = owner * BINS_PER_THREAD;
#pragma unroll
  for (const Position count : counts.of) {
    if (size == 0 && rank < count) size = count;
    if (size == 0) rank -= count, ++bin;
  }
  target.bin = bin, target.size = size, target.rank = rank;

  const auto [low, high] = state.binning.values_of(bin);
  const Key key = key_in(state.range.low);
  const Range range = INDEXED && state.tied ? Range{entry_of(key, ~low), entry_of(key, ~high)}
                                            : entries_with(round.params, low, high);
  target.range = overlap(range, state.range);
}

// A bin that holds a rank then has the complement of its leader's number, which no count reaches.
__device__ inline void find_bins(const Round& round) {
  round.for_each_target([&](int, Target& target) {
    if (target.stage == kSought) find_bin(round, target);
  });
  __syncwarp();
  round.for_each_target([&](int t, Target& target) {
    if (target.stage == kSought) atomicMax(round.bins_of(round.crew) + target.bin, ~Position(t));
  });
  __syncwarp();
}

// Every block of a team must come to the same shares, so they follow the order of the targets.
// Says whether any target of this thread is left without a list.
__device__ inline bool share_out_list(const Round& round) {
  const Position room = round.params.list_room, longest = kHasOnePlace ? room : room / 2;
  Position asked = TEAMED ? round.state.used : 0;
  bool collects = false, is_left = false;
#pragma unroll 1
  for (int first = 0; first < round.targets; first += kWarp) {
    const int t = first + round.in_crew;
    Target& target = round.state.targets[smaller(t, round.targets - 1)];
    const bool is_sought = t < round.targets && target.stage == kSought;
    const u32 leader = is_sought ? ~round.bins_of(round.crew)[target.bin] : kTargets;
    const bool leads = is_sought && leader == t, knows_key = leads && has_one_key(target.range);
    const bool asks = leads && (INDEXED || !knows_key) && target.size <= longest;
    const Position need = asks ? target.size : 0;
    const Position end = asked + (kTargets == 1 ? need : warp_inclusive_sum(need));
    if (kTargets > kWarp) asked = shuffle(end, kWarp - 1);
    if (t >= round.targets) break;

    target.leader = leader, target.listed = asks && end <= room;
    target.start = target.cursor = end - need;
    if (TEAMED && target.listed) target.cursor += round.bins_of(ROWS + round.crew)[target.bin];
    target.least = knows_key ? key_in(target.range.low) : ~Key(0);
    target.most = knows_key ? target.least : 0;
    const bool has_more_to_learn = !knows_key || (kCountsTies && !round.state.tied);
    collects |= leads ? target.listed || has_more_to_learn : MARKS;  // an empty row has marks too
    is_left |= leads ? !target.listed : target.stage == kWaiting;
  }
  if (!__any_sync(kAllLanes, collects) && round.in_crew == 0) round.state.idle = true;
  return is_left;
}

// Readies a crowded row for counting its ties, and says whether this is one.
__device__ inline bool prepare_for_ties(const Round& round) {
  const bool is_crowded = round.state.is_crowded(round.targets);
  if (is_crowded) round.own_bins() = {};
  if (MARKS && is_crowded && round.in_crew == 0) {
    const Target& target = round.state.targets[0];
    round.state.guess = __fdividef(target.rank, target.size) * round.params.n;
  }
  __syncthreads();
  return is_crowded;
}

// A warp takes each place, and leaves the entry of each listed target at the low end of its range.
__device__ inline void select_in_lists(const Round& round) {
  Target* const targets = round.state.targets;
  const int each = kTargets == 1 ? 1 : round.params.per_place;
#pragma unroll 1
  for (int place = round.in_crew / kWarp; place * each < round.targets; place += kCrewWarps) {
#pragma unroll 1
    for (int t = place * each, end = t + each; t < end;) {
      const u32 leader = targets[t].leader;
      if (leader == kTargets || !targets[leader].listed) {
        ++t;
        continue;
      }
      const WarpSelection list(round.list_of(round.crew) + targets[leader].start, targets[t].size);
#pragma unroll 1
      for (; t < end && targets[t].leader == leader; ++t) {
        const Entry found = list.at(targets[t].rank);
        if (lane_id() == 0) targets[t].range.low = found;
      }
    }
  }
}

// Writes the target's entry, or leaves it to a later launch, or has it wait for another round.
__device__ inline void settle_target(const Round& round, int t, Target& target) {
  const RankParams& params = round.params;
  const Target& leader = round.state.targets[target.leader];
  target.stage = kFound;
  if (!leader.listed) {
    target.range = overlap(target.range, entries_with(params, leader.least, leader.most));
    if (target.range.low < target.range.high) target.stage = kWaiting;
  } else if constexpr (TEAMED) {
    atomicMax(&round.state.used, leader.start + target.size);
    const Part part = {round.slot * params.list_room + leader.start, target.size, target.rank};
    if (round.writes) params.parts[round.slot * round.targets + t] = part;
    return;
  }
  if (!MARKS && round.writes && target.stage == kFound) round.own.write(t, target.range.low);
}

// Says whether any target of this thread needs another round.
__device__ inline bool settle_targets(const Round& round) {
  bool waits = false;
  round.for_each_target([&](int t, Target& target) {
    if (target.stage == kSought) settle_target(round, t, target);
    waits |= target.stage == kWaiting;
  });
  return waits;
}

__device__ inline void mark_list(const Round& round) {
  const Target& target = round.state.targets[0];
  if (!target.listed) return;
#pragma unroll 1
  for (Position i = round.in_crew; i < target.size; i += kCrew) {
    const Entry entry = round.list_of(round.crew)[i];
    round.own.line.mark(entry, entry >= target.range.low);
  }
}

// The next round takes the range of the first target that waits, for all the targets in it.
__device__ inline void choose_next_bins(const Round& round, bool counted) {
  RowState& state = round.state;
  state.idle = true, state.counted = counted;
#pragma unroll 1
  for (int t = 0; t < round.targets; ++t) {
    Target& target = state.targets[t];
    if (target.stage != kWaiting) continue;
    if (state.idle) state.idle = false, state.range = target.range;
    if (target.range.low == state.range.low) target.stage = kSought;
  }
  const auto [low, high] = state.range;
  state.tied = INDEXED && has_one_key(state.range);
  const Values values = state.tied ? Values{Position(low), Position(high)}
                                   : Values{key_in(low), key_in(high)};
  state.binning = Binning<kBins>(values);
}

__device__ inline void pick_in_group(Round round) {
  if (RESUMED && round.own.size == 0) return;
  const bool has_targets = round.in_crew < kWarp;
  round.own_bins() = {};
  choose_first_bins(round);
  for (;; ++round.number) {
    __syncthreads();
    count_into_bins(round);
    __syncthreads();
    if constexpr (TEAMED) share_counts(round);
    const Position total = add_up_bins(round);
    if (has_targets && round.number == 0) start_targets(round, total);
    if (has_targets) find_bins(round);
    const bool lacks_lists = __syncthreads_or(has_targets && share_out_list(round));
    const bool counts_ties = kCountsTies && lacks_lists && prepare_for_ties(round);
    collect_bins(round, lacks_lists);
    __syncthreads();
    if constexpr (!TEAMED) select_in_lists(round);
    if (TEAMED && lacks_lists) share_extremes(round);
    __syncthreads();
    const bool goes_on = __syncthreads_or(has_targets && settle_targets(round));
    if constexpr (MARKS && !TEAMED) mark_list(round);
    if (!goes_on) return;
    const bool counted = counts_ties && has_one_key(round.state.targets[0].range);
    if (!counted) round.own_bins() = {};
    if (round.in_crew == 0) choose_next_bins(round, counted);
  }
}

RANK_KERNEL(pick, BLOCKS) {
  const u32 team = TEAMED ? params.team : 1, step = gridDim.x / team;
  const u64 groups = ceil_div<u64>(params.rows * (RESUMED ? params.length : 1), ROWS);
  for (u64 group = blockIdx.x / team; group < groups; group += step) {
    pick_in_group({params, group, blockIdx.x % team, team});
    if (group + step < groups) __syncthreads();
  }
}
