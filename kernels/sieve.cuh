// A block finds a row's candidates in one read, given a bound that it guesses from a sample.
//
// The guess aims at well over k candidates, and well under what the list holds. `dtopk/gpu/
// sampling.py` has the same arithmetic, by which the host chooses a list that is large enough.
#pragma once
#include "distribute.cuh"
#include "gather.cuh"

constexpr u32 kRun = 8;  // neighbouring elements that are drawn together, as they cost one read
constexpr u32 kSampledWinners = 192;  // a sample need not be expected to hold more than these
constexpr int kTile = LOADS * kWarp;

// An element that reached the bound. Few do, so only they are made into entries, afterwards.
struct alignas(sizeof(Entry)) Hit {
  Key raw;
  u32 slot;
};
static_assert(sizeof(Hit) == sizeof(Entry));

__device__ inline Hit* hits() { return reinterpret_cast<Hit*>(distribution().list); }

struct Sample {
  u32 draws, rank;  // the entry of this rank among the draws is the bound

  __device__ Sample(const Row& row) {
    const float n = row.n, k = row.params.least_listed;
    const u32 most = smaller(smaller(kSampledWinners * n / k, n / 8), float(kCapacity));
    draws = 1u << (bit_width(most) - 1);
    // The square root of a count of rare events is nearly normal, with deviation 1/2.
    const float root = sqrtf(draws * k / n) + u32(row.params.sigmas) / 2.f;
    rank = larger(u32(root * root) + 1, 2 * kRun);
  }

  // One run from a place of chance in each of many equal strata.
  __device__ void draw(const Row& row) const {
    const u32 stratum = u32(row.n) >> (bit_width(draws / kRun) - 1);
    const u32 skipped = row.n - stratum * (draws / kRun);
    Entry drawn[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const u32 run = Held::place(i) / kRun, hash = (run * run + u32(row.number)) * 0x9E3779B1u;
      const u32 first = run * stratum + smaller(run, skipped) + __umulhi(hash, stratum / kRun) * kRun;
      drawn[i] = Held::place(i) < draws ? row.entry_at(first + threadIdx.x % kRun) : 0;
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i) distribution().list[Held::place(i)] = drawn[i];
  }

  // The bound, or the least of all entries if a mask has left too few draws.
  __device__ Entry bound(const KernelParams& params) const {
    __shared__ Entry last;
    const u32 found = take_best(params, draws, {rank, false}, [&](u32 place, Entry entry) {
      if (place == rank - 1) last = entry;
    });
    __syncthreads();
    return found < rank ? 1 : last;
  }
};

// The tiles that a warp reads, when `parts` blocks take turns along the row.
struct Turns {
  u32 first, step;

  __device__ Turns(u32 part, u32 parts)
      : first((part * kWarps + warp_id()) * kTile), step(parts * kWarps * kTile) {}

  // Lets the memory work while the block is busy with its sample.
  __device__ void prefetch(const Row& row) const {
#pragma unroll 1
    for (int turn = 0; turn < AHEAD && lane_id() == 0; ++turn) {
      row.prefetch(first + turn * step, kTile);
    }
  }
};

// What does not compete reads as the worst value, so only a bound above that keeps it out.
__device__ inline bool can_sift(const KernelParams& params, Entry bound) {
  return !SHUFFLED && key_in(params, bound) > Key(params.floor);
}

// Counts the elements that reach `bound`, or tie with it in its own vector. If they all fit, the
// list then holds them as hits.
__device__ inline u32 sift(const Row& row, Entry bound, Turns turns) {
  __shared__ u32 count;
  const KernelParams& params = row.params;
  const Key key = key_in(params, bound);
  const u32 last_tie = slot_in(params, bound) / kVector;
  const u32 end = key == Key(params.ceiling) ? last_tie + 1 : row.vectors();
  Vector tile[LOADS];
  row.load_tile(turns.first, tile);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();

#pragma unroll 1
  for (u32 first = turns.first; first < end; first += turns.step) {
    const u32 vector = first + lane_id();
    Key raw[LOADS][kVector], needed[LOADS];
    u32 mine = 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      needed[i] = (key + (vector + i * kWarp > last_tie)) << kSpareBits;
#pragma unroll
      for (int j = 0; j < kVector; ++j) raw[i][j] = raw_key(params, tile[i].on_top(j));
    }
    if (first + kTile > end) {  // nothing can beat a bound at the ceiling
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        if (vector + i * kWarp < end) continue;
        needed[i] = 1;
#pragma unroll
        for (Key& one : raw[i]) one = 0;
      }
    }
    if (first + turns.step < end) row.load_tile(first + turns.step, tile);
    if (AHEAD > 1 && lane_id() == 0) row.prefetch(first + AHEAD * turns.step, kTile);
#pragma unroll
    for (int i = 0; i < LOADS * kVector; ++i) mine += raw[i / kVector][i % kVector] >= needed[i / kVector];

    if (mine == 0) continue;
    const u32 place = atomicAdd(&count, mine);
    if (place + mine > kCapacity) continue;
    Hit* free = hits() + place;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        if (raw[i][j] >= needed[i]) *free++ = {raw[i][j], (vector + i * kWarp) * kVector + j};
      }
    }
  }
  __syncthreads();
  return count;
}

__device__ inline Entry entry_of(const KernelParams& params, Hit hit) {
  return make_entry(params, settle(params, hit.raw), hit.slot);
}

// Counts the entries that reach `bound`, and lists them if they fit.
__device__ inline u32 list_reaching(const Row& row, Entry bound) {
  Entry* const list = distribution().list;
  if (!can_sift(row.params, bound)) return gather(entries_of(row), bound, list, kCapacity);
  const u32 count = sift(row, bound, Turns(0, 1));
#pragma unroll 2
  for (u32 place = threadIdx.x; place < count && count <= kCapacity; place += THREADS) {
    list[place] = entry_of(row.params, hits()[place]);
  }
  return count;
}

__device__ inline bool is_enough(const KernelParams& params, u32 count) {
  return params.least_listed <= count && count <= kCapacity;
}

// Fills the list with the row's winners, among others. Returns how many places that takes.
__device__ inline u32 list_candidates(const Row& row) {
  const KernelParams& params = row.params;
  Entry* const list = distribution().list;
  if (row.n <= kCapacity) {
    Entry all[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) all[i] = Held::place(i) < row.n ? row.entry_at(Held::place(i)) : 0;
#pragma unroll
    for (int i = 0; i < HELD; ++i) list[Held::place(i)] = all[i];
    return row.n;
  }

  Sample sample(row);
  Turns(0, 1).prefetch(row);
#pragma unroll 1
  for (int tries = 0; tries < 2; ++tries) {
    sample.draw(row);
    const Entry bound = sample.bound(params);
    const u32 count = list_reaching(row, bound);
    if (is_enough(params, count) || (bound == 1 && count <= kCapacity)) return count;
    // Neighbours that are alike make a sample worth less. The count tells by how much it erred.
    const float aim = sqrtf(float(params.least_listed) * kCapacity);
    sample.rank = smaller(sample.rank * aim / (count + 1) + 1, float(sample.draws));
    __syncthreads();
  }
  return gather_best(params, entries_of(row), params.least_listed, list, kCapacity);
}

__device__ inline void write_best(const Row& row, u32 count) {
  const Wanted wanted{u32(row.params.k), bool(row.params.sorted)};
  row.pad(take_best(row.params, count, wanted, [&](u32 rank, Entry entry) { row.write(rank, entry); }));
}
