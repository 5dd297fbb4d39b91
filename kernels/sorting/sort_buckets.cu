// A block sorts one bucket of a sample sort, or else the whole of a short row or list.
#include "common/gather.cuh"
#include "sorting/distribute.cuh"
#include "sorting/lists.cuh"

// A block's work: the best `count` entries of `from` after its best `skipped`, for the ranks of the
// result from `first` on.
struct Share {
  u64 row;
  Unsorted from;
  Position skipped, first, count;
};

__device__ inline const Entry* own_bucket(const KernelParams& params) {
  return params[params.buckets] + blockIdx.x * params.bucket_room;
}

// How many entries the earlier buckets hold: the earlier siblings of the bucket and its ancestors.
__device__ inline Position entries_before(const Row& row, u32 bucket) {
  const u32 fanout = row.params.fanout, bits = bit_width(fanout - 1);
  const Position* sizes = BucketCounters(row).sizes(0);
  Position mine = 0;
  for (u32 count = row.params.finest_buckets; bucket > 0; bucket >>= bits) {
#pragma unroll 4
    for (u32 sibling = (bucket & -fanout) + lane_id(); sibling < bucket; sibling += kWarp) {
      mine += sizes[sibling];
    }
    sizes += count, count = (count + fanout - 1) >> bits;
  }
  return warp_sum(mine);
}

// Wherever a sample has misled, the block goes back to what was sampled. That is slow, but right.
__device__ inline Share share_of_list(const Row& row) {
  const Position wanted = row.params.wanted;
  const Unsorted source = Unsorted::source_of(row);
  const bool is_complete = wanted <= source.length && source.length <= row.params.source_room;
  return {row.number, is_complete ? source : Unsorted{nullptr, row.n}, 0, 0, wanted};
}

__device__ inline Share share_of_bucket(const Row& row, u32 bucket) {
  const KernelParams& params = row.params;
  const Position wanted = params.wanted, buckets = params.finest_buckets;
  const BucketCounters counters(row);
  const bool miscounted = counters.miscounted();
  Position size = counters.sizes(0)[bucket], first = entries_before(row, bucket);
  if (miscounted) size = ceil_div(wanted, buckets), first = bucket * size;
  const Position rest = wanted - smaller(first, wanted);
  const Position count = bucket == buckets - 1 ? rest : smaller(size, rest);
  if (miscounted || size > params.bucket_room || size < count) {
    return {row.number, Unsorted::source_of(row), first, first, count};
  }
  return {row.number, {own_bucket(params), size}, 0, first, count};
}

__device__ inline Share find_share(const KernelParams& params) {
  if constexpr (!BUCKETS) return share_of_list(Row(params, blockIdx.x));
  __shared__ Share share;
  // The bucket is on its way while its size is found.
  if (threadIdx.x == THREADS - 1) prefetch(own_bucket(params), kCapacity / 2 * sizeof(Entry));
  if (warp_id() == 0) {
    const u32 buckets = params.finest_buckets;
    const Share found = share_of_bucket(Row(params, blockIdx.x / buckets), blockIdx.x % buckets);
    if (lane_id() == 0) share = found;
  }
  __syncthreads();
  return share;
}

__device__ inline void sort_held(const Row& row, Held& held, Position first, u32 count) {
  const KernelParams& params = row.params;
  Entry* const ranked = params[params.ranked] + row.number * params.wanted + first;
  const Output output = row.output(first);
  const Wanted wanted{count, TO_LIST || BUCKETS || params.sorted};
  take_best(params, held, wanted, [&](u32 rank, Entry entry) {
    if constexpr (TO_LIST) {
      ranked[rank] = entry;
    } else {
      row.write(output, rank, entry);
    }
  });
}

// Lists the `count` entries that come after the best `skipped`.
__device__ inline void list_ranks(const Row& row, Unsorted from, Position skipped, u32 count) {
  const KernelParams& params = row.params;
  Range range = all_entries(params);
  const auto within = entries(from.length, [&](Position i) {
    const Entry entry = from.at(row, i);
    return entry <= range.high ? entry : 0;
  });
#pragma unroll 1
  for (int step = !skipped; step < 2; ++step) {
    const Position best = step ? count : skipped;
    __syncthreads();
    const Entry least = radix_threshold(within, range_of(params, within), best, best);
    (step ? range.low : range.high) = least - !step;
  }
  gather(within, range.low, distribution().list, kCapacity);
}

// For the rare share that is too long for the block.
__device__ __noinline__ void sort_in_pieces(const KernelParams& params, Share share) {
  const Row row(params, share.row);
#pragma unroll 1
  for (Position done = 0; done < share.count; done += kCapacity) {
    const u32 count = smaller<Position>(share.count - done, kCapacity);
    list_ranks(row, share.from, share.skipped + done, count);
    Held held;
    held.load(count);
    sort_held(row, held, share.first + done, count);
  }
}

KERNEL(sort_buckets, BLOCKS) {
  join_chain();
  const Share share = find_share(params);
  if (share.count == 0) return;
  if (share.from.length > kCapacity || share.skipped) return sort_in_pieces(params, share);
  const Row row(params, share.row);
  Held held;
  share.from.load(row, 0, held.of);
  sort_held(row, held, share.first, share.count);
}
