// Multiplies directions and points on tensor cores, and scans the products in their registers.
//
// A block keeps one tile of queries, and takes one tile of rows after another through a ring of
// STAGES buffers, 64 columns at a step. Its warps are QUERY_WARPS by ROW_WARPS, and each has
// QUERY_FRAGMENTS of 16 queries, and SPANS of 64 rows. With WARP_GROUPS, four warps multiply
// together, straight from shared memory.
#include "neighbors/proposals.cuh"

constexpr int kSpan = 64, kWarpRows = SPANS * kSpan, kRowFragments = kWarpRows / 8;
constexpr int kFragmentsApart = 16 * QUERY_WARPS;  // in queries, as the warps take turns
constexpr int kQueries = QUERY_FRAGMENTS * kFragmentsApart, kRows = ROW_WARPS * kWarpRows;
constexpr int kDepth = 64, kLineBytes = 2 * kDepth;
constexpr int kRowsAt = kQueries * kLineBytes, kTermsAt = kRowsAt + kRows * kLineBytes;
constexpr int kStageBytes = kTermsAt + kRows * sizeof(RowTerms);
static_assert(kRows <= THREADS, "a thread copies the terms of one row");
static_assert(!WARP_GROUPS || kStageBytes % (8 * kLineBytes) == 0, "addresses set the swizzle");

using Sums = float[QUERY_FRAGMENTS][kRowFragments][4];

// Hits wait here until the block ends, since a place in a query's list is slow to come by.
struct Queue {
  struct Hit { unsigned query, row; float upper; } hits[QUEUED];
  unsigned count;
};

__device__ void deliver(const Search& search, Queue::Hit hit) {
  const Bounding bounding(search, hit.query);
  append(search, hit.query, hit.row, bounding.below(hit.upper, search.row_terms[hit.row]));
}

// The eight 16-byte pieces of a line are permuted by its number, which spreads them over the banks.
__device__ int swizzled(int line, int piece) { return line * kLineBytes + (piece ^ line % 8) * 16; }

// `number_of(line)` says which vector goes to a line. It must be a sum over the bits of `line`.
template <int kLines, class NumberOf>
__device__ void copy_lines(SharedAddress to, const char* from, i64 pitch, NumberOf number_of) {
  const int line = threadIdx.x / 8, piece = threadIdx.x % 8;
  to += swizzled(line, piece);
  from += number_of(line) * pitch + piece * 16;
#pragma unroll
  for (int ahead = 0; ahead < kLines; ahead += THREADS / 8) {
    start_copy<16>(to + ahead * kLineBytes, from + number_of(ahead) * pitch);
  }
}

// Adds a step's products to the sums of the warp that has these lines of the stage. Calls
// `meanwhile` once the tensor cores have work.
template <class Meanwhile>
__device__ void multiply_step(Sums& sums, SharedAddress stage, int warp_query, int warp_row,
                              Meanwhile meanwhile) {
#if WARP_GROUPS
  const SharedAddress left = stage + warp_query / 64 * 64 * kLineBytes;
  const SharedAddress right = stage + kRowsAt + warp_row * kLineBytes;
  begin_group_products(sums);
#pragma unroll
  for (int column = 0; column < kLineBytes; column += 32) {
#pragma unroll
    for (int q = 0; q < QUERY_FRAGMENTS; ++q) {
      const SharedAddress fragment = left + q * kFragmentsApart * kLineBytes;
      start_group_product(sums[q], fragment + column, right + column);
    }
  }
  end_group_products();
  meanwhile();
  await_group_products(sums);
#else
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int piece = 0; piece < 8; piece += 2) {
    unsigned left[QUERY_FRAGMENTS][4], right[kRowFragments / 2][4];
    const int left_at = swizzled(warp_query + lane % 16, piece + lane / 16);
    const int right_at = swizzled(warp_row + lane / 16 * 8 + lane % 8, piece + lane / 8 % 2);
#pragma unroll
    for (int q = 0; q < QUERY_FRAGMENTS; ++q) {
      load_matrices(left[q], stage + left_at + q * kFragmentsApart * kLineBytes);
    }
#pragma unroll
    for (int r = 0; r < kRowFragments / 2; ++r) {
      load_matrices(right[r], stage + kRowsAt + right_at + r * 16 * kLineBytes);
    }
    if (piece == 2) meanwhile();
#pragma unroll
    for (int r = 0; r < kRowFragments; ++r) {
#pragma unroll
      for (int q = 0; q < QUERY_FRAGMENTS; ++q) {
        multiply(sums[q][r], left[q], right[r / 2][r % 2 * 2], right[r / 2][r % 2 * 2 + 1]);
      }
    }
  }
#endif
}

// A lane's share of one query's bounds in a span: two of every eight rows, from `first_row` on.
struct Share {
  static constexpr int kSize = kSpan / 4;
  unsigned query, first_row;
  float bounds[kSize];

  __device__ static int row_of(int i) { return i / 2 * 8 + i % 2; }

  __device__ float best() const {
    float best = bounds[0];
#pragma unroll
    for (int i = 1; i < kSize; ++i) best = fmaxf(best, bounds[i]);
    return best;
  }

  __device__ void sample(const Search& search) const {
    float most = best();
    most = fmaxf(most, from_lane_xor(most, 1));
    most = fmaxf(most, from_lane_xor(most, 2));
    if (threadIdx.x % 4 == 0 && query < search.query_count) {
      search.maxima[query * search.spans + first_row / kSpan] = most;
    }
  }

  __device__ void list(const Search& search, float threshold, Queue& queue) const {
    const float most = best();
    if (!(most >= threshold)) return;
    unsigned hits = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) hits |= unsigned(bounds[i] >= threshold) << i;
    const bool several = hits & (hits - 1);
#pragma unroll 1
    for (; hits; hits &= hits - 1) {
      const int found = __ffs(hits) - 1;
      Queue::Hit hit = {query, first_row + row_of(found), most};
      if (several) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) hit.upper = i == found ? bounds[i] : hit.upper;
      }
      const unsigned place = atomicAdd(&queue.count, 1u);
      if (place < QUEUED) queue.hits[place] = hit;
      else deliver(search, hit);
    }
  }
};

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
  const i64 pitch = 2 * search.padded_width;
  const auto in_order = [](i64 line) { return line; };
  const auto row_in = [&](unsigned line) -> i64 {
    return SAMPLING ? (line % kSpan * search.spans + line / kSpan) * search.stride : line;
  };

  // Where a tile's steps divide the ring, each buffer keeps its columns of the queries for good.
  const bool queries_stay = STAGES % steps == 0;
  int next_tile = first_tile, next_step = 0, next_stage = 0;
  bool first_lap = true;
  const auto fetch = [&] {
    if (next_tile < end_tile) {
      const SharedAddress stage = ring + next_stage * kStageBytes;
      const i64 row = row_in(next_tile * kRows), column = next_step * kLineBytes;
      if (first_lap || !queries_stay) {
        const char* directions = reinterpret_cast<const char*>(search.directions);
        copy_lines<kQueries>(stage, directions + first_query * pitch + column, pitch, in_order);
      }
      const char* points = reinterpret_cast<const char*>(search.points);
      copy_lines<kRows>(stage + kRowsAt, points + row * pitch + column, pitch, row_in);
      if (next_step == 0 && threadIdx.x < kRows) {
        const RowTerms* terms = search.row_terms + row + row_in(threadIdx.x);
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
  const int warp_query = warp % QUERY_WARPS * 16;
  const int warp_row = warp / QUERY_WARPS % ROW_WARPS * kWarpRows;
  const int own_row = warp_row + lane % 4 * 2;
  const auto query_of = [&](int q) -> unsigned {
    return first_query + warp_query + q / 2 * kFragmentsApart + q % 2 * 8 + lane / 4;
  };
  Bounding boundings[2 * QUERY_FRAGMENTS];
  float thresholds[2 * QUERY_FRAGMENTS];
#pragma unroll
  for (int q = 0; q < 2 * QUERY_FRAGMENTS; ++q) {
    boundings[q] = Bounding(search, query_of(q));
    thresholds[q] = search.thresholds[query_of(q)];
  }

  Sums sums;
  const auto sum_of = [&](int q, int r) -> float& { return sums[q / 2][r / 2][q % 2 * 2 + r % 2]; };
  int stage = 0;
  const auto await_stage = [&] {
    await_copies<STAGES - 2>();
    if (WARP_GROUPS) show_copies_to_groups();
    __syncthreads();
  };
  const auto multiply_stage = [&] {
    multiply_step(sums, ring + stage * kStageBytes, warp_query, warp_row, fetch);
    if (++stage == STAGES) stage = 0;
  };

  for (int tile = first_tile; tile < end_tile; ++tile) {
    await_stage();
    const auto* terms = reinterpret_cast<const RowTerms*>(memory + stage * kStageBytes + kTermsAt);
#pragma unroll
    for (int r = 0; r < 2 * kRowFragments; ++r) {
      const RowTerms row = terms[own_row + Share::row_of(r)];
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
#pragma unroll
      for (int span = 0; span < SPANS; ++span) {
        Share share = {query_of(q), unsigned(tile) * kRows + own_row + span * kSpan};
#pragma unroll
        for (int i = 0; i < Share::kSize; ++i) share.bounds[i] = sum_of(q, span * Share::kSize + i);
        if (SAMPLING) share.sample(search);
        else share.list(search, thresholds[q], queue);
      }
    }
  }

  __syncthreads();
  for (unsigned i = threadIdx.x; i < queue.count && i < QUEUED; i += THREADS) {
    deliver(search, queue.hits[i]);
  }
}
