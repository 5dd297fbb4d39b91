// A block holds a whole row in its registers, lists hardly more than its winners, and sorts those.
// With DENSE, a good part of each thread's items are winners.
#include "binning/cut.cuh"
#include "sorting/distribute.cuh"

static_assert(CLUSTER == 1);

// The list must have room for a vector of ties beyond the k-th entry.
KERNEL(sort_binned, BLOCKS) {
  __shared__ u32 listed;
  if (threadIdx.x == 0) listed = 0;
  const Row row(params, blockIdx.x);
  const Share share(row);
  prefetch_later_row(row);
  const Cut<kCapacity, true> cut(share);
  if (cut.reached == 0) return row.pad(0);

  const Items items = cut.certain | cut.doubtful;
  u32* const indices = reinterpret_cast<u32*>(distribution().list);
  share.list<DENSE>(items, indices + atomicAdd(&listed, u32(__popc(items))));
  __syncthreads();

  // Reading the last entry again is cheaper than a branch, and lets the loads overlap.
  Held held;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    held.of[i] = row.entry_at(indices[smaller(held.place(i), cut.reached - 1)]);
  }
#pragma unroll
  for (int i = 0; i < HELD; ++i) held.of[i] = held.place(i) < cut.reached ? held.of[i] : 0;
  const Output output = row.output();
  const auto write = [&](u32 rank, Entry entry) { row.write(output, rank, entry); };
  row.pad(take_best(params, held, {cut.k, true}, write));
}
