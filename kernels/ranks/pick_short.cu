// Finds the entries at given ranks of rows that a warp holds in its registers, ITEMS in each lane.
//
// The warp counts the keys that reach a pivot from a sorted sample, until a warp's worth are left
// to sort. For many ranks it rather SORTS the whole row. With ACROSS the rows lie side by side, and
// a block turns them in shared memory. With MARKS it also writes the mask of its only rank.
#include "ranks/network.cuh"

using ItemFlags = Unsigned<ITEMS <= 32 ? 4 : 8>::Type;  // a bit for each item of a lane
constexpr int kPitch = ITEMS * kWarp + kWarp / kWarps;  // keeps a warp's stores in all banks

// The keys of a rank and of the next one. `better` keys are greater than the first.
struct Pair { Key first, second; u32 better; };

// Item `i` of a lane is at the position `i * kWarp + lane`. What does not compete has the key 0.
struct HeldRow {
  Key keys[ITEMS];

  __device__ u32 reaching(Key bound) const {
    u32 count = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) count_if_reaches(count, keys[i], bound);
    return count;
  }

  // Some key of this lane from `low` to `high`, or else 0.
  __device__ Key any_within(Key low, Key high) const {
    Key found = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) found = keys[i] - low <= high - low ? keys[i] : found;
    return found;
  }

  __device__ Key best_below(Key bound) const {
    Key best = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) best = keys[i] < bound ? larger(best, keys[i]) : best;
    return warp_max(best);
  }

  // `to_low` keys of this lane and `reach` of the row are at least `low`. All others count as 0.
  __device__ Pair find(u32 rank, Key low, u32 to_low, u32 reach, Key sample, Key* list) const {
    if (rank >= reach) return {0, 0, reach};
    Key high = ~Key(0);
    u32 over_high = 0, above = 0;
    while (reach - above > kWarp && low < high) {
      u32 inside = __ballot_sync(kAllLanes, low < sample && sample <= high);
      if (!inside) {
        sample = any_within(low + 1, high);
        if (!__any_sync(kAllLanes, sample)) high = low;
        if (low < high) sample = warp_sorted(sample);
        continue;
      }
      // Aiming a little towards the middle cuts off the longer side more often than not.
      const float size = reach - above, place = rank - above;
      const float share = __fdividef(place + (2 * place < size ? 8 : -8), size);
      const int count = __popc(inside), step = smaller<int>(share * count, count - 1);
      const Key pivot = shuffle(sample, __ffs(inside) - 1 + step);
      const u32 mine = reaching(pivot), all = warp_sum(mine);
      if (all > rank) {
        low = pivot, to_low = mine, reach = all;
      } else {
        high = pivot - 1, over_high = mine, above = all;
      }
    }

    Pair pair = {low, low, above};
    if (low < high) {
      const u32 mine = to_low - over_high;
      Key* next = list + (warp_inclusive_sum(mine) - mine);
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        if (keys[i] - low <= high - low) *next++ = keys[i];
      }
      __syncwarp();
      const Key sorted = warp_sorted(lane_id() < reach - above ? list[lane_id()] : 0);
      __syncwarp();
      pair.first = shuffle(sorted, rank - above);
      pair.second = shuffle(sorted, (rank + 1 - above) % kWarp);
      if (INDEXED) pair.better += __popc(__ballot_sync(kAllLanes, sorted > pair.first));
    }
    if (!INDEXED && rank + 1 == reach) pair.second = best_below(low);
    return pair;
  }

  // The position of the competing entry with `key` that has so many `earlier` ones.
  __device__ Position position_of(Key key, u32 earlier, ItemFlags competing) const {
    ItemFlags equal = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) equal |= ItemFlags(keys[i] == key) << i;
    equal &= competing;
    for (ItemFlags items = warp_or(equal); items; items &= items - 1) {
      const int i = bit_width(items & -items) - 1;
      u32 lanes = __ballot_sync(kAllLanes, equal >> i & 1);
      if (earlier < __popc(lanes)) {
        for (; earlier; --earlier) lanes &= lanes - 1;
        return i * kWarp + __ffs(lanes) - 1;
      }
      earlier -= __popc(lanes);
    }
    return 0;
  }

  // `marks` is at this lane's first item.
  __device__ void mark(unsigned char* marks, u32 n, Key cut, u32 position) const {
    const int last = int(position) - lane_id();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (i >= WHOLE && i * kWarp + lane_id() >= n) break;
      marks[i * kWarp] = i * kWarp <= last ? keys[i] >= cut : keys[i] > cut;
    }
  }
};

// Reads the positions `first + i * kWarp`. The host has chosen ITEMS so that WHOLE always exist.
__device__ inline void read_keys(const Line& line, u32 first, Key (&keys)[ITEMS]) {
  const i64 step = kWarp * (STRIDED ? line.params.stride : 1);
  const Bits* const address = line.data + first * (step / kWarp);
  const u32 n = line.params.n;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) keys[i] = i < WHOLE || first + i * kWarp < n ? address[i * step] : 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const bool competes = (i < WHOLE || first + i * kWarp < n) && line.allows(first + i * kWarp);
    keys[i] = competes ? line.key(keys[i] << kSpareBits) : 0;
  }
}

RANK_KERNEL(pick_short, BLOCKS) {
  __shared__ Key lists[kWarps][kWarp];
  const u64 first_row = u64(blockIdx.x) * kWarps, last_row = params.rows - 1;
  const Line line(params, smaller(first_row + warp_id(), last_row));
  const u32 n = params.n, drawn = drawn_index(n, kWarp, lane_id());
  Key* const tile = dynamic_shared<Key>();
  HeldRow row;
  Key sample;
  if constexpr (ACROSS) {
    const u32 column = threadIdx.x % kWarps, first = threadIdx.x / kWarps;
    read_keys(Line(params, smaller(first_row + column, last_row)), first, row.keys);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) tile[column * kPitch + first + i * kWarp] = row.keys[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) row.keys[i] = tile[warp_id() * kPitch + lane_id() + i * kWarp];
    sample = tile[warp_id() * kPitch + drawn];
  } else {
    sample = line.allows(drawn) ? line.key_at(drawn) : 0;
    read_keys(line, lane_id(), row.keys);
  }
  if (first_row + warp_id() > last_row) return;

  const Key low = SKIPS_NAN ? params.least_key : 1;
  const u32 to_low = row.reaching(low), reach = warp_sum(to_low);
  ItemFlags competing = ~ItemFlags(0);  // positions past the row come after all ties anyway
  u32 count = SKIPS_NAN ? reach : n;
  if constexpr (MASKED && !SKIPS_NAN) {
    competing = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u32 index = i * kWarp + lane_id();
      competing |= ItemFlags(index < n && line.allows(index)) << i;
    }
    count = warp_sum(__popc(competing) + __popc(u64(competing) >> 32));
  }
  if (lane_id() == 0) params.counts[line.number] = count;
#if SORTS
  Key* const sorted = tile + warp_id() * kPitch;
  sort_items<kWarp>(row.keys);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) sorted[i * kWarp + lane_id()] = row.keys[i];
  __syncwarp();
  for (int target = lane_id(); target < params.length; target += kWarp) {
    const u32 rank = params.rank(target, count);
    count ? line.write(target, sorted[rank % ITEMS * kWarp + rank / ITEMS]) : line.pad(target);
  }
  return;
#endif
  sample = warp_sorted(sample);

  // Without positions, one search serves both ranks of a pair.
  const int together = INDEXED ? 1 : params.per_place;
  for (int target = 0; target < params.length; target += together) {
    const int own = target + (lane_id() > 0 && together > 1);
    const u32 own_rank = params.rank(own, count), rank = shuffle(own_rank, 0);
    const Pair pair = row.find(rank, low, to_low, reach, sample, lists[warp_id()]);
    const Position index = INDEXED ? row.position_of(pair.first, rank - pair.better, competing) : 0;
    if constexpr (MARKS) row.mark(line.marks() + lane_id(), n, pair.first, index);
    if (lane_id() >= together) continue;
    const Entry entry = entry_of(own_rank == rank ? pair.first : pair.second, index);
    count ? line.write(own, entry) : line.pad(own);
  }
}
