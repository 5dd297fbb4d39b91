// CLUSTER neighbouring blocks that run at once, and can read each other's shared memory. More than
// one needs sm_90 or later.
//
// A block writes only its own shared memory. The barrier then need not wait for global memory,
// which would take longer than all the rest of it. Nor does it wait for reads of other blocks, so a
// thread must have used what it read there before it arrives.
#pragma once
#include "common/warp.cuh"

#if CLUSTER > 1
#define CLUSTER_KERNEL(name, blocks) KERNEL(__cluster_dims__(CLUSTER, 1, 1) name, blocks)

// A barrier in two halves. What a thread shares before it arrives, all see once they have waited.
__device__ inline void arrive_in_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  __cluster_barrier_arrive_relaxed();
#else
  __cluster_barrier_arrive();
#endif
}
__device__ inline void wait_for_cluster() { __cluster_barrier_wait(); }

// A shared variable as another block has it, which must not end before this one has read it.
template <class T> __device__ const T& in_block(u32 member, const T& own) {
  return *static_cast<const T*>(__cluster_map_shared_rank(&own, member));
}
#else
#define CLUSTER_KERNEL KERNEL
__device__ inline void arrive_in_cluster() {}
__device__ inline void wait_for_cluster() {}
template <class T> __device__ const T& in_block(u32, const T& own) { return own; }
#endif

__device__ inline u32 cluster_member() { return blockIdx.x % CLUSTER; }

__device__ inline void sync_cluster() {
  if constexpr (CLUSTER == 1) __syncthreads();
  arrive_in_cluster(), wait_for_cluster();
}

// Replaces two numbers by the least of each in the cluster. A barrier must lie between two calls.
template <class T> __device__ void least_over_cluster(T (&numbers)[2]) {
  struct alignas(2 * sizeof(T)) Pair { T first, second; };
  __shared__ Pair of_warps[kWarps], of_blocks[CLUSTER];
  const auto least = [](Pair pair) { return Pair{warp_min(pair.first), warp_min(pair.second)}; };
  Pair pair = least({numbers[0], numbers[1]});
  if (lane_id() == 0) of_warps[warp_id()] = pair;
  sync_cluster();
  if constexpr (CLUSTER > 1) {
    // Each read of another block is a message, so only one warp sends it.
    for (u32 member = warp_id(); member < CLUSTER; member += kWarps) {
      pair = least(in_block(member, of_warps[lane_id() % kWarps]));
      if (lane_id() == 0) of_blocks[member] = pair;
    }
    __syncthreads();
    pair = least(of_blocks[lane_id() % CLUSTER]);
  } else if constexpr (kWarps > 1) {
    pair = least(of_warps[lane_id() % kWarps]);
  }
  numbers[0] = pair.first, numbers[1] = pair.second;
}
