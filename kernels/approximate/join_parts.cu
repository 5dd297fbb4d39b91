// Joins what `deal.cu` found in the parts of a row: a thread for each window.
#include "approximate/deal.cuh"

KERNEL(join_parts, 1) {
  const u64 number = thread_in_grid() / params.windows, window = thread_in_grid() % params.windows;
  if (number >= params.rows) return;
  const Entry* partials = params[params.partials] + number * params.parts * params.windows + window;
  Entry best = 0;
#pragma unroll 16
  for (u64 part = 0; part < params.parts; ++part) {
    best = larger(best, partials[part * params.windows]);
  }
  keep_window(Row(params, number), window, best);
}
