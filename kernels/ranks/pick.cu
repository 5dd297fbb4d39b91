// Finds the entries at given ranks of each row. All ranks share two passes: one counts the entries
// into bins, and one lists those of the bins that hold a rank. A bin that is too full to list gets
// two more passes, unless its entries are all equal.
//
// A block takes ROWS neighbouring rows. In a pass its threads take turns among the rows, which
// suits rows that lie side by side. Between passes each row has a *crew* of whole warps.
// With TEAMED, several blocks share the passes, and leave the lists to a RESUMED launch.
#include "ranks/bins.cuh"
#include "ranks/source.cuh"

constexpr int kCrew = THREADS / ROWS, kCrewWarps = kCrew / kWarp;
constexpr int kBins = kCrew * BINS_PER_THREAD;
constexpr int kPitch = kBins + 4;  // with a spare bin, and so that rows do not share their banks
constexpr int kTargets = RESUMED ? 1 : 2 * PLACES;

enum Stage : u32 { kSought, kWaiting, kFound };

// A rank that is looked for. Of those in one bin, one *leads*, and keeps the records of the bin.
struct Target {
  Range range;          // which holds it
  Position rank;        // within the range
  Position inner_rank;  // within the bin
  Position size, start, cursor;
  Key least, most;  // of a bin that is not listed
  u32 bin, leader;
  Stage stage;
  bool listed;
};

struct RowState {
  Range range;  // that the current passes read
  Binning binning;
  Position used;  // of a team's list
  bool idle;
  Target targets[kTargets];
  Entry drawn[4][kCrewWarps];
  Position totals[kCrewWarps];
};

struct alignas(16) OwnBins { Position of[BINS_PER_THREAD]; };

__shared__ RowState states[ROWS];

struct Picker {
  const RankParams& params;
  const u64 group;
  const u32 member, team;  // this block's place in its team, and their number
  const int targets = RESUMED ? 1 : params.length;
  const u64 rows = params.rows * (RESUMED ? params.length : 1);

  const int crew = ROWS == 1 ? 0 : threadIdx.x / kCrew, in_crew = threadIdx.x % kCrew;
  const int read = threadIdx.x % ROWS;  // the row that this thread reads
  // Past the last row, a crew does the work of that one again, and keeps it to itself.
  const u64 slot = group * ROWS + crew;
  const Source own{params, smaller(slot, rows - 1)};
  const bool writes = slot < rows && member == 0;
  RowState& state = states[crew];
  u32 round = 0;

  __device__ void run() {
    if (RESUMED && own.size == 0) return;
    const Source source{params, smaller(group * ROWS + read, rows - 1)};
    own_bins() = {};
    choose_binning();
    for (;; ++round) {
      __syncthreads();
      count(ROWS == 1 ? own : source);
      __syncthreads();
      find_bins();
      __syncthreads();
      share_out_list();
      __syncthreads();
      collect(ROWS == 1 ? own : source);
      __syncthreads();
      if constexpr (TEAMED) share_extremes();
      if (!__syncthreads_or(settle_targets())) return;
      own_bins() = {};
      if (in_crew == 0) choose_next_range();
    }
  }

 private:
  // Dynamic shared memory has the bins, and then the lists or, in a team, the block's own offsets.
  __device__ Position* bins_of(int row) const { return dynamic_shared<Position>() + row * kPitch; }
  __device__ OwnBins& own_bins(int set = 0) const {
    return reinterpret_cast<OwnBins*>(bins_of(set * ROWS + crew))[in_crew];
  }
  __device__ Entry* list_of(int row) const {
    if constexpr (TEAMED) return params.lists + (group * ROWS + row) * params.list_room;
    return reinterpret_cast<Entry*>(bins_of(ROWS)) + row * Position(params.list_room);
  }

  template <class Visit> __device__ void pass(const Source& source, Visit visit) const {
    const Position reader = member * kCrew + threadIdx.x / ROWS, readers = team * kCrew;
    if (ROWS == 1 || !states[read].idle) source.for_each(reader, readers, visit);
  }

  // Entries outside the range go to a spare bin of each row, which is cheaper than a branch.
  __device__ void count(const Source& source) const {
    const Binning binning = states[read].binning;
    const Entry low = states[read].range.low, width = states[read].range.high - low;
    Position* const bins = bins_of(read);
    pass(source, [&](Entry entry) {
      atomicAdd(&bins[entry - low <= width ? binning.of(entry) : kBins], Position(1));
    });
  }

  // The bins of a single pair are neighbours, so one comparison rules out almost every entry.
  __device__ void collect(const Source& source) const {
    RowState& theirs = states[read];
    const Binning binning = theirs.binning;
    Range range = theirs.range;
    if (PLACES == 1 && theirs.targets[0].stage == kSought) {
      range.high = smaller(range.high, binning.range_of(theirs.targets[0].bin).high);
    }
    if (PLACES == 1 && theirs.targets[targets - 1].stage == kSought) {
      range.low = larger(range.low, binning.range_of(theirs.targets[targets - 1].bin).low);
    }
    const Position* const bins = bins_of(read);
    pass(source, [&](Entry entry) {
      const bool is_inside = entry - range.low <= range.high - range.low;
      if (PLACES == 1 && !is_inside) return;
      const Position mark = bins[binning.of(entry)];
      if (mark && is_inside) keep(theirs.targets[mark - 1], entry);
    });
  }

  // The bins cover a small sample, but for its gap around zero.
  __device__ void choose_binning() {
    const Key zero = own.line.key(0);
    Entry ends[4] = {};  // the top, the gap's bottom, and the complements of the other two
#pragma unroll
    for (int i = 0; i < DRAWS; ++i) {
      Entry entry;
      if (!own.draw(DRAWS * kCrew, i * kCrew + in_crew, entry)) continue;
      ends[0] = larger(ends[0], entry), ends[3] = larger<Entry>(ends[3], ~entry);
      if (key_in(entry) + 1 < zero) ends[1] = larger(ends[1], entry);
      if (key_in(entry) > zero + 1) ends[2] = larger<Entry>(ends[2], ~entry);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ends[i] = warp_max(ends[i]);
      if (kCrewWarps > 1 && lane_id() == 0) state.drawn[i][in_crew / kWarp] = ends[i];
    }
    if constexpr (kCrewWarps > 1) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 4; ++i) ends[i] = warp_max(state.drawn[i][lane_id() % kCrewWarps]);
    }
    if (in_crew > 0) return;
    const Entry top = larger<Entry>(ends[0], ~ends[3]), bottom = smaller<Entry>(ends[0], ~ends[3]);
    const Entry gap_top = smaller<Entry>(~ends[2], top), gap_bottom = larger(ends[1], bottom);
    state.binning = Binning::over(top, gap_top, gap_bottom, bottom, kBins);
    state.range = {first_with(params.least_key), kLastEntry}, state.used = 0, state.idle = false;
  }

  // Leaves in each bin 0, or one more than the number of the target that leads it.
  __device__ void find_bins() {
    OwnBins counts = own_bins();
    own_bins() = {};
    if constexpr (TEAMED) sum_over_team(counts);
    Position sum = 0;
#pragma unroll
    for (const Position count : counts.of) sum += count;
    const Position through = warp_inclusive_sum(sum);
    Position before = through - sum, total = shuffle(through, kWarp - 1);
    if constexpr (kCrewWarps > 1) {
      if (lane_id() == 0) state.totals[in_crew / kWarp] = total;
      __syncthreads();
      const Position theirs = lane_id() < kCrewWarps ? state.totals[lane_id()] : 0;
      before += warp_sum(lane_id() < in_crew / kWarp ? theirs : Position(0));
      total = warp_sum(theirs);
    }
    if (round == 0) {
      start_targets(total);
      __syncthreads();
    }

    for (int t = 0; t < targets; ++t) {
      Target& target = state.targets[t];
      Position rank = target.rank - before, size = 0;
      if (target.stage != kSought || rank >= sum) continue;
      u32 bin = in_crew * BINS_PER_THREAD;
#pragma unroll
      for (const Position count : counts.of) {
        if (size == 0 && rank < count) size = count;
        if (size == 0) rank -= count, ++bin;
      }
      Position& mark = bins_of(crew)[bin];
      if (mark == 0) mark = t + 1;
      target.leader = mark - 1, target.bin = bin, target.size = size, target.inner_rank = rank;
    }
  }

  __device__ void start_targets(Position total) {
    if (!RESUMED && writes && in_crew == 0) params.counts[slot] = own.is_listed() ? own.count : total;
    for (int t = in_crew; t < targets; t += kCrew) {
      state.targets[t].rank = own.rank(t, total);
      state.targets[t].stage = total ? kSought : kFound;
      if (total == 0 && writes) own.line.pad(t);
      if (TEAMED && writes) params.parts[slot * targets + t].size = 0;
    }
  }

  // Every block of a team must come to the same shares, so they follow the order of the targets.
  __device__ void share_out_list() {
    const Position room = params.list_room;
    const auto need = [&](int t) {
      const Target& target = state.targets[t];
      const bool asks = target.stage == kSought && target.leader == t && target.size <= room / 2;
      return asks ? target.size : 0;
    };
    for (int t = in_crew; t < targets; t += kCrew) {
      Target& target = state.targets[t];
      u64 start = TEAMED ? state.used : 0;
      for (int earlier = 0; earlier < t; ++earlier) start += need(earlier);
      target.listed = need(t) && start + target.size <= room;
      target.start = target.cursor = start;
      if (TEAMED && target.listed) target.cursor += bins_of(ROWS + crew)[target.bin];
      target.least = ~Key(0), target.most = 0;
    }
  }

  __device__ void keep(Target& target, Entry entry) const {
    if (target.listed) {
      list_of(read)[atomicAdd(&target.cursor, Position(1))] = entry;
      return;
    }
    // These soon stop changing, and to read them is much quicker.
    const Key key = key_in(entry);
    if (key < *static_cast<volatile Key*>(&target.least)) atomicMin(&target.least, key);
    if (key > *static_cast<volatile Key*>(&target.most)) atomicMax(&target.most, key);
  }

  // A warp takes each target. Says whether any of its own needs further passes.
  __device__ bool settle_targets() {
    bool waiting = false;
    for (int t = in_crew / kWarp; t < targets; t += kCrewWarps) {
      Target& target = state.targets[t];
      Stage stage = target.stage;
      if (stage == kSought) {
        const Target& leader = state.targets[target.leader];
        Range range;
        if (!leader.listed) {
          range = state.binning.range_of(target.bin);
          range.low = larger(larger(range.low, state.range.low), first_with(leader.least));
          range.high = smaller(smaller(range.high, state.range.high), last_with(leader.most));
        } else if constexpr (!TEAMED) {
          range.low = warp_select(list_of(crew) + leader.start, target.size, target.inner_rank);
        }
        stage = leader.listed || range.low >= range.high ? kFound : kWaiting;
        __syncwarp();
        if (lane_id() == 0) record(t, stage, range, leader);
      }
      waiting |= stage == kWaiting;
    }
    return waiting;
  }

  __device__ void record(int t, Stage stage, const Range& range, const Target& leader) {
    Target& target = state.targets[t];
    target.stage = stage;
    if (stage == kWaiting) {
      target.range = range, target.rank = target.inner_rank;
    } else if (TEAMED && leader.listed) {
      atomicMax(&state.used, leader.start + target.size);
      const u64 start = slot * params.list_room + leader.start;
      if (writes) params.parts[slot * targets + t] = {start, target.size, target.inner_rank};
    } else if (writes) {
      own.write(t, range.low);
    }
  }

  __device__ void choose_next_range() {
    state.idle = true;
    for (int t = 0; t < targets; ++t) {
      Target& target = state.targets[t];
      if (target.stage != kWaiting) continue;
      if (state.idle) state.idle = false, state.range = target.range;
      if (target.range.low == state.range.low) target.stage = kSought;
    }
    const auto [low, high] = state.range;
    state.binning = Binning::over(high, low, low, low, kBins);
  }

  // Two sets of sums take turns, so that one can be cleared while the other is in use.
  __device__ Position* team_sums() const {
    return params.sums + (2 * group + round % 2) * THREADS * BINS_PER_THREAD + threadIdx.x;
  }

  // Also notes how many entries of each bin other blocks will list before this one's.
  __device__ void sum_over_team(OwnBins& counts) {
    OwnBins earlier;
#pragma unroll
    for (int i = 0; i < BINS_PER_THREAD; ++i) {
      earlier.of[i] = counts.of[i] ? atomicAdd(team_sums() + i * THREADS, counts.of[i]) : 0;
    }
    own_bins(1) = earlier;
    wait_for_team(1);
#pragma unroll
    for (int i = 0; i < BINS_PER_THREAD; ++i) counts.of[i] = __ldcg(team_sums() + i * THREADS);
  }

  __device__ void share_extremes() {
    const auto extremes_of = [&](int t) { return params.extremes + 2 * (slot * targets + t) * team; };
    for (int t = in_crew; t < targets; t += kCrew) {
      extremes_of(t)[2 * member] = state.targets[t].least;
      extremes_of(t)[2 * member + 1] = state.targets[t].most;
    }
    wait_for_team(2);
    for (int i = member; i < BINS_PER_THREAD; i += team) team_sums()[i * THREADS] = 0;
    for (int t = in_crew / kWarp; t < targets; t += kCrewWarps) {
      Target& target = state.targets[t];
      if (target.stage != kSought || target.listed || target.leader != t) continue;
      Key least = ~Key(0), most = 0;
      for (u32 other = lane_id(); other < team; other += kWarp) {
        least = smaller(least, __ldcg(extremes_of(t) + 2 * other));
        most = larger(most, __ldcg(extremes_of(t) + 2 * other + 1));
      }
      least = warp_min(least), most = warp_max(most);
      if (lane_id() == 0) target.least = least, target.most = most;
    }
    __syncthreads();
  }

  // A round has two barriers. A team of several blocks needs a cooperative launch.
  __device__ void wait_for_team(u32 barrier) const {
    __syncthreads();
    if (threadIdx.x == 0) {
      volatile Position* const arrivals = params.arrivals + group;
      __threadfence();
      atomicAdd(params.arrivals + group, Position(1));
      while (*arrivals < (2 * round + barrier) * team) __nanosleep(20);
      __threadfence();
    }
    __syncthreads();
  }
};

RANK_KERNEL(pick, BLOCKS) {
  const u32 team = TEAMED ? params.team : 1, step = gridDim.x / team;
  const u64 groups = ceil_div<u64>(params.rows * (RESUMED ? params.length : 1), ROWS);
  for (u64 group = blockIdx.x / team; group < groups; group += step) {
    Picker{params, group, blockIdx.x % team, team}.run();
  }
}
