// Selects and sorts in one: a distribution sort of a list of entries in shared memory.
//
// A round deals the entries into as many buckets as the list has places. Most buckets then hold a
// few, and counting the better ones ranks them. A crowded bucket, such as ties make, is dealt again
// by the leading bits in which its own entries differ. Buckets past the k-th entry are dropped, and
// an unsorted result needs order only in the bucket that holds it.
#pragma once
#include "common/radix.cuh"

constexpr u32 kCapacity = HELD * THREADS;  // each thread holds HELD entries in registers
constexpr u32 kCrowd = kWarp;  // so a warp's places meet two crowded buckets at most, at its ends

// A bucket's first place and its size, in one word.
struct Bucket {
  u32 word;
  __device__ u32 first() const { return word & 0xffff; }
  __device__ u32 size() const { return word >> 16; }
};

struct alignas(16) HeldCounts { u32 of[HELD]; };

// The block's dynamic shared memory.
struct Distribution {
  Entry list[kCapacity];
  Bucket bucket_at[kCapacity];  // the bucket that each place is in
  HeldCounts counts[THREADS];   // of the bins, which then turn into their buckets
  u32 differing_bits[kCapacity / kCrowd];
};

__device__ inline Distribution& distribution() { return *dynamic_shared<Distribution>(); }

// What is wanted of the list: the best k, sorted or with only the k-th in its place.
struct Wanted {
  u32 k;
  bool sorted;

  __device__ bool needs_order(Bucket bucket) const {
    return sorted || bucket.first() + bucket.size() >= k;
  }
  // Where only one bucket is ranked, it may be larger before another round pays.
  __device__ bool is_crowded(Bucket bucket) const {
    return needs_order(bucket) && bucket.size() > (sorted ? kCrowd : 4 * kCrowd);
  }
};

struct Held {
  Entry of[HELD];

  __device__ static u32 place(int i) { return i * THREADS + threadIdx.x; }
  __device__ void load(u32 count) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) of[i] = place(i) < count ? distribution().list[place(i)] : 0;
  }
};

// How the keys of a list differ. Each field only grows as more keys come in.
struct Spread {
  Key least_flipped, most, ones, zeros;

  __device__ Spread over_warp() const {
    return {group_max<kWarp>(least_flipped), group_max<kWarp>(most), warp_or(ones), warp_or(zeros)};
  }

  __device__ static Spread of(const KernelParams& params, const Held& held) {
    __shared__ Spread of_warps[kWarps];
    Spread own = {};
#pragma unroll
    for (const Entry entry : held.of) {
      const Key key = key_in(params, entry), flipped = entry ? ~key : 0;
      own = {larger(own.least_flipped, flipped), larger(own.most, key), own.ones | key,
             own.zeros | flipped};
    }
    own = own.over_warp();
    if (lane_id() == 0) of_warps[warp_id()] = own;
    __syncthreads();
    return of_warps[lane_id() % kWarps].over_warp();
  }
};

// Bins for the first round, by the leading bits of the keys. Where keys end alike, as rounded
// scores with many ties do, the leading bits of the slots take the place of those ends.
__device__ inline void spread_out(const Row& row, const Held& held, u32 (&bins)[HELD]) {
  const Spread spread = Spread::of(row.params, held);
  const Key varying = spread.ones & spread.zeros;
  const int bin_bits = bit_width(kCapacity - 1);
  const int width = bit_width(Key(spread.most - ~spread.least_flipped));
  const int telling = width - larger(bit_width(Key(varying & -varying)) - 1, 0);
  const int down = larger(width - bin_bits, 0), up = larger(bin_bits - width, 0);
  const int slot_shift = larger(bit_width(row.end - 1) - larger(bin_bits - telling, 0), 0);
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const Key depth = spread.most - key_in(row.params, held.of[i]);
    bins[i] = u32(depth >> down) << up | slot_in(row.params, held.of[i]) >> slot_shift;
  }
}

// Turns each bin's count into its bucket. Notes where the last bucket that is wanted ends.
__device__ inline void lay_out_buckets(u32 k, u32& placed) {
  HeldCounts mine = distribution().counts[threadIdx.x];
  u32 total = 0;
#pragma unroll
  for (const u32 size : mine.of) total += size;
  const u32 before = block_exclusive_sum(total);
  u32 first = before, end = before;
#pragma unroll
  for (u32& word : mine.of) {
    const u32 size = word;
    word = first | size << 16;
    if (first < k) end = first + size;
    first += size;
  }
  distribution().counts[threadIdx.x] = mine;
  if (before < k && (first >= k || threadIdx.x == THREADS - 1)) placed = end;
}

// Bins for another round. Each bucket keeps its places, and a crowded one gets a bin for each.
__device__ inline void split_crowds(const Held& held, Wanted wanted, u32 (&bins)[HELD]) {
  Distribution& shared = distribution();
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const Bucket bucket = held.of[i] ? shared.bucket_at[held.place(i)] : Bucket{0};
    const bool crowded = wanted.is_crowded(bucket);
    bins[i] = bucket.word;
    if (!__any_sync(kAllLanes, crowded)) continue;
    const u32 differing = crowded ? bit_width(held.of[i] ^ shared.list[bucket.first()]) : 0;
#pragma unroll
    for (int end = 0; end < kWarp; end += kWarp - 1) {
      const bool same = bucket.word == __shfl_sync(kAllLanes, bucket.word, end);
      const u32 most = group_max<kWarp>(same ? differing : 0);
      if (lane_id() == end && most) {
        atomicMax(&shared.differing_bits[bucket.first() / kCrowd], most);
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const Bucket bucket{bins[i]};
    bins[i] = wanted.needs_order(bucket) ? bucket.first() : held.place(i);
    if (!wanted.is_crowded(bucket)) continue;
    const int differing = shared.differing_bits[bucket.first() / kCrowd];
    const int taken = smaller(differing, bit_width(bucket.size()) - 1);
    bins[i] += u32(~held.of[i] >> (differing - taken)) & ((1u << taken) - 1);
  }
}

// Deals the first `count` of the list, which are distinct or none, until no bucket is crowded.
// Returns how many places are filled: k or more, unless the entries are fewer.
__device__ inline u32 distribute(const Row& row, u32 count, Wanted wanted) {
  __shared__ u32 placed;
  Distribution& shared = distribution();
  u32* const counts = shared.counts[0].of;
  Held held;
  held.load(count);
  shared.counts[threadIdx.x] = {};
  u32 bins[HELD];
  spread_out(row, held, bins);
  while (true) {
    u32 arrivals[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) arrivals[i] = held.of[i] ? atomicAdd(&counts[bins[i]], 1u) : 0;
    __syncthreads();
    lay_out_buckets(wanted.k, placed);
    if (threadIdx.x < kCapacity / kCrowd) shared.differing_bits[threadIdx.x] = 0;
    __syncthreads();

    Bucket buckets[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) buckets[i] = {held.of[i] ? counts[bins[i]] : kCapacity};
    bool crowded = false;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const bool is_wanted = buckets[i].first() < wanted.k;
      if (is_wanted) shared.list[buckets[i].first() + arrivals[i]] = held.of[i];
      if (is_wanted) shared.bucket_at[buckets[i].first() + arrivals[i]] = buckets[i];
      crowded |= is_wanted & wanted.is_crowded(buckets[i]);
    }
    if (!__syncthreads_or(crowded)) return placed;
    held.load(placed);
    shared.counts[threadIdx.x] = {};
    split_crowds(held, wanted, bins);
  }
}

// Calls `take(rank, entry)` for the best k of the first `count` of the list, which must be visible
// to the thread whose `Held::place` they are in. Returns how many there were.
template <class Take>
__device__ u32 take_best(const Row& row, u32 count, Wanted wanted, Take take) {
  const Distribution& shared = distribution();
  const u32 placed = distribute(row, count, wanted);
  // An unsorted result takes all but the last bucket as they lie.
  const u32 unranked = wanted.sorted       ? 0
                       : placed < wanted.k ? placed
                                           : shared.bucket_at[placed - 1].first();
#pragma unroll 1
  for (u32 place = unranked + threadIdx.x; place < placed; place += THREADS) {
    const Entry entry = shared.list[place];
    const Bucket bucket = shared.bucket_at[place];
    u32 rank = bucket.first();
    const Entry* const rivals = shared.list + rank;
#pragma unroll 4
    for (u32 i = 0; i < bucket.size(); ++i) rank += rivals[i] > entry;
    if (rank < wanted.k) take(rank, entry);
  }
  // The first threads have just had work, so they get the least of this.
#pragma unroll 1
  for (u32 place = THREADS - 1 - threadIdx.x; place < unranked; place += THREADS) {
    take(place, shared.list[place]);
  }
  return smaller(placed, wanted.k);
}
