// The one read of the input, which lists the entries of each row that reach a bound from its sorted
// sample. In each of a block's `params.turns`, a thread takes one run of a row. Where rows lie side
// by side in memory, as the columns of a matrix do, ACROSS neighbouring threads take one each.
#include "common/columns.cuh"
#include "common/row.cuh"
#include "common/team.cuh"

constexpr int kRun = kWarp;
constexpr Position kTurn = THREADS / ACROSS * kRun;  // elements of each row
constexpr u32 kFewHits = 64;  // in a warp, up to which each thread writes its own
// A warp whose runs follow each other reads them together, with a lane for each place in a run.
constexpr bool kTogether = ACROSS == 1;

// The elements of a run that reached the bound, and where in the row's list they go.
struct alignas(16) Hits {
  Entry* to;
  Position first;  // the run's first slot
  u32 reached;
};

// The block's dynamic shared memory. The odd pitch lets lanes go across runs, or along one.
struct Runs {
  Hits hits[THREADS];
  Key keys[THREADS][kRun + 1];  // raw
};

__device__ inline Runs& runs() { return *dynamic_shared<Runs>(); }

// Ties with the bound are let in up to the end of its run, so that a run needs only one key.
__device__ inline Entry bound_of(const Row& row) {
  const KernelParams& params = row.params;
  if (!params.low_rank) return 1;
  const Entry drawn = params[params.splitters][(row.number + 1) * params.low_rank - 1];
  const Position end = ((slot_in(params, drawn) - row.begin) | (kRun - 1)) + row.begin;
  return make_entry(params, key_in(params, drawn), smaller(end, row.end - 1));
}

// Loads this thread's part, where its own run starts at `first`.
__device__ inline void load_runs(const Row& row, Position first, Bits (&loaded)[kRun]) {
  constexpr u32 kStep = kTogether ? kRun : 1;
  first -= kTogether * lane_id() * (kRun - 1);
  const Bits* element = row.address(first);
  if (first + (kRun - 1) * kStep < row.n) {
#pragma unroll
    for (int i = 0; i < kRun; ++i, element += kStep * row.stride()) loaded[i] = *element;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i, element += kStep * row.stride()) {
    loaded[i] = first + i * kStep < row.n ? *element : 0;
  }
}

// Keeps the loaded keys, and says which of the run from `first` on reach the bound.
__device__ inline u32 sift_run(const Row& row, Position first, Entry bound,
                               const Bits (&loaded)[kRun]) {
  const KernelParams& params = row.params;
  const Hurdle hurdle(params, bound, first + row.begin);
  u32 reached = 0;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const Key key = raw_key_of(params, loaded[i]);
    runs().keys[kTogether ? warp_id() * kWarp + i : threadIdx.x][kTogether ? lane_id() : i] = key;
    if (!kTogether && key >= hurdle.raw_key) reached |= 1u << i;
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; kTogether && i < kRun; ++i) {
    if (runs().keys[threadIdx.x][i] >= hurdle.raw_key) reached |= 1u << i;
  }
  if (first >= row.n || !hurdle.is_possible) return 0;
  return reached & kAllLanes >> (kRun - smaller<Position>(row.n - first, kRun));
}

// The first of `count` places in the row's list. The block reserves once for each of its rows.
__device__ inline Position reserve(const Row& row, u32 count, u32 (&counts)[ACROSS]) {
  __shared__ Position reserved[ACROSS];
  const u32 across = threadIdx.x % ACROSS, before = count ? atomicAdd(&counts[across], count) : 0;
  __syncthreads();
  if (const Position total = threadIdx.x < ACROSS ? atomicExch(&counts[across], 0u) : 0) {
    reserved[across] = atomicAdd(&tally_of(row.params, row.number)->candidates, total);
  }
  __syncthreads();
  return count ? reserved[across] + before : 0;
}

__device__ inline void list_hits(const KernelParams& params, Hits hits) {
  const auto entry_of = [&](int thread, Position first, int i) {
    return make_entry(params, settle(params, runs().keys[thread][i]), first + i);
  };
  if (warp_sum<u32>(__popc(hits.reached)) <= kFewHits) {
#pragma unroll 1
    for (; hits.reached; hits.reached &= hits.reached - 1) {
      *as_one_address(hits.to++) = entry_of(threadIdx.x, hits.first, __ffs(hits.reached) - 1);
    }
    return;
  }
  // With many hits the warp takes its runs in turn, so that it writes whole sectors.
  runs().hits[threadIdx.x] = hits;
  __syncwarp();
  const u32 lower_lanes = (1u << lane_id()) - 1;
#pragma unroll 8
  for (int i = 0; i < kWarp; ++i) {
    const int thread = warp_id() * kWarp + i;
    const Hits run = runs().hits[thread];
    const Entry entry = entry_of(thread, run.first, lane_id());
    Entry* const to = as_one_address(run.to) + __popc(run.reached & lower_lanes);
    if (run.reached >> lane_id() & 1) *to = entry;
  }
}

KERNEL(list_runs, BLOCKS) {
  join_chain();
  __shared__ u32 counts[ACROSS];
  const ColumnTile tile(params);
  const u64 number = tile.first_row + threadIdx.x % ACROSS;
  const Row row(params, smaller(number, params.rows - 1));
  const Position start = tile.slab * params.turns * kTurn, mine = threadIdx.x / ACROSS * kRun;
  const Position end = smaller<u64>(start + params.turns * kTurn, params.n);
  Bits loaded[kRun];
  load_runs(row, start + mine, loaded);

  const Entry bound = bound_of(row);
  if (start + mine == 0 && number < params.rows) {
    params[params.brackets][number] = {bound, all_entries(params).high};
  }
  if (threadIdx.x < ACROSS) counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 1
  for (Position turn = start; turn < end; turn += kTurn) {
    u32 reached = sift_run(row, turn + mine, bound, loaded);
    if (number >= params.rows) reached = 0;
    if (turn + kTurn < end) load_runs(row, turn + kTurn + mine, loaded);

    const Position place = reserve(row, __popc(reached), counts);
    if (place + __popc(reached) > params.capacity) reached = 0;
    Entry* const list = params[params.candidates] + row.number * params.capacity;
    list_hits(params, {list + place, turn + mine + row.begin, reached});
  }
}
