// Where approximate top-k puts the best entry of a window.
#pragma once
#include "common/row.cuh"

__device__ inline void keep_window(const Row& row, Position window, Entry best) {
  const KernelParams& params = row.params;
  // An empty window gets an entry of its own past the row's end, which is written as padding.
  if (best == 0) best = row.padding(window);
  if (params.aggregate) {
    params[params.candidates][row.number * params.windows + window] = best;
  } else {
    row.write(window, best);
  }
}
