// Blocks that take tiles of ACROSS neighbouring rows, which lie side by side in memory.
#pragma once
#include "common/warp.cuh"

// A block's first row, and which of the `params.blocks_per_row` slabs along the rows it takes.
//
// A band of neighbouring tiles goes through all its slabs before the next one starts. So blocks
// that run together read long stretches of memory, and what they write for a row meets in the
// cache.
struct ColumnTile {
  u64 first_row;
  u32 slab;

  __device__ ColumnTile(const KernelParams& params) {
    const u32 tiles = ceil_div<u64>(params.rows, ACROSS);
    const u32 per_band = smaller<u32>(tiles, BAND) * params.blocks_per_row;
    const u32 first = blockIdx.x / per_band * BAND, turn = blockIdx.x % per_band;
    const u32 width = smaller<u32>(tiles - first, BAND);
    first_row = u64(first + turn % width) * ACROSS;
    slab = turn / width;
  }
};
