// Joins what `deal.cu` found in the parts of a row: a thread for each window.
#include "deal.cuh"

KERNEL(join_parts, 1) {
  const u64 number = thread_in_grid() / job.windows, window = thread_in_grid() % job.windows;
  if (number >= job.rows) return;
  const Entry* partials = job[job.partials] + number * job.parts * job.windows + window;
  Entry best = 0;
#pragma unroll 16
  for (u64 part = 0; part < job.parts; ++part) best = larger(best, partials[part * job.windows]);
  keep_window(Row(job, number), window, best);
}
