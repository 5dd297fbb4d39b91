// A block sorts the scored candidates of a query, and writes the first k, or padding.
#include "keys.cuh"
#include "lists.cuh"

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

KERNEL(rank) {
  const i64 query = blockIdx.x;
  List list = List::of(search, query);
  unsigned count = search.counts[query];
  if (count > search.k && count > 2 * THREADS) count = keep_best(list, count, search.k);
  if (count <= search.sorted_in_shared) {
    Slot* const slots = reinterpret_cast<Slot*>(dynamic_shared_memory);
    const List copy = {reinterpret_cast<unsigned*>(slots + search.sorted_in_shared), slots};
    for (unsigned i = threadIdx.x; i < count; i += THREADS) {
      copy.rows[i] = list.rows[i], copy.slots[i] = list.slots[i];
    }
    list = copy;
    __syncthreads();
  }
  sort(list, count);
  for (i64 i = threadIdx.x; i < search.k; i += THREADS) {
    search.scores[query * search.k + i] =
        score_of(i < count ? list.slots[i].key : 0, search.metric);
    search.found[query * search.k + i] = i < count ? search.first_row + list.rows[i] : -1;
  }
}
