// Selects and sorts in one: a distribution sort of a list of entries in shared memory.
//
// A round deals the entries into as many buckets as the list has places. Most buckets then hold a
// few, and counting the better ones ranks them. A crowded bucket, such as ties make, is dealt again
// by the leading bits in which its own entries differ. Buckets past the k-th entry are dropped, and
// an unsorted result needs order only in the bucket that holds it.
//
// The first round takes the keys to be evenly spread. The keys of a whole row seldom are, so with
// EQUALISED a histogram first gives each stretch of keys as many bins as it has entries.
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

constexpr u32 kRivals = 4;  // that an entry is compared with at once, even past its bucket's end

struct alignas(HELD % 2 ? 4 : HELD % 4 ? 8 : 16) HeldCounts { u32 of[HELD]; };

// The counts of the bins, which then turn into their buckets. Each lane has a spare bin for what is
// no entry or no winner, which saves a branch. Its bucket starts past any that is wanted.
struct alignas(16) Bins {
  HeldCounts of_threads[THREADS];
  u32 spare[kWarp];

  __device__ static u32 my_spare() { return kCapacity + lane_id(); }
  __device__ u32& operator[](u32 bin) { return reinterpret_cast<u32*>(this)[bin]; }
  __device__ void clear() {
#pragma unroll
    for (u32 i = 0; i < kCapacity / 4; i += THREADS) {
      if (i + threadIdx.x < kCapacity / 4) reinterpret_cast<uint4*>(this)[i + threadIdx.x] = {};
    }
    if (threadIdx.x < kWarp) spare[threadIdx.x] = kCapacity;
  }
};

// The block's dynamic shared memory.
struct Distribution {
  Entry list[kCapacity + kRivals];
  union {
    Bins histogram;               // before the first round
    Bucket bucket_at[kCapacity];  // the bucket that each place is in
  };
  Bins bins;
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

// How some numbers of the entries differ, such as their keys. Each field only grows as more come
// in.
template <class T> struct Spread {
  T least_flipped, most, ones, zeros;

  __device__ T least() const { return ~least_flipped; }
  __device__ Spread over_warp() const {
    return {warp_max(least_flipped), warp_max(most), warp_or(ones), warp_or(zeros)};
  }

  // `number(0)` must be 0.
  template <class Number> __device__ static Spread of(const Held& held, Number number) {
    __shared__ Spread of_warps[kWarps];
    T least = ~T(0), most = 0, all_have = ~T(0), ones = 0;
#pragma unroll
    for (const Entry entry : held.of) {
      const T own = number(entry), or_all_ones = entry ? own : ~T(0);
      least = smaller(least, or_all_ones), most = larger(most, own);
      all_have &= or_all_ones, ones |= own;
    }
    const Spread of_warp = Spread{~least, most, ones, ~all_have}.over_warp();
    if constexpr (kWarps == 1) return __syncwarp(), of_warp;
    if (lane_id() == 0) of_warps[warp_id()] = of_warp;
    __syncthreads();
    return of_warps[lane_id() % kWarps].over_warp();
  }
};

// Turns each bin's count into its bucket. Notes where the last bucket that is wanted ends, and says
// whether one of this thread's may be crowded.
__device__ inline bool lay_out_buckets(Bins& bins, Wanted wanted, u32& placed) {
  HeldCounts mine = bins.of_threads[threadIdx.x];
  u32 total = 0, largest = 0;
#pragma unroll
  for (const u32 size : mine.of) total += size, largest = larger(largest, size);
  const u32 before = block_exclusive_sum(total);
  u32 first = before;
#pragma unroll
  for (u32& word : mine.of) {
    const u32 size = word;
    word = size * 0x10000 + first;
    first += size;
  }
  bins.of_threads[threadIdx.x] = mine;
  if (before >= wanted.k) return false;
  if (first < wanted.k && threadIdx.x < THREADS - 1) return wanted.sorted && largest > kCrowd;

  bool crowded = false;
  u32 end = before;
#pragma unroll
  for (const u32 word : mine.of) {
    const Bucket bucket{word};
    if (bucket.first() >= wanted.k) break;
    end = bucket.first() + bucket.size(), crowded |= wanted.is_crowded(bucket);
  }
  placed = end;
  return crowded;
}

// Maps the entries evenly onto the bins, by the leading bits of their keys. Where keys end alike,
// as rounded scores with many ties do, the leading bits of the slots take the place of those ends.
struct Ruler {
  Key key_origin, key_factor;
  Position tail_origin, tail_factor;  // the tail is what follows the key in an entry
  u32 tail_share, scale;

  // The whole block makes it together.
  __device__ Ruler(const KernelParams& params, const Held& held) {
    const auto keys = Spread<Key>::of(held, [&](Entry entry) { return key_in(params, entry); });
    const Key varying = keys.ones & keys.zeros, key_range = keys.most - keys.least();
    const int telling = bit_width(key_range) - larger(bit_width(Key(varying & -varying)) - 1, 0);
    Position best_tail = slot_mask(params), tail_range = best_tail;
    if (telling < bit_width(kCapacity)) {  // ties may well lie close together
      const auto tail_of = [&](Entry entry) { return Position(entry) & slot_mask(params); };
      const auto tails = Spread<Position>::of(held, tail_of);
      best_tail = tails.most, tail_range = tails.most - tails.least();
    }
    key_factor = to_the_top(key_range), key_origin = keys.most * key_factor;
    tail_factor = to_the_top(tail_range), tail_origin = best_tail * tail_factor;
    tail_share = u64(~0u) >> smaller(telling, 32);
    const u32 end = joined(key_range * key_factor, tail_range * tail_factor);
    scale = __fdividef((kCapacity - 0.5f) * 0x1p32f, larger(end, 1u << 30));
  }

  // The bin in the upper half, and how far into it the entry lies in the lower.
  __device__ u64 operator()(const KernelParams& params, Entry entry) const {
    // The tail's factor pushes the key's bits out at the top.
    const Position of_tail = tail_origin - Position(entry) * tail_factor;
    return u64(joined(key_origin - key_in(params, entry) * key_factor, of_tail)) * scale;
  }

 private:
  // The power of two that moves a number's leading bit to the top of its type.
  template <class T> __device__ static T to_the_top(T x) {
    return T(1) << (8 * sizeof(T) - bit_width(T(x | 1)));
  }

  __device__ u32 joined(Key of_key, Position of_tail) const {
    return u32(of_key >> (kKeyBits - 32)) +
           __umulhi(of_tail >> (8 * sizeof(Position) - 32), tail_share);
  }
};

// Bins for the first round.
__device__ inline void spread_out(const KernelParams& params, const Held& held, u32 k,
                                  u32 (&bins)[HELD]) {
  __shared__ u32 kept;
  Bins& histogram = distribution().histogram;
  if (EQUALISED) histogram.clear();
  const Ruler ruler(params, held);
  u32 fractions[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const u64 mark = ruler(params, held.of[i]);
    bins[i] = held.of[i] ? mark >> 32 : Bins::my_spare(), fractions[i] = mark;
  }
  if (!EQUALISED) return;

#pragma unroll
  for (const u32 bin : bins) atomicAdd(&histogram[bin], 1u);
  __syncthreads();
  lay_out_buckets(histogram, {k, false}, kept);
  __syncthreads();
  // The stretches that are wanted get all the bins between them, and the others run off the end.
  const u32 bins_per_entry = larger<u32>(__fdividef(kCapacity - 0.5f, kept + 0x1p-4f), 1);
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const Bucket stretch{histogram[bins[i]]};
    const u32 within = __umulhi(fractions[i], stretch.size() * bins_per_entry);
    bins[i] = smaller(stretch.first() * bins_per_entry + within, Bins::my_spare());
  }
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
      const u32 most = warp_max(same ? differing : 0);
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
    if (!held.of[i]) bins[i] = Bins::my_spare();
    if (!wanted.is_crowded(bucket)) continue;
    const int differing = shared.differing_bits[bucket.first() / kCrowd];
    const int taken = smaller(differing, bit_width(bucket.size()) - 1);
    bins[i] += u32(~held.of[i] >> (differing - taken)) & ((1u << taken) - 1);
  }
}

// One round, which lists the entries of the buckets that are wanted. Says whether one is crowded.
__device__ inline bool deal(const Held& held, const u32 (&bins)[HELD], Wanted wanted, u32& placed) {
  Distribution& shared = distribution();
  u32 arrivals[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) arrivals[i] = atomicAdd(&shared.bins[bins[i]], 1u);
  __syncthreads();
  const bool crowded = lay_out_buckets(shared.bins, wanted, placed);
  if (threadIdx.x < kCapacity / kCrowd) shared.differing_bits[threadIdx.x] = 0;
  __syncthreads();

  Bucket buckets[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) buckets[i] = {shared.bins[bins[i]]};
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const u32 place = buckets[i].first() + arrivals[i];
    if (buckets[i].first() < wanted.k) shared.list[place] = held.of[i];
    if (buckets[i].first() < wanted.k) shared.bucket_at[place] = buckets[i];
  }
  if (threadIdx.x < kRivals) shared.list[placed + threadIdx.x] = 0;
  return __syncthreads_or(crowded);
}

// Deals the held entries, which are distinct or none, until no bucket is crowded. Returns how many
// places of the list are filled: k or more, unless the entries are fewer.
__device__ inline u32 distribute(const KernelParams& params, Held& held, Wanted wanted) {
  __shared__ u32 placed;
  Distribution& shared = distribution();
  shared.bins.clear();
  u32 bins[HELD];
  spread_out(params, held, wanted.k, bins);
  if (!deal(held, bins, wanted, placed)) return placed;
  do {
    held.load(placed);
    shared.bins.clear();
    split_crowds(held, wanted, bins);
  } while (deal(held, bins, wanted, placed));
  return placed;
}

// Calls `take(rank, entry)` for the best k of the held entries. Returns how many there were.
template <class Take>
__device__ u32 take_best(const KernelParams& params, Held& held, Wanted wanted, Take take) {
  const Distribution& shared = distribution();
  const u32 placed = distribute(params, held, wanted);
  // An unsorted result takes all but the last bucket as they lie.
  const u32 unranked = wanted.sorted       ? 0
                       : placed < wanted.k ? placed
                                           : shared.bucket_at[placed - 1].first();
#pragma unroll 1
  for (u32 place = unranked + threadIdx.x; place < placed; place += THREADS) {
    const Entry entry = shared.list[place];
    const Bucket bucket = shared.bucket_at[place];
    u32 rank = bucket.first();
    const Entry *rivals = shared.list + rank, *const end = rivals + bucket.size();
#pragma unroll 1
    do {
#pragma unroll
      for (u32 i = 0; i < kRivals; ++i) rank += rivals[i] > entry;
    } while ((rivals += kRivals) < end);
    if (rank < wanted.k) take(rank, entry);
  }
  // The first threads have just had work, so they get the least of this.
#pragma unroll 1
  for (u32 place = THREADS - 1 - threadIdx.x; place < unranked; place += THREADS) {
    take(place, shared.list[place]);
  }
  return smaller(placed, wanted.k);
}
