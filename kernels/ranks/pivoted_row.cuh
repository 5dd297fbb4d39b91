// Finds a few ranks of a crew's row. The crew counts the keys that reach a pivot from a sorted
// sample, until few enough are left to sort.
#pragma once
#include "common/network.cuh"
#include "ranks/crew.cuh"

struct PivotedRow {
  // The crew sorts a sample of 32 keys, and in the end at most `kFew`. A longer row would often
  // need a second sample to get down to 32.
  static constexpr int kFew = LANES * ITEMS > 256 ? 64 : 32;
  using Sample = Neighbours<Key, 32 / LANES>;
  using Few = Neighbours<Key, kFew / LANES>;

  const RankParams& params;
  const Share own;
  const Key (&keys)[ITEMS];
  const u32 counted;  // of this lane's keys

  // All lanes of a warp call this together.
  __device__ Pair keys_at(u32 rank) const {
    Bound low = {Key(params.least_key), counted}, high = {~Key(0)};
    Sample sample = sorted(spread_keys());
    const u32 sums = crew_sum(counted + above_in(sample, low.key) * kField);
    low.all = sums % kField, low.drawn = sums / kField;
    bool low_ties = MASKED && !SKIPS_NAN;  // many keys seem to equal `low`

    const auto is_open = [&] { return low.all - high.all > kFew && low.key < high.key; };
    while (__any_sync(kAllLanes, is_open())) {
      if (__any_sync(kAllLanes, is_open() && low.drawn == high.drawn && !low_ties)) {
        sample = sorted(keys_within(low.key, high.key));
        high.drawn = 0, low.drawn = crew_sum(above_in(sample, low.key));
        if (low.drawn == 0) high.key = low.key;
        continue;
      }
      const bool was_open = is_open();
      const Key pivot = was_open && !low_ties ? few()[aim(rank, low, high)] : low.key + 1;
      u32 mine = 0;
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) add_if(keys[i] >= pivot, mine);
      const u32 drawn = above_in(sample, pivot) + above_in(sample, pivot - 1) * kField;
      const u32 sums = crew_sum(mine + drawn * kField), all = sums % kField;
      const u32 drawn_above = sums / kField % kField, drawn_reaching = sums / kField / kField;
      if (was_open && all > rank) low = {pivot, mine, all, drawn_above};
      if (was_open && all <= rank) high = {pivot - 1, mine, all, drawn_reaching};
      low_ties = all > rank && drawn_reaching > drawn_above + 1;
    }

    const bool is_known = low.key == high.key;
    sort_keys_from(low.key, high.key, is_known ? 0 : low.own - high.own, low.all - high.all);
    const auto key_at = [&](u32 rank) { return is_known ? low.key : few()[rank % kFew]; };
    // With positions, all that matters of the next key is whether it is the same.
    const bool is_last = rank + 1 == low.all;
    const Key next = !INDEXED && __any_sync(kAllLanes, is_last) ? best_below(low.key) : 0;
    return {key_at(rank - high.all), is_last ? next : key_at(rank + 1 - high.all)};
  }

 private:
  static constexpr u32 kField = 1 << 12;  // several counts share one sum

  // One end of the keys that hold the rank. It counts those that reach the low end or exceed the
  // high end, in this lane and in all, and the keys of the sample that exceed it.
  struct Bound {
    Key key;
    u32 own, all, drawn;
  };

  // The place of the next pivot in the sample. To aim a little towards the middle cuts off the
  // longer side more often than not.
  __device__ static u32 aim(u32 rank, const Bound& low, const Bound& high) {
    const float size = low.all - high.all, place = rank - high.all;
    const float share = __fdividef(place + (2 * place < size ? 8 : -8), size);
    const u32 choices = low.drawn - high.drawn;
    return high.drawn + smaller<u32>(share * choices, choices - 1);
  }

  // The crew's room in shared memory, by its offset in bytes.
  __device__ static Key* room_at(u32 offset) {
    __shared__ Few room[kRows * (LANES + 1)];
    return reinterpret_cast<Key*>(reinterpret_cast<char*>(room) + offset);
  }
  __device__ u32 start() const { return own.row * (LANES + 1) * sizeof(Few); }
  __device__ Key* few() const { return room_at(start()); }

  // Also leaves them in `few()`.
  template <class Some> __device__ Some sorted(Some some) const {
    sort_items<LANES>(some.of, Key(params.minus_one));
    __syncwarp();
    reinterpret_cast<Some*>(few())[own.lane] = some;
    __syncwarp();
    return some;
  }

  __device__ static u32 above_in(const Sample& some, Key bound) {
    u32 count = 0;
#pragma unroll
    for (const Key key : some.of) add_if(key > bound, count);
    return count;
  }

  // The lanes take turns among eight stretches of the row.
  __device__ Sample spread_keys() const {
    constexpr int kChoices = LANES / 4;
    Sample some;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Key key = keys[i * ITEMS / 8 + i % (ITEMS / 8)];
      if (i % kChoices == 0 || i % kChoices == own.lane % kChoices) some.of[i / kChoices] = key;
    }
    return some;
  }

  // Some of this lane's keys above `low` and up to `high`, or else zeros.
  __device__ Sample keys_within(Key low, Key high) const {
    Sample some = {};
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (high - keys[i] < high - low) some.of[i % (32 / LANES)] = keys[i];
    }
    return some;
  }

  // This lane has `mine` of `all` such keys. A crew in which no lane has any sorts what is there.
  __device__ void sort_keys_from(Key low, Key high, u32 mine, u32 all) const {
    u32 through = mine;
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
      const u32 earlier = __shfl_up_sync(kAllLanes, through, distance);
      add_if(own.lane >= distance, through, earlier);
    }
    u32 next = start() + (through - mine) * sizeof(Key);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const bool is_listed = (mine > 0) & (keys[i] - low <= high - low);
      if (is_listed) *room_at(next) = keys[i];
      add_if<u32>(is_listed, next, sizeof(Key));
    }
    __syncwarp();
    Few some = reinterpret_cast<const Few*>(few())[own.lane];
#pragma unroll
    for (int i = 0; i < kFew / LANES; ++i) {
      if (own.lane * (kFew / LANES) + i >= all) some.of[i] = 0;
    }
    sorted(some);
  }

  __device__ Key best_below(Key bound) const {
    Key best = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) best = keys[i] < bound ? larger(best, keys[i]) : best;
    return group_max<LANES>(best);
  }
};
