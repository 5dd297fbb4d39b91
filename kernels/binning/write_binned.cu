// A cluster holds a whole row in its registers, and writes its winners unsorted. Each block writes
// its own certain entries, and the first block ranks the few doubtful ones of all.
// With DENSE, a good part of each thread's items are winners.
#include "binning/cut.cuh"

// A thread takes each doubtful entry, and compares it with all the others.
constexpr u32 kMostDoubtful = THREADS < 128 ? THREADS : 128;

// How many entries a block has listed. One word has both numbers, to be added up in one go.
struct Listed {
  u32 word;
  __device__ u32 doubtful() const { return word & 0xffff; }
  __device__ u32 certain() const { return word >> 16; }
};

__shared__ Listed listed;
__shared__ u32 doubtful_indices[kMostDoubtful];
__device__ inline u32* certain_indices() { return dynamic_shared<u32>(); }

__shared__ Entry rivals[kMostDoubtful];  // the doubtful entries of the whole cluster
__shared__ u32 collected;

// One warp reads each block's list. The last warps do so, as they have the least else to write.
__device__ inline void collect_rivals(const Row& row) {
#pragma unroll 1
  for (u32 member = kWarps - 1 - warp_id(); member < CLUSTER; member += kWarps) {
    const u32 count = in_block(member, listed).doubtful();
#pragma unroll 1
    for (u32 place = lane_id(); place < count; place += kWarp) {
      rivals[atomicAdd(&collected, 1u)] = row.entry_at(in_block(member, doubtful_indices[place]));
    }
  }
}

// A block's entries follow those of the blocks before it.
__device__ inline void write_certain(const Row& row) {
  const u32 count = listed.certain();
  if (warp_id() * kWarp >= count) return;
  const u32 earlier = lane_id() < cluster_member() ? in_block(lane_id(), listed).certain() : 0;
  const u32 first_rank = CLUSTER > 1 ? warp_sum(earlier) : 0;
  const Output output = row.output(first_rank);
#pragma unroll 1
  for (u32 first = threadIdx.x; first < count; first += WRITES * THREADS) {
    u32 indices[WRITES];
    Bits values[WRITES];
#pragma unroll
    for (int i = 0; i < WRITES; ++i) {
      indices[i] = certain_indices()[smaller(first + i * THREADS, count - 1)];
      values[i] = row.at(indices[i]);
    }
#pragma unroll
    for (int i = 0; i < WRITES; ++i) {
      const u32 place = first + i * THREADS;
      if (place < count) output.store(place, values[i], row.origin + indices[i]);
    }
  }
}

__device__ inline void write_best_rivals(const Row& row, u32 first_rank, u32 count) {
  if (threadIdx.x >= count) return;
  const Entry entry = rivals[threadIdx.x];
  u32 rank = first_rank;
#pragma unroll 4
  for (u32 i = 0; i < count; ++i) rank += rivals[i] > entry;
  if (rank < row.params.k) row.write(rank, entry);
}

CLUSTER_KERNEL(write_binned, BLOCKS) {
  if (threadIdx.x == 0) listed = {}, collected = 0;
  const Row row(params, blockIdx.x / CLUSTER);
  const Share share(row);
  prefetch_later_row(row);
  const Cut<kMostDoubtful, false> cut(share);

  const u32 own = __popc(cut.certain) << 16 | __popc(cut.doubtful);
  const Listed before{atomicAdd(&listed.word, own)};
  share.list<false>(cut.doubtful, doubtful_indices + before.doubtful());
  share.list<DENSE>(cut.certain, certain_indices() + before.certain());
  sync_cluster();

  if (cluster_member() == 0) collect_rivals(row);
  write_certain(row);
  arrive_in_cluster();
  if (cluster_member() == 0) {
    __syncthreads();
    write_best_rivals(row, cut.above, cut.reached - cut.above);
    row.pad(smaller(cut.reached, cut.k));
  }
  wait_for_cluster();  // the others may still be reading this block's lists
}
