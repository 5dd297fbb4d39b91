// A read of its own for the exponentials, where the selection's read could not take them along.
//
// LANES lanes take a part of a row. Neighbouring groups take neighbouring rows, so that with one
// lane each they follow the contiguous axis of strided rows.
#include "softmax/exponentials.cuh"

KERNEL(sum_exponentials, 1) {
  const u64 group = thread_in_grid() / LANES;
  const Row row(params, group % params.rows);
  const u32 parts = params.summed_parts, part = group / params.rows;
  const bool is_spare = part >= parts;  // such lanes still join in shuffles

  Exponentials exponentials;
  for (Position first = Position(part) * LOADS * LANES + threadIdx.x % LANES;
       !is_spare && first < row.vectors(); first += Position(parts) * LOADS * LANES) {
    Vector vectors[LOADS];
    row.load_spread(first, LANES, vectors);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) exponentials.add(row, first + i * LANES, vectors[i]);
  }
  exponentials.store<LANES>(row, part, !is_spare);
}
