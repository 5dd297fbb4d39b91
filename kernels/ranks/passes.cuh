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
  state.used = 0, state.tied = state.counted = false, state.idle = round.slot >= round.rows;
}

// Entries outside the range go to a spare bin of each row, which is cheaper than a branch.
__device__ inline void count_into_bins(const Round& round) {
  const RowState& state = states[round.read];
  if (state.idle || (kCountsTies && state.counted)) return;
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
  const auto count_in = [&](const auto sieve) {
    count([&](Entry entry) {
      return sieve.holds(entry) ? binning.of(sieve.value_of(entry)) : kBins;
    });
  };
  if (INDEXED && state.tied) return count_in(Sieve<INDEXED>(round.source.line, state.range));
  count_in(Sieve<false>(round.source.line, state.range));
}

// The extremes soon stop changing, and to read them is much quicker. A stale value does no harm,
// whereas a volatile one would let the lanes of a warp drift apart.
__device__ inline void note_extremes(Target& leader, Key key) {
  if (key < leader.least) atomicMin(&leader.least, key);
  if (key > leader.most) atomicMax(&leader.most, key);
}

// What a thread learns in the one bin of a crowded row. That mostly has one key. So where positions
// are wanted, this counts the bin's entries by position, as the next round would, and marks them as
// if they were spread evenly.
struct Crowd {
  const Round& round;
  const bool exists;
  const Position guess = MARKS && exists ? states[round.read].guess : 0;
  // That of the bins which `choose_next_bins` will make. They start at the row's first position and
  // have no gap, so a bin is just a shifted position.
  const int shift =
      Binning<kBins>({Value(~Position(round.params.n - 1)), Value(kLastPosition)}).shift;
  Key least = ~Key(0), most = 0;

  // Says whether to mark the entry.
  __device__ bool meet(Entry entry, bool is_inside) {
    const Position index = ~Position(entry);
    is_inside &= exists;
    if (is_inside) least = smaller(least, key_in(entry)), most = larger(most, key_in(entry));
    const u32 bin = is_inside ? index >> shift : kBins;
    if (INDEXED) atomicAdd(round.bins_of(round.read) + bin, Position(1));
    return is_inside & (index < guess);
  }

  __device__ void note_keys() const {
    if (least > most) return;
    note_extremes(states[round.read].targets[0], round.source.line.settled(least));
    note_extremes(states[round.read].targets[0], round.source.line.settled(most));
  }
};

// With `Sieves`, the first look at each entry already tests its range. With `Crowds`, some row of
// the block may be crowded, and if it has only one row, that is.
template <bool Sieves, bool Crowds, bool Tied>
__device__ void collect(const Round& round, Sieve<Tied> sieve, Readers readers) {
  RowState& state = states[round.read];
  Target* const targets = state.targets;
  const Binning<kBins> binning = state.binning;
  const auto leader_of = [&](Entry entry) {
    return kTargets == 1 ? 0 : ~round.bins_of(round.read)[binning.of(sieve.value_of(entry))];
  };
  Crowd crowd{round, Crowds && (ROWS == 1 || state.is_crowded(round.targets))};
  // A bin that is too full mostly has one key, and to meet that again shows nothing new.
  Key met = 0, none_met = ~Key(0);
  const auto judge = [&](Entry entry) {
    const bool is_inside = !Sieves || sieve.holds(entry);
    const bool is_sought = !crowd.exists && (kHasOnePlace || leader_of(entry) < kTargets);
    const bool is_new = Tied || ((key_in(entry) ^ met) | none_met);
    const bool is_marked = sieve.is_below(entry) | (Crowds && crowd.meet(entry, is_inside));
    return Verdict{is_marked, bool(is_inside & is_sought & is_new)};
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
  const bool guesses = crowd.exists && !round.source.is_listed();
  const bool marking = MARKS && (targets[0].listed || targets[0].stage == kFound || guesses);
  round.source.sift(readers, marking, judge, follow_up);
  crowd.note_keys();
}

// The readers of those positions in a range of ties, and of the marks that were guessed wrongly.
__device__ inline Readers readers_of_ties(const Round& round, Range range) {
  if (round.source.is_listed()) return round.readers;
  const Position first = ~Position(range.high), last = ~Position(range.low);
  const Position guess = MARKS ? states[round.read].guess : first;
  return round.readers.within(smaller(first, guess), larger(last, guess));
}

// Lists the bins that have a list, and finds the extreme keys of the others that hold a rank.
__device__ inline void collect_bins(const Round& round, bool lacks_lists) {
  const RowState& state = states[round.read];
  if (state.idle) return;
  const Line& line = round.source.line;
  const Readers readers = round.readers.again();
  Range range = state.range;
  if constexpr (kHasOnePlace) {  // its bins are neighbours, so the range rules out almost all else
    const Target &first = state.targets[0], &last = state.targets[round.targets - 1];
    if (first.stage == kSought) range.high = first.range.high;
    if (last.stage == kSought) range.low = last.range.low;
  } else if (round.number == 0) {
    return collect<false, false>(round, Sieve<false>(line, range), readers);
  }
  if (INDEXED && state.tied) {
    collect<true, false>(round, Sieve<INDEXED>(line, range), readers_of_ties(round, range));
  } else if (kHasOnePlace && lacks_lists && (ROWS > 1 || state.is_crowded(round.targets))) {
    collect<true, kHasOnePlace>(round, Sieve<false>(line, range), readers);
  } else {
    collect<true, false>(round, Sieve<false>(line, range), readers);
  }
}
