// A block selects and sorts one row's winners, for a k of some hundreds or thousands.
// With PARTS, the blocks of `sift_parts.cu` have shared the read between them.
// With THINNED, the winners are those of approximate top-k.
#include "sieve.cuh"
#include "thin.cuh"

// Counts the hits of all the parts, and lists them if they fit.
__device__ u32 collect_parts(const Row& row) {
  __shared__ u32 count;
  const KernelParams& params = row.params;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  wait_for_earlier_kernel();
#pragma unroll 1
  for (u32 part = warp_id(); part < params.parts; part += kWarps) {
    const u64 number = row.number * params.parts + part;
    const Entry* const found = params[params.partials] + number * kCapacity;
    const u32 size = __ldcg(params[params.tallies] + number);
    const u32 first = __shfl_sync(kAllLanes, lane_id() ? 0 : atomicAdd(&count, size), 0);
    if (first + size > kCapacity) continue;
#pragma unroll 1
    for (u32 done = lane_id(); done < size; done += HELD * kWarp) {
      Entry some[HELD];
#pragma unroll
      for (int i = 0; i < HELD; ++i) some[i] = found[smaller(done + i * kWarp, size - 1)];
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        if (done + i * kWarp < size) distribution().list[first + done + i * kWarp] = some[i];
      }
    }
  }
  __syncthreads();
  return count;
}

KERNEL(sieve, BLOCKS) {
  const Row row(params, blockIdx.x);
  u32 count = PARTS ? collect_parts(row) : 0;
  if (!PARTS || !is_enough(params, count)) count = list_candidates(row);
  if (THINNED && thin_out(row, count) < params.k) count = list_windows(row);
  write_best(row, count);
}
