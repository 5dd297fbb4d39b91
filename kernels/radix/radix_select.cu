// The full radix select, for any k. It works on the candidates that an earlier kernel left, or else
// on the row itself. That is also the fallback where a sample misled the filter, so no winner is
// ever dropped.
//
// A team of blocks narrows the k-th entry down to a bin of at most FEW entries. Then one block
// finishes alone, because a barrier between blocks costs more than its whole pass over those.
#include "common/radix.cuh"
#include "common/sort.cuh"
#include "common/team.cuh"
#include "radix/outbox.cuh"

// The entries still in doubt, and how many winners have been kept before them.
struct Rest {
  const Entry* list;
  Position count, kept;
  Range range;
};

// Keeps what lies above the k-th entry's bin. Returns the bin's entries, to one block of the team.
template <class Source>
__device__ Rest narrow_down(const Row& row, const Source& source, Range range, Position kept) {
  const KernelParams& params = row.params;
  const u32 blocks = params.blocks_per_row;
  const u32 size = smaller<Position>(blocks, ceil_div<Position>(source.count, 2 * THREADS));
  Team team{blockIdx.x % blocks, size, tally_of(params, row.number)};
  if (team.rank >= size) return {};

  const Bin bin = radix_narrow(source, team, range, params.k - kept,
                               [](const Bin& bin) { return bin.reached - bin.above <= FEW; });
  Entry* const doubtful = params[params.doubtful] + row.number * FEW;
  auto above = outbox(0, &team.tally->above, [&](Position place, Entry entry) {
    if (kept + place < params.k) row.keep(kept + place, entry);
  });
  auto within = outbox(1, &team.tally->within, [&](Position place, Entry entry) {
    if (place < FEW) doubtful[place] = entry;
  });
  source.for_each_batch(team, [&](const auto& batch) {
    bool any = false;
#pragma unroll
    for (const Entry entry : batch) any |= entry >= bin.range.low;
    if (!__any_sync(kAllLanes, any)) return;
#pragma unroll
    for (const Entry entry : batch) {
      above.offer(entry, entry > bin.range.high);
      within.offer(entry, bin.range.holds(entry));
    }
  });
  close(above, within);
  if (!team.leave()) return {};
  return {doubtful, bin.reached - bin.above, kept + bin.above, bin.range};
}

__device__ void finish_alone(const Row& row, const Rest& rest) {
  const Position wanted = row.params.k - rest.kept;
  if (rest.count <= smaller(THREADS, kQuickToSort)) {
    Entry* const list = dynamic_shared<Entry>();
    if (threadIdx.x < rest.count) list[threadIdx.x] = rest.list[threadIdx.x];
    __syncthreads();
    const Entry* sorted = block_sort(list, list + THREADS, rest.count);
    if (threadIdx.x < wanted) row.keep(rest.kept + threadIdx.x, sorted[threadIdx.x]);
    return;
  }

  __shared__ Position written;
  if (threadIdx.x == 0) written = 0;
  const auto source = list_of(rest.list, rest.count);
  const Range tight = range_of(row.params, source);
  const Range range{larger(rest.range.low, tight.low), smaller(rest.range.high, tight.high)};
  const Entry threshold = radix_threshold(source, range, wanted, wanted);
  for_each(source, Block{}, [&](Entry entry) {
    if (entry < threshold) return;
    const Position place = atomicAdd(&written, Position(1));
    if (place < wanted) row.keep(rest.kept + place, entry);
  });
}

KERNEL(radix_select, BLOCKS) {
  const Row row(params, blockIdx.x / u32(params.blocks_per_row));
  Rest rest{params[params.candidates] + row.number * params.capacity, Position(params.capacity), 0,
            all_entries(params)};
  if (params.filtered) {
    const Tally* tally = tally_of(params, row.number);
    rest = {rest.list, tally->candidates, tally->certain, params[params.brackets][row.number]};
  }
  const bool misled =
      rest.count > params.capacity || rest.kept > params.k || rest.kept + rest.count < params.k;
  if (rest.kept == params.k || (params.passed_on && !misled)) return;

  if (misled) {
    // With padding after it, even a short row has a k-th entry.
    const auto whole_row = entries(row.n + (kMayFallShort ? params.k : 0), [&](Position i) {
      return kMayFallShort && i >= row.n ? row.padding(i - row.n) : row.entry_at(i);
    });
    rest = narrow_down(row, whole_row, all_entries(params), 0);
  } else if (rest.count > FEW) {
    rest = narrow_down(row, list_of(rest.list, rest.count), rest.range, rest.kept);
  } else if (blockIdx.x % u32(params.blocks_per_row) > 0) {
    return;
  }
  if (!rest.count) return;
  finish_alone(row, rest);
  // The winners have taken the list's place. A block that reads this late has no part to play.
  if (params.passed_on && threadIdx.x == 0) tally_of(params, row.number)->candidates = params.k;
}
