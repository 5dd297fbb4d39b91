// Approximate top-k: the best entry of each window.
//
// A thread owns a few windows and visits each once a lap. Neighbouring lanes own neighbouring
// windows, or with ACROSS_ROWS the same windows of neighbouring rows, so that loads coalesce.
// Where that gives too few threads the laps are split into parts, which `join_parts.cu` joins.
#include "approximate/deal.cuh"
#include "common/team.cuh"
#include "common/windows.cuh"

constexpr int kOwned = 4;
constexpr int kRows = ACROSS_ROWS ? kWarp : 1;  // in a warp
constexpr int kSpread = kWarp / kRows;           // between a thread's windows
constexpr int kLapsAhead = 4;
constexpr Position kNoLap = ~Position(0);

struct Dealer {
  const Row& row;
  const Position count, lead;  // windows a lap; places of lap 0 before the row's start
  const Position first_window;
  Key best[kOwned] = {};
  Position best_lap[kOwned] = {kNoLap, kNoLap, kNoLap, kNoLap};

  // Where in a lap my window `i` lies.
  __device__ Position place(int i, Position shift) const {
    return place_in_lap(smaller(first_window + i * kSpread, count - 1), shift, count);
  }

  // Visits `laps` laps, from `top` downwards, so that the later of two equal visits wins the tie.
  // Lane `l` holds the shift of the lap that is `l - skipped` below `top`.
  template <bool Whole>
  __device__ void visit(Position top, int laps, Position my_shift, int skipped) {
    Bits bits[kLapsAhead][kOwned];
    bool real[kLapsAhead][kOwned];
#pragma unroll
    for (int lap = 0; lap < kLapsAhead; ++lap) {
      const Position shift = __shfl_sync(kAllLanes, my_shift, skipped + lap);
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        const Position index = (top - lap) * count - lead + place(i, shift);
        real[lap][i] = Whole || (lap < laps && index < row.params.n);
        bits[lap][i] = real[lap][i] ? row.at(index) : 0;
      }
    }
#pragma unroll
    for (int lap = 0; lap < kLapsAhead; ++lap) {
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        const Key key = key_of(row.params, bits[lap][i]);
        if (real[lap][i] && key >= best[i]) best[i] = key, best_lap[i] = top - lap;
      }
    }
  }

  __device__ void visit_laps(Position first, Position end) {
    const Position whole_end = Position(row.params.n + lead) / count;
    for (Position left = end - first; left > 0; left -= smaller<Position>(left, kWarp)) {
      const Position top = first + left - 1, my_shift = shift_of(row.params, top - lane_id());
      const int laps = smaller<Position>(left, kWarp);
      for (int done = 0; done < laps; done += kLapsAhead) {
        const Position from = top - done;
        if (done + kLapsAhead <= laps && from < whole_end && (from >= kLapsAhead || lead == 0)) {
          visit<true>(from, kLapsAhead, my_shift, done);
        } else {
          visit<false>(from, laps - done, my_shift, done);
        }
      }
    }
  }

  __device__ Entry entry(int i) const {
    if (best_lap[i] == kNoLap) return 0;
    const Position shift = shift_of(row.params, best_lap[i]);
    const Position index = best_lap[i] * count - lead + place(i, shift);
    return make_entry(row.params, best[i], row.begin + index);
  }
};

KERNEL(deal, BLOCKS) {
  clear_counters(params);
  const u32 slabs = ceil_div<Position>(params.windows, kOwned * kSpread), parts = params.parts;
  const u32 warp = blockIdx.x * kWarps + warp_id();
  const Position slab = warp % slabs, part = warp / slabs % parts;
  const u64 first_row = u64(warp / slabs / parts) * kRows, number = first_row + lane_id() % kRows;
  if (first_row >= params.rows) return;

  // Spare lanes repeat the last row or window, as they must still join in shuffles.
  const Row row(params, smaller(number, params.rows - 1));
  const Position count = params.windows;
  const Position first_window = slab * kOwned * kSpread + lane_id() % kSpread;
  Dealer dealer{row, count, Position(params.lead), first_window};
  const Position laps = params.laps, each = ceil_div<Position>(laps, parts);
  dealer.visit_laps(smaller(part * each, laps), smaller((part + 1) * each, laps));

#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
    const Position window = first_window + i * kSpread;
    if (window >= count || number >= params.rows) continue;
    if (params.parts == 1) {
      keep_window(row, window, dealer.entry(i));
    } else {
      params[params.partials][(number * params.parts + part) * count + window] = dealer.entry(i);
    }
  }
}
