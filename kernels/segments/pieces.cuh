// The queue of segments that need a block. A long one is cut into pieces, which blocks take apart.
#pragma once
#include "common/extent.cuh"

struct Piece {
  u64 row;      // of the result
  u32 number;   // among the pieces of that row
  u32 partial;  // where the winners of the row's first piece go, if it has several
};

// Zeros at first. For each partial, a count of the row's finished pieces follows.
struct Queue { Position length, partials, taken; };

__device__ inline Queue* queue_of(const KernelParams& params) {
  return reinterpret_cast<Queue*>(params[params.tallies]);
}

__device__ inline Position count_pieces(const KernelParams& params, Position n) {
  return larger<Position>(ceil_div<Position>(n, params.piece_length), 1);
}

// There is room for all pieces, unless offsets that do not ascend make the segments overlap.
__device__ inline void enqueue(const KernelParams& params, u64 row, Position n) {
  Queue* const queue = queue_of(params);
  const Position count = count_pieces(params, n);
  const u32 partial = count > 1 ? atomicAdd(&queue->partials, count) : 0;
  if (count > 1 && u64(partial) + count > params.most_partials) return;
  const Position first = atomicAdd(&queue->length, count);
  for (u32 number = 0; number < count && first + number < params.most_pieces; ++number) {
    params[params.pieces][first + number] = {row, number, partial};
  }
}
