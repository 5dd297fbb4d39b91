// A block selects and sorts one row's winners, for a k of some hundreds or thousands.
// With PARTS, the blocks of `sift_parts.cu` have shared the read between them.
// With THINNED, the winners are those of approximate top-k.
#include "sieving/sieve.cuh"
#include "sieving/thin.cuh"

// Counts the hits of all the parts, and lists them if they fit. A warp takes a batch at a time.
__device__ u32 collect_parts(const Row& row) {
  constexpr u32 kBatch = HELD * kWarp;
  __shared__ u32 count;
  const KernelParams& params = row.params;
  const u32 parts = params.parts, sharers = larger(kWarps / parts, 1u);
  const u32 first_part = warp_id() / sharers, skipped = warp_id() % sharers * kBatch;
  const auto number_of = [&](u32 part) { return row.number * parts + part; };
  const auto hits_of = [&](u32 part) {
    return params[params.partials] + number_of(part) * kCapacity;
  };
  // A first batch is read before its size is known, and must not wait for what nobody has written.
  for (u32 part = first_part; part < parts && lane_id() == 0; part += kWarps) {
    prefetch(hits_of(part) + skipped, kBatch * sizeof(Entry));
  }
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  wait_for_earlier_kernel();

#pragma unroll 1
  for (u32 part = first_part; part < parts; part += kWarps) {
    const u32 size = __ldcg(params[params.tallies] + number_of(part));
    u32 done = skipped;
#pragma unroll 1
    do {
      const Entry* const mine = hits_of(part) + done % kCapacity + lane_id();
      Entry some[HELD];
#pragma unroll
      for (int i = 0; i < HELD; ++i) some[i] = mine[i * kWarp];
      const u32 batch = smaller(larger(size, done) - done, kBatch);
      const u32 first = __shfl_sync(kAllLanes, lane_id() ? 0 : atomicAdd(&count, batch), 0);
      if (first + batch > kCapacity) continue;
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        const u32 place = i * kWarp + lane_id();
        if (place < batch) distribution().list[first + place] = some[i];
      }
    } while ((done += sharers * kBatch) < size);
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
