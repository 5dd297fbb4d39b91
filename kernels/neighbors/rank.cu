// A block sorts the scored candidates of a query, and writes the first k, or padding.
#include "neighbors/keys.cuh"
#include "neighbors/lists.cuh"

// Leaves just the best k, by finding the last of them one word at a time.
__device__ unsigned keep_best(const List& list, unsigned count, unsigned k) {
  const Ranked high = key_of_rank(count, k, [&](unsigned i, unsigned& key) {
    key = list.slots[i].key >> 32;
    return true;
  });
  const Ranked low = key_of_rank(count, high.rank, [&](unsigned i, unsigned& key) {
    key = list.slots[i].key;
    return list.slots[i].key >> 32 == high.key;
  });
  const u64 last_key = u64(high.key) << 32 | low.key;
  const unsigned last_row = ~key_of_rank(count, low.rank, [&](unsigned i, unsigned& key) {
    key = ~list.rows[i];
    return list.slots[i].key == last_key;
  }).key;
  return list.keep(count, [&](unsigned row, Slot slot) {
    return slot.key > last_key || (slot.key == last_key && row <= last_row);
  });
}

// A bitonic sort whose every exchange puts the better entry first, so the list needs no padding.
__device__ void sort(const List& list, unsigned count) {
  for (unsigned run = 1; run < count; run *= 2) {
    for (unsigned distance = run; distance > 0; distance /= 2) {
      for (unsigned pair = threadIdx.x;; pair += THREADS) {
        const unsigned i = pair + (pair & -distance);
        const unsigned j = i ^ (distance == run ? 2 * run - 1 : distance);
        if (i >= count) break;
        if (j >= count) continue;
        const u64 first = list.slots[i].key, second = list.slots[j].key;
        if (second < first) continue;
        const unsigned first_row = list.rows[i], second_row = list.rows[j];
        if (second == first && first_row < second_row) continue;
        list.slots[i].key = second, list.rows[i] = second_row;
        list.slots[j].key = first, list.rows[j] = first_row;
      }
      __syncthreads();
    }
  }
}

__device__ void write(const Search& search, i64 rank, u64 key, i64 row) {
  search.scores[blockIdx.x * search.k + rank] = score_of(key, search.metric);
  search.found[blockIdx.x * search.k + rank] = row;
}

struct Scored {
  u64 key;
  unsigned row;
};

// Scored rows in shared memory.
template <unsigned kLength> struct Shelf {
  u64 keys[kLength];
  unsigned rows[kLength];

  __device__ Scored operator[](unsigned i) const { return {keys[i], rows[i]}; }
  __device__ void put(unsigned i, Scored entry) { keys[i] = entry.key, rows[i] = entry.row; }
  __device__ bool beats(unsigned i, Scored entry) const {
    return (keys[i] > entry.key) | ((keys[i] == entry.key) & (rows[i] < entry.row));
  }
  __device__ unsigned count_better(unsigned first, unsigned end, Scored entry) const {
    unsigned better = 0;
#pragma unroll 4
    for (unsigned i = first; i < end; ++i) better += beats(i, entry);
    return better;
  }
};

// A sample sort, for up to HELD entries a thread. Some of the entries split the others into
// buckets, which are then so small that counting ranks them, however the scores are spread.
__device__ void rank_held(const Search& search, const List& list, unsigned count) {
  constexpr unsigned kBuckets = THREADS / 4;
  __shared__ Shelf<kBuckets> splitters;
  __shared__ unsigned sizes[kBuckets], firsts[kBuckets];
  auto& shelf = *reinterpret_cast<Shelf<HELD * THREADS>*>(dynamic_shared_memory);
  const auto listed = [&](unsigned i) { return Scored{list.slots[i].key, list.rows[i]}; };
  const auto bucket_of = [&](Scored entry) {
    unsigned bucket = 0;
#pragma unroll
    for (unsigned step = kBuckets / 2; step > 0; step /= 2) {
      if (splitters.beats(bucket + step - 1, entry)) bucket += step;
    }
    return bucket;
  };

  const unsigned own = threadIdx.x, drawn = count < kBuckets ? count : kBuckets;
  if (own < drawn) shelf.put(own, listed(own * count / drawn));
  if (own < kBuckets) sizes[own] = 0;
  __syncthreads();
  if (own < drawn) splitters.put(shelf.count_better(0, drawn, shelf[own]), shelf[own]);
  else if (own < kBuckets) splitters.put(own, {0, ~0u});
  __syncthreads();

  Scored held[HELD];
  unsigned buckets[HELD], arrivals[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (i * THREADS + own >= count) continue;
    buckets[i] = bucket_of(held[i] = listed(i * THREADS + own));
    arrivals[i] = atomicAdd(sizes + buckets[i], 1u);
  }
  __syncthreads();
  if (own < kBuckets) {
    unsigned first = 0;
    for (unsigned bucket = 0; bucket < own; ++bucket) first += sizes[bucket];
    firsts[own] = first;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (i * THREADS + own < count) shelf.put(firsts[buckets[i]] + arrivals[i], held[i]);
  }
  __syncthreads();

  // Neighbouring threads now have the same bucket, and read the same rivals.
#pragma unroll 1
  for (unsigned place = own; place < count; place += THREADS) {
    const Scored entry = shelf[place];
    const unsigned bucket = bucket_of(entry), first = firsts[bucket];
    const unsigned rank = first + shelf.count_better(first, first + sizes[bucket], entry);
    if (rank < search.k) write(search, rank, entry.key, search.first_row + entry.row);
  }
}

KERNEL(rank) {
  const List list = List::of(search, blockIdx.x);
  unsigned count = search.counts[blockIdx.x];
  if (count > search.k && count > HELD * THREADS) count = keep_best(list, count, search.k);
  if (count <= HELD * THREADS) {
    rank_held(search, list, count);
  } else {
    sort(list, count);
    for (i64 i = threadIdx.x; i < count; i += THREADS) {
      write(search, i, list.slots[i].key, search.first_row + list.rows[i]);
    }
  }
  for (i64 i = count + threadIdx.x; i < search.k; i += THREADS) write(search, i, 0, -1);
}
