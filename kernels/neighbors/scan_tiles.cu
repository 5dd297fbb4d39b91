// Multiplies directions and points on tensor cores, and scans the products in their registers.
//
// A block keeps one tile of queries, and takes one tile of rows after another through a ring of
// STAGES buffers, 64 columns at a step. Its warps are QUERY_WARPS by ROW_WARPS, and each has
// 16 * QUERY_FRAGMENTS queries and one span of 64 rows.
#include "proposals.cuh"

constexpr int kSpan = 64, kRowFragments = kSpan / 8;
constexpr int kWarpQueries = 16 * QUERY_FRAGMENTS;
constexpr int kQueries = QUERY_WARPS * kWarpQueries, kRows = ROW_WARPS * kSpan;
constexpr int kDepth = 64, kLineBytes = 2 * kDepth;
constexpr int kRowsAt = kQueries * kLineBytes, kTermsAt = kRowsAt + kRows * kLineBytes;
constexpr int kStageBytes = kTermsAt + kRows * sizeof(RowTerms);
constexpr unsigned kQueued = 512;
static_assert(kRows <= THREADS, "a thread copies the terms of one row");

// Hits wait here until the block ends, since a place in a query's list is slow to come by.
struct Queue {
  struct Hit { unsigned query, row; float upper; } hits[kQueued];
  unsigned count;
};

__device__ void deliver(const Search& search, Queue::Hit hit) {
  const Bounding bounding(search, hit.query);
  append(search, hit.query, hit.row, bounding.below(hit.upper, search.row_terms[hit.row]));
}

// The eight 16-byte pieces of a line are permuted by its number, which spreads them over the banks.
__device__ int swizzled(int line, int piece) { return line * kLineBytes + (piece ^ line % 8) * 16; }

template <int kLines> __device__ void copy_lines(SharedAddress to, const char* from, i64 pitch) {
  const int line = threadIdx.x / 8, piece = threadIdx.x % 8;
  to += swizzled(line, piece);
  from += line * pitch + piece * 16;
#pragma unroll
  for (int ahead = 0; ahead < kLines; ahead += THREADS / 8) {
    start_copy<16>(to + ahead * kLineBytes, from + ahead * pitch);
  }
}

KERNEL(scan_tiles, BLOCKS) {
  char* const memory = reinterpret_cast<char*>(dynamic_shared_memory);
  Queue& queue = *reinterpret_cast<Queue*>(memory + STAGES * kStageBytes);
  const SharedAddress ring = shared_address(memory);
  if (threadIdx.x == 0) queue.count = 0;

  // Blocks that run together have the same rows, which so come from memory once.
  const int query_tiles = (search.query_count + kQueries - 1) / kQueries;
  const int first_query = blockIdx.x % query_tiles * kQueries;
  const int first_tile = blockIdx.x / query_tiles * search.tiles_per_block;
  const int tiles_left = (search.scanned + kRows - 1) / kRows - first_tile;
  const int end_tile =
      first_tile + (tiles_left < search.tiles_per_block ? tiles_left : search.tiles_per_block);
  const int steps = search.padded_width / kDepth;
  const i64 pitch = 2 * search.padded_width, stride = SAMPLING ? search.stride : 1;

  // Where a tile's steps divide the ring, each buffer keeps its columns of the queries for good.
  const bool queries_stay = STAGES % steps == 0;
  int next_tile = first_tile, next_step = 0, next_stage = 0;
  bool first_lap = true;
  const auto fetch = [&] {
    if (next_tile < end_tile) {
      const SharedAddress stage = ring + next_stage * kStageBytes;
      const i64 row = i64(next_tile) * kRows * stride, column = next_step * kLineBytes;
      if (first_lap || !queries_stay) {
        const char* directions = reinterpret_cast<const char*>(search.directions);
        copy_lines<kQueries>(stage, directions + first_query * pitch + column, pitch);
      }
      const char* points = reinterpret_cast<const char*>(search.points);
      copy_lines<kRows>(stage + kRowsAt, points + row * pitch + column, pitch * stride);
      if (next_step == 0 && threadIdx.x < kRows) {
        const RowTerms* terms = search.row_terms + row + threadIdx.x * stride;
        start_copy<8>(stage + kTermsAt + threadIdx.x * sizeof(RowTerms), terms);
      }
    }
    end_copy_group();
    if (++next_step == steps) next_step = 0, ++next_tile;
    if (++next_stage == STAGES) next_stage = 0, first_lap = false;
  };
#pragma unroll 1
  for (int stage = 1; stage < STAGES; ++stage) fetch();

  // A lane has two of every eight rows, and one of every eight queries.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_query = warp / ROW_WARPS * kWarpQueries, warp_row = warp % ROW_WARPS * kSpan;
  const int own_query = first_query + warp_query + lane / 4, own_row = warp_row + lane % 4 * 2;
  Bounding boundings[2 * QUERY_FRAGMENTS];
  float thresholds[2 * QUERY_FRAGMENTS];
#pragma unroll
  for (int q = 0; q < 2 * QUERY_FRAGMENTS; ++q) {
    boundings[q] = Bounding(search, own_query + 8 * q);
    thresholds[q] = search.thresholds[own_query + 8 * q];
  }

  float sums[QUERY_FRAGMENTS][kRowFragments][4];
  const auto sum_of = [&](int q, int r) -> float& { return sums[q / 2][r / 2][q % 2 * 2 + r % 2]; };
  int stage = 0;
  const auto await_stage = [&] {
    await_copies<STAGES - 2>();
    __syncthreads();
  };
  const auto multiply_stage = [&] {
    const SharedAddress at = ring + stage * kStageBytes;
#pragma unroll
    for (int piece = 0; piece < 8; piece += 2) {
      unsigned left[QUERY_FRAGMENTS][4], right[kRowFragments / 2][4];
      const int left_at = swizzled(warp_query + lane % 16, piece + lane / 16);
      const int right_at = swizzled(warp_row + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2);
#pragma unroll
      for (int q = 0; q < QUERY_FRAGMENTS; ++q) {
        load_matrices(left[q], at + left_at + q * 16 * kLineBytes);
      }
#pragma unroll
      for (int r = 0; r < kRowFragments / 2; ++r) {
        load_matrices(right[r], at + kRowsAt + right_at + r * 16 * kLineBytes);
      }
      if (piece == 2) fetch();  // once the tensor cores have work
#pragma unroll
      for (int r = 0; r < kRowFragments; ++r) {
#pragma unroll
        for (int q = 0; q < QUERY_FRAGMENTS; ++q) {
          multiply(sums[q][r], left[q], right[r / 2][r % 2 * 2], right[r / 2][r % 2 * 2 + 1]);
        }
      }
    }
    if (++stage == STAGES) stage = 0;
  };

  for (int tile = first_tile; tile < end_tile; ++tile) {
    await_stage();
    const auto* terms = reinterpret_cast<const RowTerms*>(memory + stage * kStageBytes + kTermsAt);
#pragma unroll
    for (int r = 0; r < 2 * kRowFragments; ++r) {
      const RowTerms row = terms[own_row + r / 2 * 8 + r % 2];
#pragma unroll
      for (int q = 0; q < 2 * QUERY_FRAGMENTS; ++q) sum_of(q, r) = boundings[q].offset(row);
    }
    multiply_stage();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      await_stage();
      multiply_stage();
    }

#pragma unroll
    for (int q = 0; q < 2 * QUERY_FRAGMENTS; ++q) {
      const unsigned query = own_query + 8 * q;
      float best = sum_of(q, 0);
#pragma unroll
      for (int r = 1; r < 2 * kRowFragments; ++r) best = fmaxf(best, sum_of(q, r));
      if (SAMPLING) {
        best = fmaxf(best, from_lane_xor(best, 1));
        best = fmaxf(best, from_lane_xor(best, 2));
        if (lane % 4 == 0 && query < search.query_count) {
          search.maxima[query * search.spans + tile * ROW_WARPS + warp % ROW_WARPS] = best;
        }
      } else if (best >= thresholds[q]) {
        unsigned hits = 0;
#pragma unroll
        for (int r = 0; r < 2 * kRowFragments; ++r) {
          hits |= unsigned(sum_of(q, r) >= thresholds[q]) << r;
        }
        const bool several = hits & (hits - 1);
#pragma unroll 1
        for (; hits; hits &= hits - 1) {
          const int hit_r = __ffs(hits) - 1;
          Queue::Hit hit = {query, unsigned(tile) * kRows + own_row + hit_r / 2 * 8 + hit_r % 2,
                            best};
          if (several) {
#pragma unroll
            for (int r = 0; r < 2 * kRowFragments; ++r) {
              hit.upper = r == hit_r ? sum_of(q, r) : hit.upper;
            }
          }
          const unsigned place = atomicAdd(&queue.count, 1u);
          if (place < kQueued) queue.hits[place] = hit;
          else deliver(search, hit);
        }
      }
    }
  }

  __syncthreads();
  for (unsigned i = threadIdx.x; i < queue.count && i < kQueued; i += THREADS) {
    deliver(search, queue.hits[i]);
  }
}
