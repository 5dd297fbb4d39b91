// How approximate top-k deals a row into windows, as `dtopk/core/windows.py` describes.
// Laps are counted from the one in which the row starts.
#pragma once
#include "common/warp.cuh"

__device__ inline Position shift_of(const KernelParams& params, Position lap) {
  const u64 lap_of_whole_row = params.first_lap + lap;
  if (lap_of_whole_row == 0) return 0;
  return Position(splitmix(params.seed, lap_of_whole_row) >> 32) % Position(params.windows);
}

// Where a window lies in a lap. Of the two differences, the one that wrapped is larger.
__device__ inline Position place_in_lap(Position window, Position shift, Position count) {
  return smaller(window - shift, window - shift + count);
}

__device__ inline Position window_of(const KernelParams& params, Position index) {
  const Position count = params.windows, place = index + params.lead;
  const Position window = place % count + shift_of(params, place / count);
  return smaller(window, window - count);
}
