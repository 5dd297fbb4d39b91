// Several blocks that work on one row, and the counters in the workspace that they share.
#pragma once
#include "common/warp.cuh"

// The start of a row's `tally_words`. One histogram for each radix pass follows.
struct Tally {
  Position certain;     // entries that the filter found to be winners
  Position candidates;  // entries that it could not decide, whether they fitted or not
  Position above;       // entries above the bin that the radix select narrowed down to
  Position within;      // and in it
  Position arrivals;    // blocks that reached a barrier, over all barriers so far
  Position departures;  // blocks that have done their part
};

__device__ inline Tally* tally_of(const KernelParams& params, u64 row) {
  return reinterpret_cast<Tally*>(params[params.tallies] + row * params.tally_words);
}

// An earlier kernel does this on the side, since the workspace may hold anything.
__device__ inline void clear_counters(const KernelParams& params) {
  const u64 words = params.cleared_words, step = u64(gridDim.x) * THREADS;
  for (u64 word = thread_in_grid(); word < words; word += step) params[params.cleared][word] = 0;
}

// True in the last of `blocks` blocks to call it, which then sees all that the others wrote before.
__device__ inline bool is_last_of(Position blocks, Position* departures) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(departures, Position(1)) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

// A team of more than one block needs a cooperative launch, which runs them all at once.
struct Team {
  const u32 rank, size;
  Tally* const tally;
  u32 passes = 0;

  __device__ Position thread() const { return rank * THREADS + threadIdx.x; }
  __device__ Position threads() const { return size * THREADS; }

  // Replaces each thread's bins by their sums over the team.
  template <int N> __device__ void sum_histograms(Position (&mine)[N]) {
    if (size == 1) return;
    Position* const sums = reinterpret_cast<Position*>(tally + 1) + passes++ * N * THREADS;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (mine[i]) atomicAdd(&sums[i * THREADS + threadIdx.x], mine[i]);
    }
    wait_for_all();
#pragma unroll
    for (int i = 0; i < N; ++i) mine[i] = __ldcg(&sums[i * THREADS + threadIdx.x]);
  }

  __device__ bool leave() const { return is_last_of(size, &tally->departures); }

 private:
  __device__ void wait_for_all() const {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(&tally->arrivals, Position(1));
      while (*static_cast<volatile Position*>(&tally->arrivals) < passes * size) __nanosleep(20);
      __threadfence();
    }
    __syncthreads();
  }
};
