// Lists the entries of each row that lie between two entries of its sample, and counts the rest.
//
// A thread keeps its finds in its own column of shared memory, which takes no atomic operation and
// no branch. Its warp moves them to the list whenever a column might not hold another tile.
// With MARKS it also marks the entries above a guess at the cut, which `pick` corrects.
#include "ranks/line.cuh"

constexpr u32 kTile = LOADS * kVector, kStep = THREADS * sizeof(Entry);

// One end of the bracket, which is open where the margin reaches past the sample.
__device__ inline Entry end_of(const Line& line, int side, double offset, Entry open) {
  const RankParams& params = line.params;
  const i64 count = params.sample_counts[line.number];
  const double place = params.place(0, count, offset);
  if (place < 0 || place >= count) return open;
  const u64 at = 2 * line.number + side;
  const Position index =
      INDEXED ? drawn_index(params.n, params.draws, params.sample_positions[at]) : 0;
  return entry_of(line.key(Key(params.sample_bits[at]) << kSpareBits), index);
}

RANK_KERNEL(filter, BLOCKS) {
  const u32 team = params.team, member = blockIdx.x % team;
  const Line line(params, blockIdx.x / team);
  Filtered& filtered = params.filtered[line.number];
  const Entry high = end_of(line, 0, params.high_offset, last_with(line.limits().high));
  const Entry low = end_of(line, 1, params.low_offset, first_with(params.least_key));
  Entry* const ends = params.bracketed + line.number * params.bracket_room;
  if (member == 0 && threadIdx.x == 0) {
    filtered.low = low, filtered.high = high;
    if (Filtered::kEnds) ends[0] = high, ends[1] = low;
  }

  Entry* const list = ends + Filtered::kEnds;
  Entry* const column = dynamic_shared<Entry>() + threadIdx.x;
  const u32 start = __cvta_generic_to_shared(column);
  u32 next = start;  // as a pointer this would take 64 bits, and twice the instructions
  Position count = 0, reached = 0, high_ties = 0, low_ties = 0;
  bool lists = INDEXED || low != high;  // to count is enough for ties, and once the list is full

  const auto flush = [&] {
    u32 mine = (next - start) / kStep;
    next = start;
    if (!lists) {
      high_ties += mine;  // which is wrong after a full list, but `pick` then ignores it all
      return;
    }
    // Ties with an end may be listed or counted, and only common ones would fill the list.
    // The first entry of each column is sample enough to tell whether they are.
    const bool starts_with_end = !INDEXED && mine && (column[0] == high || column[0] == low);
    if (!INDEXED && __any_sync(kAllLanes, starts_with_end)) {
      const u32 found = mine;
      mine = 0;
#pragma unroll 2
      for (u32 i = 0; i < found; ++i) {
        const Entry entry = column[i * THREADS];
        high_ties += entry == high, low_ties += entry == low;
        if (entry != high && entry != low) column[mine++ * THREADS] = entry;
      }
    }
    const u32 total = warp_sum(mine), most = warp_max(mine);
    u64 at = lane_id() == 0 && total ? atomicAdd(&filtered.listed, u64(total)) : 0;
    at = shuffle(at, 0);
    lists = Filtered::kEnds + at + total <= params.bracket_room;
    for (u32 i = 0; lists && i < most; ++i) {
      const u32 lanes = __ballot_sync(kAllLanes, i < mine);
      if (i < mine) list[at + __popc(lanes & (1u << lane_id()) - 1)] = column[i * THREADS];
      at += __popc(lanes);
    }
  };
  const Entry guess = Filtered{0, 0, 0, 0, 0, low, high}.guess();
  line.sift<LOADS>(
      {member * THREADS + threadIdx.x, team * THREADS}, MARKS,
      [&](Key rough, Position index) {
        const Key key = line.settled(rough);
        const Entry entry = entry_of(key, index);
        SKIPS_NAN ? add_if(params.is_counted(key), count) : void(++count);
        add_if(entry >= low, reached);
        if (low <= entry && entry <= high) {
          *static_cast<Entry*>(__cvta_shared_to_generic(next)) = entry;
          next += kStep;
        }
        return Verdict{entry > guess, false};
      },
      [](Key, Position) {},
      [&] {
        if (__any_sync(kAllLanes, next > start + (SLOTS - kTile) * kStep)) flush();
      });
  flush();

  __shared__ Position sums[4][kWarps];
  const Position own[] = {count, reached, high_ties, low_ties};  // as they stand in `Filtered`
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Position sum = warp_sum(own[i]);
    if (lane_id() == 0) sums[i][warp_id()] = sum;
  }
  __syncthreads();
  if (threadIdx.x < 4) {
    u64 sum = 0;
    for (const Position part : sums[threadIdx.x]) sum += part;
    if (sum) atomicAdd(&filtered.count + threadIdx.x, sum);
  }
}
