// A block finds a row's candidates in one read, given a bound that it guesses from a sample.
//
// The guess aims at well over k candidates, and well under what the list holds. `dtopk/gpu/
// sampling.py` has the same arithmetic, by which the host chooses a list that is large enough.
#pragma once
#include "common/gather.cuh"
#include "sorting/distribute.cuh"

constexpr u32 kRun = 8;  // neighbouring elements that are drawn together, as they cost one read
constexpr u32 kSlack = 32;  // the bound may be a rank too low for every so many
constexpr u32 kFew = 2 * kWarp;  // draws in one bin, which are quicker to compare than to split
constexpr int kTile = LOADS * kWarp;
static_assert(LOADS * kVector <= 32, "a lane has a bit for each of its elements in a tile");

// An element that reached the bound. Few do, so only they are made into entries, afterwards.
struct alignas(sizeof(Entry)) Hit {
  Key word;  // that holds the element
  u32 slot;
};
static_assert(sizeof(Hit) == sizeof(Entry));

// The block's dynamic shared memory during the read. Each hit lies where its entry will.
struct Sifting {
  Hit hits[kCapacity];
  Vector tiles[kWarps][kTile];  // as registers that can be indexed
};

__device__ inline Sifting& sifting() { return *dynamic_shared<Sifting>(); }

// Has no branches, so it can run while the draws are on their way.
__device__ inline float rough_root(float x) { return x * rsqrtf(fmaxf(x, 0x1p-100f)); }

// One entry in each thread, as a source.
struct OneEach {
  Entry of[1];
  template <class Visit> __device__ void for_each_batch(Block, Visit visit) const { visit(of); }
};

// Each thread keeps the best of a few draws, so few that most threads hold no winner.
struct Sample {
  Entry best = 0;
  u32 rank;  // among the threads, of the one whose entry is the bound

  __device__ Sample(const Row& row) {
    const u32 n = row.n, k = row.params.least_listed;
    float losing = 1 - __fdividef(k, n);  // the chance that all of a thread's draws are no winners
    int doublings = 0;
#pragma unroll
    for (u32 draws = 2; draws <= DRAWS; draws *= 2) {
      if (n / (4 * draws) >= larger<u32>(k, THREADS)) ++doublings, losing *= losing;
    }
    draw(row, doublings);

    // The square root of a count of rare events is nearly normal, with deviation 1/2.
    const float deviation = rough_root(losing) / 2;
    const float root = rough_root(THREADS * (1 - losing)) + u32(row.params.sigmas) * deviation;
    rank = larger(u32(root * root) + 1, 2 * kRun);
  }

  // The bound, or the least of all entries if the draws are too few, as a mask may leave them.
  __device__ Entry bound(const KernelParams& params) const {
    __shared__ u32 in_bin;
    if (threadIdx.x == 0) in_bin = 0;
    if ((MASKED ? __syncthreads_count(best != 0) : THREADS) < rank) return 1;
    // The better halves of enough pairs span a far narrower range than all do.
    Entry spanning = MASKED || 2 * rank > THREADS ? best : larger(best, shuffle_xor(best, 1));
    Range range = all_entries(params);
    for (u32 wanted = rank;;) {
      // Ties leave a bin with one key, and a tight range then goes straight on to their slots.
      const OneEach source{range.holds(best) ? best : 0};
      const Range tight = range_of(params, OneEach{spanning});
      range = {larger(range.low, tight.low), smaller(range.high, tight.high)};
      const Bin bin = radix_narrow(source, Block{}, range, wanted, [](Bin) { return true; });
      if (bin.reached <= wanted + rank / kSlack) return bin.range.low;
      range = bin.range, wanted -= bin.above;
      if (bin.reached - bin.above <= kFew) return nth_of_few(range, wanted, in_bin);
      spanning = range.holds(best) ? best : 0;
    }
  }

 private:
  __device__ Entry nth_of_few(Range range, u32 nth, u32& count) const {
    __shared__ Entry few[kFew], chosen;
    if (range.holds(best)) few[atomicAdd(&count, 1u)] = best;
    __syncthreads();
    const auto rival = [&](u32 i) { return i < count ? few[i] : 0; };
    const Entry rivals[] = {rival(lane_id()), rival(lane_id() + kWarp)};
#pragma unroll 1
    for (u32 i = warp_id(); i < count; i += kWarps) {
      const Entry entry = few[i];
      const u32 reaching = warp_sum(u32(rivals[0] >= entry) + u32(rivals[1] >= entry));
      if (reaching == nth && lane_id() == 0) chosen = entry;
    }
    __syncthreads();
    return chosen;
  }

  // One run from a place of chance in each of many equal strata.
  __device__ void draw(const Row& row, int doublings) {
    const u32 runs = THREADS / kRun << doublings;
    const u32 stratum = u32(row.n) / (THREADS / kRun) >> doublings;
    const u32 skipped = row.n - stratum * runs;
    Entry drawn[DRAWS];
#pragma unroll
    for (int i = 0; i < DRAWS; ++i) {
      const u32 run = (i * THREADS + threadIdx.x) / kRun & (runs - 1);
      const u32 hash = (run * run + u32(row.number)) * 0x9E3779B1u;
      const u32 within = __umulhi(hash, stratum / kRun) * kRun + threadIdx.x % kRun;
      drawn[i] = row.entry_at(run * stratum + smaller(run, skipped) + within);
    }
#pragma unroll
    for (const Entry entry : drawn) best = larger(best, entry);
  }
};

// The tiles that a warp reads, when `parts` blocks take turns along the row.
struct Turns {
  u32 first, step;

  __device__ Turns(u32 part, u32 parts)
      : first((part * kWarps + warp_id()) * kTile), step(parts * kWarps * kTile) {}

  // Memory would be idle while the bound is sought.
  __device__ void prefetch(const Row& row) const {
    if (lane_id() == 0) row.prefetch_tile(first, kTile);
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
  // Nothing can beat a bound at the ceiling.
  const u32 end = smaller<u32>(key == Key(params.ceiling) ? last_tie + 1 : ~0u, row.vectors());
  Vector* const kept = sifting().tiles[warp_id()];
  Vector tile[LOADS];
  row.load_tile<true>(turns.first, tile);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();

#pragma unroll 1
  for (u32 first = turns.first; first < end; first += turns.step) {
    const u32 vector = first + lane_id();
    u32 reached = 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const Key needed = (key + (vector + i * kWarp > last_tie)) << kSpareBits;
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        if (raw_key(params, tile[i].on_top(j)) >= needed) reached |= 1u << (i * kVector + j);
      }
      kept[i * kWarp + lane_id()] = tile[i];
    }
    if (first + turns.step < end) {
      row.load_tile<true>(first + turns.step, tile);
    } else if (vector + kTile - kWarp >= end) {
      reached &= (1u << (end + kWarp - 1 - smaller(vector, end)) / kWarp * kVector) - 1;
    }

    if (reached == 0) continue;
    const u32 mine = __popc(reached), place = atomicAdd(&count, mine);
    if (place + mine > kCapacity) continue;
#pragma unroll 1
    for (Hit* free = sifting().hits + place; reached; ++free) {
      const u32 bit = bit_width(reached) - 1;
      const u32 element = lane_id() * kVector + bit + bit / kVector * (kWarp - 1) * kVector;
      *free = {reinterpret_cast<const Key*>(kept)[element / kPerWord], first * kVector + element};
      reached ^= 1u << bit;
    }
  }
  __syncthreads();
  return count;
}

__device__ inline Entry entry_of(const KernelParams& params, Hit hit) {
  const Bits bits = hit.word >> hit.slot % kPerWord * 8 * sizeof(Bits);
  return make_entry(params, key_of(params, bits), hit.slot);
}

// Counts the entries that reach `bound`, and lists them if they fit.
__device__ inline u32 list_reaching(const Row& row, Entry bound) {
  Entry* const list = distribution().list;
  if (!can_sift(row.params, bound)) return gather(entries_of(row), bound, list, kCapacity);
  const u32 count = sift(row, bound, Turns(0, 1));
  // Places past the count hold anything, and go on doing so.
  Entry all[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) all[i] = entry_of(row.params, sifting().hits[Held::place(i)]);
#pragma unroll
  for (int i = 0; i < HELD; ++i) list[Held::place(i)] = all[i];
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
    for (int i = 0; i < HELD; ++i) {
      all[i] = Held::place(i) < row.n ? row.entry_at(Held::place(i)) : 0;
    }
#pragma unroll
    for (int i = 0; i < HELD; ++i) list[Held::place(i)] = all[i];
    return row.n;
  }

  Sample sample(row);
  Turns(0, 1).prefetch(row);
  u32 too_few = 0, too_many = 0;  // ranks that have given such counts
#pragma unroll 1
  for (int tries = 0; tries < 4; ++tries) {
    const Entry bound = sample.bound(params);
    const u32 count = list_reaching(row, bound);
    if (is_enough(params, count) || (bound == 1 && count <= kCapacity)) return count;
    // Neighbours that are alike make a sample worth less. The count tells by how much it erred,
    // but one that erred by chance is so overcorrected, and would swing back and forth.
    (count > kCapacity ? too_many : too_few) = sample.rank;
    const float aim = sqrtf(float(params.least_listed) * kCapacity);
    const u32 corrected = smaller(sample.rank * aim / (count + 1) + 1, float(THREADS));
    sample.rank = too_few && too_many ? (too_few + too_many) / 2 : corrected;
    __syncthreads();
  }
  return gather_best(params, entries_of(row), params.least_listed, list, kCapacity);
}

// The first `count` of the list must be visible to the thread whose `Held::place` they are in.
template <class Take>
__device__ u32 take_listed(const Row& row, u32 count, Wanted wanted, Take take) {
  Held held;
  held.load(count);
  return take_best(row.params, held, wanted, take);
}

__device__ inline void write_best(const Row& row, u32 count) {
  const Wanted wanted{u32(row.params.k), bool(row.params.sorted)};
  const Output output = row.output();
  const auto write = [&](u32 rank, Entry entry) { row.write(output, rank, entry); };
  row.pad(take_listed(row, count, wanted, write));
}
