// What a block does with the list of one query, whatever its length.
#pragma once
#include "neighbors/search.cuh"

struct Ranked {
  unsigned key;
  unsigned rank;  // among the entries that have this key, from 1
};

// The key of rank `rank`, from the greatest, among the entries for which `key_of(i, key)` is true.
// There must be that many.
template <class KeyOf> __device__ Ranked key_of_rank(unsigned count, unsigned rank, KeyOf key_of) {
  __shared__ unsigned bins[256];
  __shared__ Ranked found;
  Ranked known = {0, rank};
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int bin = threadIdx.x; bin < 256; bin += THREADS) bins[bin] = 0;
    __syncthreads();
    for (unsigned i = threadIdx.x, key; i < count; i += THREADS) {
      if (key_of(i, key) && (key ^ known.key) >> shift < 256) {
        atomicAdd(bins + (key >> shift) % 256, 1u);
      }
    }
    __syncthreads();
    if (const int lane = threadIdx.x; lane < 32) {
      const int top = 255 - 8 * lane;
      unsigned own = 0;
      for (int i = 0; i < 8; ++i) own += bins[top - i];
      unsigned through = own;
      for (int distance = 1; distance < 32; distance *= 2) {
        const unsigned earlier = __shfl_up_sync(kAllLanes, through, distance);
        if (lane >= distance) through += earlier;
      }
      if (unsigned before = through - own; before < known.rank && known.rank <= through) {
        int bin = top;
        while (before + bins[bin] < known.rank) before += bins[bin--];
        found = {known.key | unsigned(bin) << shift, known.rank - before};
      }
    }
    __syncthreads();
    known = found;
  }
  return known;
}

// The value of rank `rank`, from the greatest. NaN and what is missing count as -inf.
template <class ValueOf>
__device__ float value_of_rank(unsigned count, unsigned rank, ValueOf value_of) {
  if (count < rank) return -infinity();
  const unsigned key = key_of_rank(count, rank, [&](unsigned i, unsigned& key) {
    const unsigned bits = bits_as<unsigned>(fmaxf(value_of(i), -infinity()));
    key = bits >> 31 ? ~bits : bits | 1u << 31;
    return true;
  }).key;
  return bits_as<float>(key >> 31 ? key ^ 1u << 31 : ~key);
}

struct List {
  unsigned* rows;
  Slot* slots;

  __device__ static List of(const Search& search, i64 query) {
    return {search.candidates + query * search.capacity, search.slots + query * search.capacity};
  }

  // Moves the entries for which `wanted(row, slot)` to the front, in their order, and counts them.
  template <class Wanted> __device__ unsigned keep(unsigned count, Wanted wanted) const {
    __shared__ unsigned of_warps[THREADS / 32];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    unsigned kept = 0;
    for (unsigned start = 0; start < count; start += THREADS) {
      const unsigned i = start + threadIdx.x, row = i < count ? rows[i] : 0;
      const Slot slot = i < count ? slots[i] : Slot{};
      const unsigned keepers = __ballot_sync(kAllLanes, i < count && wanted(row, slot));
      if (lane == 0) of_warps[warp] = __popc(keepers);
      __syncthreads();  // all that can be overwritten next has been read
      const unsigned of_warp = lane < THREADS / 32 ? of_warps[lane] : 0;
      const unsigned first = kept + sum_over<32>(lane < warp ? of_warp : 0);
      const unsigned place = first + __popc(keepers & ((1u << lane) - 1));
      if (keepers >> lane & 1) rows[place] = row, slots[place] = slot;
      kept += sum_over<32>(of_warp);
      __syncthreads();
    }
    return kept;
  }
};
