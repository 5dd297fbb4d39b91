// What a block of `pick` knows about its rows, and where it keeps that.
#pragma once
#include "ranks/bins.cuh"
#include "ranks/source.cuh"

constexpr int kCrew = THREADS / ROWS, kCrewWarps = kCrew / kWarp;
constexpr int kBins = kCrew * BINS_PER_THREAD;
constexpr int kPitch = kBins + 4;  // with a spare bin, and so that rows do not share their banks
constexpr int kTargets = RESUMED || MARKS ? 1 : 2 * PLACES;
constexpr bool kHasOnePlace = kTargets <= 2;
constexpr bool kCountsTies = INDEXED && kHasOnePlace;

enum Stage : u32 { kSought, kWaiting, kFound };

// A rank that is looked for. Of those in one bin, one *leads*, and keeps the records of the bin.
struct Target {
  Range range;  // which holds it
  Stage stage;
  u32 bin;
  Position rank, size;  // within the range, and of it
  u32 leader;

  // Only a leader has these.
  bool listed;
  Position start, cursor;
  Key least, most;  // of a bin that is not listed
};

struct RowState {
  Range range;  // that the current round reads
  Binning<kBins> binning;
  Position used;  // of a team's list
  bool tied;      // positions are binned, and not keys
  bool idle;      // the next pass has nothing to do
  bool counted;   // the pass before has filled the bins already
  Position guess;  // the ties before this position have been marked
  Target targets[kTargets];
  Key drawn[4];
  Position totals[kCrewWarps], starts[kCrew];  // of each warp's bins, and of each thread's

  // Whether all `count` targets lie in one bin of keys, which is too full to list.
  __device__ bool is_crowded(int count) const {
    return kHasOnePlace && !tied && targets[count - 1].leader == 0 && !targets[0].listed;
  }
};

struct alignas(16) OwnBins { Position of[BINS_PER_THREAD]; };

__shared__ RowState states[ROWS];

// One thread's part in the current round over a group of rows.
struct Round {
  const RankParams& params;
  const u64 group;
  const u32 member, team;  // this block's place in its team, and their number
  const int targets = kTargets == 1 ? 1 : smaller<u32>(params.length, kTargets);
  const u64 rows = params.rows * (RESUMED ? params.length : 1);

  // Between passes. Past the last row, a crew is idle.
  const int crew = ROWS == 1 ? 0 : threadIdx.x / kCrew, in_crew = threadIdx.x % kCrew;
  const u64 slot = group * ROWS + crew;
  const Source own{params, smaller(slot, rows - 1)};
  const bool writes = slot < rows && member == 0;
  RowState& state = states[crew];

  // In a pass.
  const int read = threadIdx.x % ROWS;
  const Source source = ROWS == 1 ? own : Source{params, smaller(group * ROWS + read, rows - 1)};
  const Readers readers{member * kCrew + threadIdx.x / ROWS, team * kCrew};

  u32 number = 0;

  // Dynamic shared memory has the bins, and then the lists or, in a team, the block's own offsets.
  __device__ Position* bins_of(int row) const { return dynamic_shared<Position>() + row * kPitch; }
  __device__ OwnBins& own_bins(int set = 0) const {
    return reinterpret_cast<OwnBins*>(bins_of(set * ROWS + crew))[in_crew];
  }
  __device__ Entry* list_of(int row) const {
    if constexpr (TEAMED) return params.lists + (group * ROWS + row) * params.list_room;
    return reinterpret_cast<Entry*>(bins_of(ROWS)) + row * Position(params.list_room);
  }

  // The lanes of a crew's first warp take turns among the targets.
  template <class Visit> __device__ void for_each_target(Visit visit) const {
#pragma unroll 1
    for (int t = in_crew; t < targets; t += kWarp) visit(t, state.targets[t]);
  }
};
