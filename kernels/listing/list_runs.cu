// The one read of the input, which lists the entries of each row that reach a bound from its sorted
// sample. Each thread takes a run of a row. Where rows lie side by side in memory, as the columns
// of a matrix do, neighbouring threads take neighbouring rows, ACROSS of them.
#include "common/columns.cuh"
#include "common/row.cuh"
#include "common/team.cuh"

constexpr int kRun = kWarp;
constexpr u32 kFewHits = 64;  // in a warp, up to which each thread writes its own
constexpr int kAlong = THREADS / ACROSS;

// The elements of a run that reached the bound, and where in the row's list they go.
struct alignas(16) Hits {
  Entry* to;
  Position first;  // the run's first slot
  u32 reached;
};

// The block's dynamic shared memory. The odd pitch lets lanes go across runs, or along one.
struct Runs {
  Hits hits[THREADS];
  Key keys[THREADS][kRun + 1];
};

// Ties with the bound are let in up to the end of its run, so that a run needs only one key.
__device__ inline Entry bound_of(const Row& row) {
  const KernelParams& params = row.params;
  if (!params.low_rank) return 1;
  const Entry drawn = params[params.splitters][(row.number + 1) * params.low_rank - 1];
  const Position end = ((slot_in(params, drawn) - row.begin) | (kRun - 1)) + row.begin;
  return make_entry(params, key_in(params, drawn), smaller(end, row.end - 1));
}

// Loads the elements at `first`, `first + step` and so on, as far as the row goes.
__device__ inline void load_spaced(const Row& row, Position first, u32 step, Bits (&loaded)[kRun]) {
  const Bits* element = row.address(first);
  if (first + (kRun - 1) * step < row.n) {
#pragma unroll
    for (int i = 0; i < kRun; ++i, element += step * row.stride()) loaded[i] = *element;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i, element += step * row.stride()) {
    loaded[i] = first + i * step < row.n ? *element : 0;
  }
}

// Keeps the raw keys of the run from `first` on, and says which of them reach the row's bound.
__device__ inline u32 read_run(const Row& row, Position first) {
  const KernelParams& params = row.params;
  Runs& runs = *dynamic_shared<Runs>();
  // A warp whose runs follow each other reads them together, with a lane for each place in a run.
  constexpr bool kTogether = ACROSS == 1;
  Bits loaded[kRun];
  load_spaced(row, first - kTogether * lane_id() * (kRun - 1), kTogether ? kRun : 1, loaded);
  const Entry bound = bound_of(row);
  if (first == 0) params[params.brackets][row.number] = {bound, all_entries(params).high};

  Key keys[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    keys[i] = raw_key(params, Key(loaded[i]) << kSpareBits);
    (kTogether ? runs.keys[warp_id() * kWarp + i][lane_id()] : runs.keys[threadIdx.x][i]) = keys[i];
  }
  if (kTogether) __syncwarp();

  const Key last = key_in(params, bound);
  const bool past = first + row.begin > slot_in(params, bound);
  if (first >= row.n || (past && last == Key(params.ceiling))) return 0;
  const Key needed = last + past <= Key(params.floor) ? 0 : (last + past) << kSpareBits;
  u32 reached = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if ((kTogether ? runs.keys[threadIdx.x][i] : keys[i]) >= needed) reached |= 1u << i;
  }
  return reached & kAllLanes >> (kRun - smaller<Position>(row.n - first, kRun));
}

__device__ inline void list_hits(const KernelParams& params, Hits hits) {
  Runs& runs = *dynamic_shared<Runs>();
  const auto entry_of = [&](int thread, Position first, int i) {
    return make_entry(params, settle(params, runs.keys[thread][i]), first + i);
  };
  if (warp_sum<u32>(__popc(hits.reached)) <= kFewHits) {
#pragma unroll 1
    for (; hits.reached; hits.reached &= hits.reached - 1) {
      *as_one_address(hits.to++) = entry_of(threadIdx.x, hits.first, __ffs(hits.reached) - 1);
    }
    return;
  }
  // With many hits the warp takes its runs in turn, so that it writes whole sectors.
  runs.hits[threadIdx.x] = hits;
  __syncwarp();
  const u32 lower_lanes = (1u << lane_id()) - 1;
#pragma unroll 8
  for (int i = 0; i < kWarp; ++i) {
    const int thread = warp_id() * kWarp + i;
    const Hits run = runs.hits[thread];
    const Entry entry = entry_of(thread, run.first, lane_id());
    Entry* const to = as_one_address(run.to) + __popc(run.reached & lower_lanes);
    if (run.reached >> lane_id() & 1) *to = entry;
  }
}

KERNEL(list_runs, BLOCKS) {
  __shared__ u32 counts[ACROSS];
  __shared__ Position reserved[ACROSS];
  const ColumnTile tile(params);
  const u32 across = threadIdx.x % ACROSS;
  const u64 number = tile.first_row + across;
  const Position first = (Position(tile.slab) * kAlong + threadIdx.x / ACROSS) * kRun;
  if (threadIdx.x < ACROSS) counts[across] = 0;
  __syncthreads();

  const Row row(params, smaller(number, params.rows - 1));
  const u32 reached = number < params.rows ? read_run(row, first) : 0;
  const u32 before = reached ? atomicAdd(&counts[across], u32(__popc(reached))) : 0;
  __syncthreads();
  if (threadIdx.x < ACROSS) {
    const Position count = counts[across];
    reserved[across] = count ? atomicAdd(&tally_of(params, number)->candidates, count) : 0;
  }
  __syncthreads();

  const Position place = reserved[across] + before;
  const bool fits = place + __popc(reached) <= params.capacity;
  Entry* const to = params[params.candidates] + number * params.capacity + place;
  list_hits(params, {to, first + row.begin, fits ? reached : 0});
}
