// Radix select: finds the threshold that the best k entries of a source reach.
#pragma once
#include "common/entry_sources.cuh"

constexpr int kBinsPerThread = 4;
constexpr int kBins = kBinsPerThread * THREADS;

struct Bin {
  Range range;
  Position above, reached;  // how many entries lie above it; the same, and in it
};

struct alignas(16) Counts { Position of[kBinsPerThread]; };
struct Found { Position bin, above, reached; };

// These stand outside the templates, each of whose instances would otherwise get its own.
__shared__ Counts histogram[THREADS];
__shared__ Found found;
__shared__ Key warp_ends[2][kWarps];

// A range that holds all of a source's entries, and is tight in their keys. Starting from it spares
// the passes over digits that all entries share, which on ties is all of the key.
template <class Source>
__device__ Range range_of(const KernelParams& params, const Source& source) {
  if constexpr (sizeof(Bits) == 1 && kBins > 256) return all_entries(params);  // a key is one digit
  // The least key is kept as a complement, so that one kind of reduction serves both ends.
  Key least = 0, most = 0;
  for_each(source, Block{}, [&](Entry entry) {
    if (entry) least = larger<Key>(least, ~key_in(params, entry));
    most = larger(most, key_in(params, entry));
  });
  least = warp_max(least);
  most = warp_max(most);
  if constexpr (kWarps > 1) {
    if (lane_id() == 0) warp_ends[0][warp_id()] = least, warp_ends[1][warp_id()] = most;
    __syncthreads();
    least = warp_max(warp_ends[0][lane_id() % kWarps]);
    most = warp_max(warp_ends[1][lane_id() % kWarps]);
  }
  return {make_entry(params, ~least, slot_mask(params) - 1), make_entry(params, most, 0)};
}

// Sets `found` to the bin of the `k`-th best entry, given each thread's share of the bins, and how
// many entries lie `above` them all. Returns how many reach this thread's last bin.
template <class Count, int N>
__device__ Count note_kth_bin(const Count (&counts)[N], Count above, Count k) {
  Count total = 0;
#pragma unroll
  for (const Count count : counts) total += count;
  Count before = above + block_exclusive_sum(total);
  const Count reached = before + total;
  if (before < k && k <= reached) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (before < k) found = {threadIdx.x * N + i, before, before + counts[i]};
      before += counts[i];
    }
  }
  return reached;
}

// The bin that holds the `k`-th best entry, once `enough(bin)` is true. `range` must hold that
// entry and all better ones. Each pass splits the range into equal bins, and goes on in one.
template <class Source, class Team, class Enough>
__device__ Bin radix_narrow(const Source& source, Team&& team, Range range, Position k,
                            Enough enough) {
  Position* const bins = reinterpret_cast<Position*>(histogram);
  histogram[threadIdx.x] = {};
  __syncthreads();
  for (Position above = 0;;) {
    // Bin 0 is the best, so that a prefix sum counts the entries above each bin.
    const Entry width = range.high - range.low;
    const int shift = larger(bit_width(width) - bit_width(u32(kBins - 1)), 0);
    for_each(source, team, [&](Entry entry) {
      const Entry depth = range.high - entry;
      if (depth <= width) atomicAdd(&bins[u32(depth >> shift)], Position(1));
    });
    __syncthreads();

    Counts mine = histogram[threadIdx.x];
    histogram[threadIdx.x] = {};
    team.sum_histograms(mine.of);
    note_kth_bin(mine.of, above, k);
    __syncthreads();

    range.high -= Entry(found.bin) << shift;
    range.low = range.high - smaller<Entry>(range.high - range.low, (Entry(1) << shift) - 1);
    const Bin bin{range, found.above, found.reached};
    if (enough(bin) || shift == 0) return bin;
    above = bin.above;
  }
}

// A value that at least `k` and at most `limit` entries reach. Any slack lets it stop earlier.
template <class Source>
__device__ Entry radix_threshold(const Source& source, Range range, Position k, Position limit) {
  const auto enough = [=](const Bin& bin) { return bin.reached <= limit; };
  return radix_narrow(source, Block{}, range, k, enough).range.low;
}
