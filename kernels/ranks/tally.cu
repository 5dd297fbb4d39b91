// Counts the entries of one chunk into the bins of each row's intervals. A block takes one interval
// of ROWS neighbouring rows, and shares their length with the others of its team.
//
// There may be more bins than shared memory holds, but few are busy. The first to be hit get a slot
// in a small hash table there, and the others are counted in global memory.
#include "ranks/line.cuh"

constexpr int kSlots = 1 << SLOT_BITS;
constexpr u32 kVacant = ~0u;
constexpr u64 kNone = ~0ull;
constexpr Key kGreatestKey = Bits(~Bits(0));

struct Table { u32 tags[kSlots], counts[kSlots]; };

__device__ inline bool counts_in_table(Table& table, u32 tag) {
#pragma unroll
  for (int probe = 0; probe < 2; ++probe) {
    const u32 slot = tag * (probe ? 0x85EBCA6Bu : 0x9E3779B9u) >> (32 - SLOT_BITS);
    u32 owner = *static_cast<volatile u32*>(&table.tags[slot]);
    if (owner == kVacant) owner = atomicCAS(&table.tags[slot], kVacant, tag);
    if (owner == tag || owner == kVacant) return atomicAdd(&table.counts[slot], 1u), true;
  }
  return false;
}

RANK_KERNEL(tally, BLOCKS) {
  __shared__ u64 records[ROWS][6];  // the four ends and the two totals
  Table& table = *dynamic_shared<Table>();
  for (int i = threadIdx.x; i < kSlots; i += THREADS) table.tags[i] = kVacant, table.counts[i] = 0;
  if (threadIdx.x < 6 * ROWS) {
    records[threadIdx.x / 6][threadIdx.x % 6] = threadIdx.x % 6 < 4 ? kNone : 0;
  }
  __syncthreads();

  const u32 intervals = params.intervals, team = params.team, bins = params.bins;
  const u32 interval = blockIdx.x % intervals, member = blockIdx.x / intervals % team;
  const u32 read = threadIdx.x % ROWS;
  const u64 first_row = u64(blockIdx.x / intervals / team) * ROWS, row = first_row + read;
  const auto counts_of = [&](u32 local) {
    return params.bin_counts + ((first_row + local) * intervals + interval) * bins;
  };

  u64 found[6] = {kNone, kNone, kNone, kNone, 0, 0};
  const u64 at = smaller(row, params.rows - 1) * intervals + interval;
  const u64 first = params.first[at], last = params.last[at];
  const bool tied = params.tied[at], takes_totals = params.totals && interval == 0;
  const bool lies_outside =
      tied && !params.labels && (params.origin > last || params.origin + params.n <= first);
  if (row < params.rows && (takes_totals || (first <= last && !lies_outside))) {
    const Line line(params, row);
    const int shift = params.shift[at];
    const Key high = first > last ? 0 : kGreatestKey - (tied ? params.depth[at] : first);
    const Key low = first > last ? 1 : kGreatestKey - (tied ? params.depth[at] : last);
    Key least = ~Key(0), most = 0, beyond = 0, checksum = 0;
    Position competing = 0;
    const auto visit = [&](Key key, Position index) {
      ++competing, checksum += key * (2 * index + 1);
      if (key < low) beyond = larger(beyond, key);
      if (key < low || key > high) return;
      u32 bin = (high - key) >> shift % kKeyBits;
      if (tied) {
        const u64 position =
            params.labels ? static_cast<const i64*>(params.labels)[index] : params.origin + index;
        if (position < first || position > last) return;
        found[0] = smaller(found[0], position), found[1] = smaller(found[1], ~position);
        found[3] = line.at(index), bin = (position - first) >> shift;
      }
      least = smaller(least, key), most = larger(most, key);
      if (!counts_in_table(table, bin * ROWS + read)) atomicAdd(counts_of(read) + bin, 1u);
    };
    constexpr u32 kReaders = THREADS / ROWS;
    const Readers readers{member * kReaders + threadIdx.x / ROWS, team * kReaders};
    const auto judge = [&](Key rough, Position index) {
      visit(line.settled(rough), index);
      return Verdict{};
    };
    line.sift<LOADS>(readers, false, judge, [](Key, Position) {}, [] {});
    if (!tied && least <= most) {
      found[0] = kGreatestKey - most, found[1] = ~u64(kGreatestKey - least);
    }
    found[2] = kGreatestKey - beyond;
    if (takes_totals) found[4] = competing, found[5] = checksum;
  }

#pragma unroll
  for (int i = 0; i < 6; ++i) {
    for (int distance = ROWS; distance < kWarp; distance *= 2) {
      const u64 other = shuffle_xor(found[i], distance);
      found[i] = i < 4 ? smaller(found[i], other) : found[i] + other;
    }
    if (lane_id() >= ROWS) continue;
    i < 4 ? atomicMin(&records[read][i], found[i]) : atomicAdd(&records[read][i], found[i]);
  }
  __syncthreads();
  if (threadIdx.x < ROWS && row < params.rows) {
    for (int i = 0; i < 4; ++i) atomicMin(params.ends + 4 * at + i, records[read][i]);
    for (int i = 0; takes_totals && i < 2; ++i) {
      atomicAdd(params.totals + 2 * row + i, records[read][4 + i]);
    }
  }
  for (int i = threadIdx.x; i < kSlots; i += THREADS) {
    const u32 tag = table.tags[i];
    if (tag != kVacant) atomicAdd(counts_of(tag % ROWS) + tag / ROWS, table.counts[i]);
  }
}
