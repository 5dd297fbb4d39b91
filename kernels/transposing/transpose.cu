// Copies a result of shape (outer, inner, k) from `input` to `values`, in the shape (outer, k,
// inner). A block turns a tile of ACROSS rows and ALONG ranks round, so that it reads and writes in
// runs.
#include "common/warp.cuh"

KERNEL(transpose, 4) {
  __shared__ Bits tile[ACROSS][ALONG + 1];
  const u64 inner = params.inner, k = params.k;
  const u32 rank_tiles = ceil_div<u64>(k, ALONG), row_tiles = ceil_div<u64>(inner, ACROSS);
  const u64 first_rank = u64(blockIdx.x % rank_tiles) * ALONG;
  const u64 first_row = u64(blockIdx.x / rank_tiles % row_tiles) * ACROSS;
  const u64 matrix = blockIdx.x / rank_tiles / row_tiles * inner * k;
  const u32 ranks = smaller<u64>(k - first_rank, ALONG);
  const u32 rows = smaller<u64>(inner - first_row, ACROSS);

  constexpr int kEach = ACROSS * ALONG / THREADS;
  const Bits* const from = params.input + matrix + first_row * k + first_rank;
  Bits loaded[kEach];
#pragma unroll
  for (u32 i = 0, place = threadIdx.x; i < kEach; ++i, place += THREADS) {
    const u32 row = place / ALONG, rank = place % ALONG;
    loaded[i] = row < rows && rank < ranks ? from[row * k + rank] : 0;
  }
#pragma unroll
  for (u32 i = 0, place = threadIdx.x; i < kEach; ++i, place += THREADS) {
    tile[place / ALONG][place % ALONG] = loaded[i];
  }
  __syncthreads();

  Bits* const to = params.values + matrix + first_rank * inner + first_row;
#pragma unroll
  for (u32 i = 0, place = threadIdx.x; i < kEach; ++i, place += THREADS) {
    const u32 row = place % ACROSS, rank = place / ACROSS;
    if (row < rows && rank < ranks) to[rank * inner + row] = tile[row][rank];
  }
}
