// Span maxima for `prune.cu` when rows are too few to fill the device: a warp for each tile.
#include "pruning/maxima.cuh"

KERNEL(row_maxima, 1) {
  const u32 blocks_per_row = params.blocks_per_row;
  const Row row(params, blockIdx.x / blocks_per_row);
  const Position first = (Position(blockIdx.x % blocks_per_row) * kWarps + warp_id()) * kTile;
  Exponentials exponentials;
  if (first < row.vectors()) {
    store_tile_maxima(row, first, params[params.maxima] + row.number * params.spans, exponentials);
  }
  exponentials.store<kWarp>(row, first / kTile);
}
