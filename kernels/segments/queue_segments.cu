// Queues every segment for `long_segments.cu`, where k is too large for `short_segments.cu`.
#include "segments/pieces.cuh"

KERNEL(queue_segments, 1) {
  const u64 number = thread_in_grid();
  if (number < params.rows) enqueue(params, number, extent_of(params, number).n);
}
