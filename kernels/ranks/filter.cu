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
  const Entry high = end_of(line, 0, params.high_offset, kLastEntry);
  const Entry low = end_of(line, 1, params.low_offset, first_with(params.least_key));
  if (member == 0 && threadIdx.x == 0) filtered.low = low, filtered.high = high;

  Entry* const list = params.bracketed + line.number * params.bracket_room;
  Entry* const column = dynamic_shared<Entry>() + threadIdx.x;
  const u32 start = __cvta_generic_to_shared(column);
  u32 next = start;  // as a pointer this would take 64 bits, and twice the instructions
  Position count = 0, reached = 0, unlisted = 0;
  bool lists = low != high;  // to count is enough for equal entries, and once the list is full

  const auto flush = [&] {
    const u32 mine = (next - start) / kStep;
    next = start;
    if (!lists) {
      unlisted += mine;
      return;
    }
    const u32 total = warp_sum(mine), most = warp_max(mine);
    u64 at = lane_id() == 0 && total ? atomicAdd(&filtered.listed, u64(total)) : 0;
    at = shuffle(at, 0);
    lists = at + total <= params.bracket_room;
    for (u32 i = 0; lists && i < most; ++i) {
      const u32 lanes = __ballot_sync(kAllLanes, i < mine);
      if (i < mine) list[at + __popc(lanes & (1u << lane_id()) - 1)] = column[i * THREADS];
      at += __popc(lanes);
    }
  };
  const Entry guess = Filtered{0, 0, 0, low, high}.guess();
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

  __shared__ Position sums[3][kWarps];
  count = warp_sum(count), reached = warp_sum(reached), unlisted = warp_sum(unlisted);
  if (lane_id() == 0) {
    sums[0][warp_id()] = count, sums[1][warp_id()] = reached, sums[2][warp_id()] = unlisted;
  }
  __syncthreads();
  if (threadIdx.x < 3) {
    u64 sum = 0;
    for (const Position part : sums[threadIdx.x]) sum += part;
    if (sum) atomicAdd(&filtered.count + threadIdx.x, sum);
  }
}
