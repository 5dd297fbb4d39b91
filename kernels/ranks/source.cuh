// The entries among which `pick` selects, and the ranks that it looks for among them.
//
// With FILTERED they are what `filter` has listed, unless the sample misled it. With RESUMED they
// are the part in which a team has left one rank. Otherwise they are the row's own.
#pragma once
#include "ranks/line.cuh"

struct Source {
  const RankParams& params;
  const u64 number;
  const Line line;
  const Entry* list = nullptr;
  Position size, better = 0;
  i64 count = -1;  // of the whole row, if it is known

  __device__ Source(const RankParams& params, u64 number)
      : params(params),
        number(number),
        line(params, RESUMED ? number / params.length : number),
        size(params.n) {
    if constexpr (RESUMED) {
      list = params.lists + params.parts[number].start, size = params.parts[number].size;
    } else if constexpr (FILTERED) {
      const Filtered& found = params.filtered[number];
      const u64 between = found.high_ties + found.listed + found.low_ties;
      if (Filtered::kEnds + found.listed > params.bracket_room) return;
      if (params.rank(0, found.count) < found.reached - between) return;
      if (params.rank(params.length - 1, found.count) >= found.reached) return;
      list = params.bracketed + number * params.bracket_room;
      size = Filtered::kEnds + found.listed, count = found.count;
      better = found.reached - between + found.high_ties;
    }
  }

  __device__ bool is_listed() const { return RESUMED || (FILTERED && list); }

  // `total` is the number of entries in this source.
  __device__ Position rank(int target, Position total) const {
    if constexpr (RESUMED) return params.parts[number].rank;
    if (!is_listed()) return params.rank(target, total);
    // A rank among the ties that were only counted goes to the end that stands for them.
    const Position rank = params.rank(target, count) + Filtered::kEnds / 2;
    return smaller(larger(rank, better) - better, total - 1);
  }

  __device__ void write(int target, Entry entry) const {
    line.write(RESUMED ? number % params.length : target, entry);
  }

  // Says whether the draw has found a key.
  __device__ bool draw(u32 draws, u32 which, Key& key) const {
    const Position index = drawn_index(size, draws, which);
    if (is_listed()) return key = key_in(list[index]), true;
    key = line.key_at(index);
    return params.is_counted(key) && line.allows(index);
  }

  // As `Line::sift`, but both functions take entries, also those of the row that are too low to
  // count. Of the filter's list, only those marks are written that differ from the filter's.
  template <class Judge, class FollowUp>
  __device__ void sift(Readers readers, bool marking, Judge judge, FollowUp follow_up) const {
    // Lanes that have followed up would otherwise run on without waiting for the rest.
    const auto rejoin = [] { ROWS == 1 ? __syncwarp() : void(); };
    if (is_listed()) {
      const Entry guess = FILTERED ? params.filtered[number].guess() : 0;
      const auto use = [&](Entry entry, Position, auto note) {
        const auto [is_marked, follows_up] = judge(entry);
        if (marking && (RESUMED || is_marked != entry > guess)) line.mark(entry, is_marked);
        note(entry, follows_up);
      };
      readers.in_batches<Entry, 32 / sizeof(Entry), 1>(
          size, [&](Position i, bool) { return list[i]; }, use,
          [&](Entry entry, Position) { follow_up(entry); }, rejoin);
    } else if constexpr (!RESUMED) {
      line.sift<LOADS>(
          readers, marking, [&](Key key, Position index) { return judge(entry_of(key, index)); },
          [&](Key key, Position index) { follow_up(entry_of(key, index)); }, rejoin);
    }
  }
};
