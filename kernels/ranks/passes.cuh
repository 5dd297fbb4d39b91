// The steps of `pick` that read the rows: a sample, the pass that counts, and the pass that lists.
#pragma once
#include "ranks/round.cuh"

// Starts the first round. Its bins cover a small sample, but for the sample's gap around zero.
__device__ inline void choose_first_bins(const Round& round) {
  const Key zero = round.own.line.key(0);
  Key ends[4] = {};  // the top, the gap's bottom, and the complements of the other two
#pragma unroll
  for (int i = 0; i < DRAWS; ++i) {
    Key key;
    const bool counts = round.source.draw(DRAWS * kCrew, i * kCrew + threadIdx.x / ROWS, key);
    const Key kept = counts ? key : 0, turned = counts ? ~key : 0;
    ends[0] = larger(ends[0], kept), ends[3] = larger(ends[3], turned);
    ends[1] = larger(ends[1], key + 1 < zero ? kept : 0);
    ends[2] = larger(ends[2], key > zero + 1 ? turned : 0);
  }
  RowState& state = round.state;
  if (round.in_crew < 4) state.drawn[round.in_crew] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (ROWS == 1) ends[i] = warp_max(ends[i]);
    if (ROWS > 1 || lane_id() == 0) atomicMax(&states[round.read].drawn[i], ends[i]);
  }
  __syncthreads();
  if (round.in_crew > 0) return;

  const Interval<Key> limits = round.own.line.limits();
  const Key top = larger(state.drawn[0], limits.low), bottom = smaller(top, ~state.drawn[3]);
  const Key gap_top = smaller(~state.drawn[2], top);
  const Key gap_bottom = smaller(larger(state.drawn[1], bottom), gap_top);
  state.binning = {{bottom, top}, {gap_bottom, gap_top}, {limits.low, limits.high}};
  const Key least = larger<Key>(round.params.least_key, limits.low);
  state.range = entries_with(round.params, least, limits.high);
  state.used = 0, state.tied = false, state.idle = round.slot >= round.rows;
}

// Calls `pass(sieve)` for the entries in `range` of the row that this thread reads.
template <class Pass> __device__ void with_sieve(const Round& round, Range range, Pass pass) {
  if (INDEXED && states[round.read].tied) return pass(Sieve<INDEXED>(round.source.line, range));
  pass(Sieve<false>(round.source.line, range));
}

// Entries outside the range go to a spare bin of each row, which is cheaper than a branch.
__device__ inline void count_into_bins(const Round& round) {
  const RowState& state = states[round.read];
  if (state.idle) return;
  const Binning<kBins> binning = state.binning;
  const auto count = [&](auto bin_of) {
    const auto judge = [&](Entry entry) {
      atomicAdd(round.bins_of(round.read) + bin_of(entry), Position(1));
      return Verdict{};
    };
    round.source.sift(round.readers, false, judge, [](Entry) {});
  };
  if (!SKIPS_NAN && round.number == 0) {
    return count([&](Entry entry) { return binning.of(key_in(entry)); });
  }
  with_sieve(round, state.range, [&](const auto sieve) {
    count([&](Entry entry) {
      return sieve.holds(entry) ? binning.of(sieve.value_of(entry)) : kBins;
    });
  });
}

// The extremes soon stop changing, and to read them is much quicker. A stale value does no harm,
// whereas a volatile one would let the lanes of a warp drift apart.
__device__ inline void note_extremes(Target& leader, Key key) {
  if (key < leader.least) atomicMin(&leader.least, key);
  if (key > leader.most) atomicMax(&leader.most, key);
}

// With `Sieves`, the first look at each entry already tests its range.
template <bool Sieves, bool Tied> __device__ void collect(const Round& round, Sieve<Tied> sieve) {
  Target* const targets = states[round.read].targets;
  const Binning<kBins> binning = states[round.read].binning;
  const auto leader_of = [&](Entry entry) {
    return kTargets == 1 ? 0 : ~round.bins_of(round.read)[binning.of(sieve.value_of(entry))];
  };
  // A bin that is too full mostly has one key, and to meet that again shows nothing new.
  Key met = 0, none_met = ~Key(0);
  const auto judge = [&](Entry entry) {
    const bool is_inside = !Sieves || sieve.holds(entry);
    const bool is_sought = kHasOnePlace || leader_of(entry) < kTargets;
    const bool is_new = Tied || ((key_in(entry) ^ met) | none_met);
    return Verdict{sieve.is_below(entry), bool(is_inside & is_sought & is_new)};
  };
  const auto follow_up = [&](Entry entry) {
    const Position leader = Sieves || sieve.holds(entry) ? leader_of(entry) : kTargets;
    const Key key = round.source.line.settled(key_in(entry));
    if (leader < kTargets && targets[leader].listed) {
      const Position at = atomicAdd(&targets[leader].cursor, Position(1));
      round.list_of(round.read)[at] = entry_of(key, ~Position(entry));
    } else if (!Tied) {
      if (leader < kTargets) note_extremes(targets[leader], key);
      met = key_in(entry), none_met = 0;
    }
  };
  const bool marking = MARKS && (targets[0].listed || targets[0].stage == kFound);
  round.source.sift(round.readers.again(), marking, judge, follow_up);
}

// Lists the bins that have a list, and finds the extreme keys of the others that hold a rank.
__device__ inline void collect_bins(const Round& round) {
  const RowState& state = states[round.read];
  if (state.idle) return;
  Range range = state.range;
  if constexpr (kHasOnePlace) {  // its bins are neighbours, so the range rules out almost all else
    const Target &first = state.targets[0], &last = state.targets[round.targets - 1];
    if (first.stage == kSought) range.high = first.range.high;
    if (last.stage == kSought) range.low = last.range.low;
  } else if (round.number == 0) {
    return collect<false>(round, Sieve<false>(round.source.line, range));
  }
  with_sieve(round, range, [&](const auto sieve) { collect<true>(round, sieve); });
}
