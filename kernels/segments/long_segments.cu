// Blocks work through the queue of pieces. The last to finish a piece of a segment merges them all.
#include "segments/pieces.cuh"
#include "sieving/sieve.cuh"
#include "common/team.cuh"

// Selects in a piece. Returns how many candidates of the whole segment the list then holds, in the
// one block that has them, and in the others more than it can hold.
__device__ u32 list_segment(const Row& whole, Piece piece) {
  const KernelParams& params = whole.params;
  const Position count = count_pieces(params, whole.n), k = params.k;
  const Position skipped = piece.number * Position(params.piece_length);
  const Position length = smaller<Position>(whole.n - skipped, params.piece_length);
  const Row row(params, whole.number, {whole.start + skipped, length});
  const u32 listed = list_candidates(row);
  if (count == 1) return listed;

  Entry* const partials = params[params.partials] + u64(piece.partial) * k;
  Entry* const mine = partials + u64(piece.number) * k;
  const Position later = (row.origin - row.begin) - (whole.origin - whole.begin);
  const u32 found = take_listed(row, listed, {u32(k), false}, [&](u32 rank, Entry entry) {
    mine[rank] = entry - later;
  });
  for (u32 rank = found + threadIdx.x; rank < k; rank += THREADS) mine[rank] = 0;

  Position* const finished = reinterpret_cast<Position*>(queue_of(params) + 1) + piece.partial;
  if (!is_last_of(count, finished)) return kCapacity + 1;
  return gather_best(params, list_of(partials, count * k), k, distribution().list, kCapacity);
}

KERNEL(long_segments, BLOCKS) {
  __shared__ Position next;
  Queue* const queue = queue_of(params);
  const Position length = smaller<u64>(queue->length, params.most_pieces);
  for (Position turn = blockIdx.x; turn < length; turn = next) {
    __syncthreads();
    if (threadIdx.x == 0) next = gridDim.x + atomicAdd(&queue->taken, Position(1));
    const Piece piece = params[params.pieces][turn];
    const Row row(params, piece.row);
    const u32 count = list_segment(row, piece);
    if (count <= kCapacity) write_best(row, count);
    __syncthreads();
  }
}
