// One level of a sample sort: deals the source, or each bucket of the level above, into FANOUT
// buckets. A block groups a tile of entries by bucket in shared memory, so that it reserves room
// once in each bucket and writes runs. What lies below the last splitter is dropped.
#include "sorting/lists.cuh"

constexpr u32 kTile = HELD * THREADS;
static_assert(FANOUT <= THREADS, "a thread reserves the room in one bucket");

// The block's dynamic shared memory.
struct Dealing {
  Entry grouped[kTile];
  Entry splitters[FANOUT];  // the last of them, and then a search tree of the others
  Entry* targets[FANOUT];   // where place 0 of `grouped` would go; null if there is no room
  // These turn into the buckets' first places in `grouped`. Each lane has one more for what it
  // drops.
  u32 counts[FANOUT + kWarp];
  unsigned short bucket_at[kTile];
};

// The least entry of a bucket of this level. Buckets past the last one stay empty.
__device__ inline Entry splitter(const Row& row, u64 bucket, Position source_length) {
  const KernelParams& params = row.params;
  const u64 finest = smaller((bucket + 1) * params.finest_per_bucket, params.finest_buckets);
  const u64 rank = finest * u32(float(params.bucket_times_draws) / source_length);
  if (rank >= params.splitter_room) return 1;
  return params[params.splitters][row.number * params.splitter_room + rank];
}

// Which bucket's splitter a node holds. Node 1 is the root, and node i has children 2i and 2i + 1.
__device__ inline u32 bucket_of_node(u32 node) {
  if (node == 0) return FANOUT - 1;
  return (2 * node + 1) * (FANOUT >> bit_width(node)) % FANOUT - 1;
}

KERNEL(partition, BLOCKS) {
  join_chain();
  Dealing& shared = *dynamic_shared<Dealing>();
  const u32 tiles = params.blocks_per_row, parents = ceil_div<u32>(params.bucket_count, FANOUT);
  const u32 parent = blockIdx.x / tiles % parents;
  const Row row(params, blockIdx.x / tiles / parents);
  const BucketCounters counters(row);
  Position* const sizes = counters.sizes(params.finer_buckets);

  const Unsorted source = Unsorted::source_of(row);
  Unsorted from = source;
  if (parents > 1) {
    const Position size = sizes[params.bucket_count + parent];
    const bool overflowed = size > params.parent_room;
    if (overflowed && threadIdx.x == 0) counters.miscounted() = 1;
    from = {params[params.parents] + (row.number * parents + parent) * params.parent_room,
            overflowed ? 0 : size};
  }
  const Position first = Position(blockIdx.x % tiles) * kTile;
  if (first >= from.length) return;
  Entry held[HELD];
  from.load(row, first, held);
  const u32 first_bucket = parent * FANOUT, my_bucket = first_bucket + threadIdx.x;
  if (threadIdx.x < FANOUT) {
    const u32 bucket = first_bucket + bucket_of_node(threadIdx.x);
    shared.splitters[threadIdx.x] = splitter(row, bucket, source.length);
    shared.counts[threadIdx.x] = 0;
  }
  if (threadIdx.x < kWarp) shared.counts[FANOUT + threadIdx.x] = kTile;
  __syncthreads();

  u32 buckets[HELD], arrivals[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    u32 node = 1;
#pragma unroll
    for (u32 width = 1; width < FANOUT; width *= 2) {
      node = 2 * node + (held[i] < shared.splitters[node]);
    }
    buckets[i] = node - FANOUT;
  }
  const Entry least = shared.splitters[0];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (held[i] < least) buckets[i] = FANOUT + lane_id();
    arrivals[i] = atomicAdd(&shared.counts[buckets[i]], 1u);
  }
  __syncthreads();

  __shared__ u32 total;
  const u32 count = threadIdx.x < FANOUT ? shared.counts[threadIdx.x] : 0;
  const Position reserved = count ? atomicAdd(&sizes[my_bucket], Position(count)) : 0;
  const u32 before = block_exclusive_sum(count);
  if (threadIdx.x < FANOUT) shared.counts[threadIdx.x] = before;
  if (threadIdx.x == FANOUT - 1) total = before + count;
  __syncthreads();

#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const u32 place = shared.counts[buckets[i]] + arrivals[i];
    if (place < kTile) shared.grouped[place] = held[i], shared.bucket_at[place] = buckets[i];
  }
  if (threadIdx.x < FANOUT) {
    Entry* const bucket = params[params.buckets] +
                          (row.number * params.bucket_count + my_bucket) * params.bucket_room;
    const bool fits = reserved + count <= params.bucket_room;
    shared.targets[threadIdx.x] = fits ? bucket + reserved - before : nullptr;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const u32 place = i * THREADS + threadIdx.x;
    if (place >= total) break;
    Entry* const target = shared.targets[shared.bucket_at[place]];
    if (target) as_one_address(target)[place] = shared.grouped[place];
  }
}
