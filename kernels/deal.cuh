// Where approximate top-k puts the best entry of a window.
#pragma once
#include "row.cuh"

__device__ inline void keep_window(const Row& row, Position window, Entry best) {
  const Job& job = row.job;
  // An empty window gets an entry of its own past the row's end, which is written as padding.
  if (best == 0) best = make_entry(job, 0, row.end + window);
  if (job.aggregate) {
    job[job.candidates][row.number * job.windows + window] = best;
  } else {
    row.write(window, best);
  }
}
