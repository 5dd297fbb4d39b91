// Histograms narrow a row in registers down to the bin of its k-th entry. That needs no sample and
// no second read. The entries in that bin are *doubtful*, and the better ones are *certain*.
#pragma once
#include "binning/share.cuh"
#include "common/radix.cuh"

// Bin 0 is the best. A key outside the binned range goes to a spare bin, which saves a branch.
constexpr u32 kCutBins = 1u << BIN_BITS, kSpareBin = THREADS * BINS_PER_THREAD;
static_assert(kCutBins <= kSpareBin);

struct alignas(4 * BINS_PER_THREAD) OwnBins { u32 of[BINS_PER_THREAD]; };
__shared__ OwnBins own_bins[THREADS + 1];

__device__ inline void add_to_bin(u32 bin, u32 count) {
  atomicAdd(reinterpret_cast<u32*>(own_bins) + bin, count);
}

// The cluster must have passed a barrier since it read them.
__device__ inline void clear_bins() {
  own_bins[threadIdx.x] = {};
  __syncthreads();
}

// The least shift that brings `most` within the bins.
template <class T> __device__ int shift_for(T most) {
  return larger(bit_width(most) - BIN_BITS, 0);
}

// Which entries of a row are certain and which doubtful. All threads of the cluster construct it
// together. At most `Room` are left to be ranked: the doubtful, or with `RanksAll` both kinds.
template <u32 Room, bool RanksAll> struct Cut {
  const Share& share;
  const u32 k = share.row.params.k;
  u32 above = 0, reached = 0;  // how many entries are certain; the same, or doubtful
  Items certain, doubtful;     // of this thread

  // A row with fewer than k competitors ends with none in doubt.
  __device__ explicit Cut(const Share& share) : share(share) {
    own_bins[threadIdx.x] = {};
    narrow_keys();
    if (!is_settled()) narrow_slots();
  }

 private:
  __device__ bool is_settled() const {
    return reached >= k && reached - (RanksAll ? 0 : above) <= Room;
  }

  // Goes on to the bin of the k-th entry, or returns `kCutBins` if the bins have counted too few.
  __device__ u32 find_bin() {
    sync_cluster();
    OwnBins sums = {};
#pragma unroll
    for (u32 member = 0; member < CLUSTER; ++member) {
      const OwnBins counts = in_block(member, own_bins[threadIdx.x]);
#pragma unroll
      for (int i = 0; i < BINS_PER_THREAD; ++i) sums.of[i] += counts.of[i];
    }
    const u32 through = note_kth_bin(sums.of, above, k);
    if (threadIdx.x == THREADS - 1 && through < k) found = {kCutBins, through, through};
    __syncthreads();
    above = found.above, reached = found.reached;
    return found.bin;
  }

  // Goes on until the cut is settled, or all doubtful entries tie.
  __device__ void narrow_keys() {
    const KernelParams& params = share.row.params;
    const Key floor = params.floor;
    Keys range{floor + 1, Key(params.ceiling)};
    for (Keys binned = share.ends_within<BEST_OF>(range);; clear_bins()) {
      const Key width = binned.high - binned.low;
      const int shift = shift_for(width);
#pragma unroll
      for (const Key key : share.keys) {
        const Key depth = binned.high - key;
        add_to_bin(depth <= width ? u32(depth >> shift) : kSpareBin, 1);
      }
      const u32 bin = find_bin();
      if (bin < kCutBins) {
        range.high = binned.high - (Key(bin) << shift);
        range.low = range.high - smaller<Key>(range.high - binned.low, (Key(1) << shift) - 1);
        if (is_settled() || range.low == range.high) break;
      } else if (binned.low > range.low) {  // BEST_OF has lifted the low end above the k-th key
        range.high = binned.low - 1;
      } else {  // only the least key is left
        range = {floor, floor};
        break;
      }
      binned = share.ends_within<1>(range);
      if (bin < kCutBins && binned.low == binned.high) break;
    }
    certain = share.where([&](Key key) { return key > range.high; });
    doubtful = share.where([&](Key key) { return key >= range.low; }) & ~certain;
    if (range.low == floor) doubtful &= share.competing();
  }

  // Ties go to the lower slot, so this bins them by the digits of their vectors' numbers.
  __device__ void narrow_slots() {
    static_assert(kVector <= Room);
#pragma unroll 1
    for (int shift = shift_for(kVectors - 1);; shift = larger(shift - BIN_BITS, 0)) {
      const auto bin_of = [&](int load) { return (share.vector(load) >> shift) % kCutBins; };
      sync_cluster();
      clear_bins();
#pragma unroll
      for (int i = 0; i < LOADS; ++i) add_to_bin(bin_of(i), __popc(doubtful & share.in_load(i)));
      const u32 bin = find_bin();
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const Items ties = doubtful & share.in_load(i);
        if (bin_of(i) < bin) certain |= ties;
        if (bin_of(i) != bin) doubtful ^= ties;
      }
      if (is_settled() || bin == kCutBins) return;
    }
  }
};
