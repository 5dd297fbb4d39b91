// Scans the base as it is stored, for up to 8 * QUERY_FRAGMENTS queries, in one read.
//
// A warp has a span of 32 rows, which it takes into the frame on their way to the tensor cores. The
// order of columns is nothing to a product, so each lane just multiplies the 16 bytes that it read.
#include "neighbors/proposals.cuh"
#include "neighbors/vectors.cuh"

constexpr int kSpan = 32, kLaneRows = kSpan / 8;
constexpr int kPack = 16 / sizeof(Element), kStep = 4 * kPack;
constexpr float kLeastSquare = 0x1p-60f;  // a smaller one may have lost terms to underflow

KERNEL(scan_raw, BLOCKS) {
  const int lane = threadIdx.x % 32, width = search.width;
  const i64 span = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32;
  if (span * kSpan >= search.scanned) return;
  const auto row_of = [&](int r) {
    const int member = 8 * r + lane / 4;
    return SAMPLING ? (member * search.spans + span) * search.stride : span * kSpan + member;
  };
  const Element* rows[kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const i64 row = row_of(r) < search.rows ? row_of(r) : 0;
    rows[r] = reinterpret_cast<const Element*>(search.base + row * search.base_pitch);
  }
  const float scale = search.scale();
  const unsigned short* const directions = search.directions + lane / 4 * search.padded_width;

  float sums[kLaneRows / 2][QUERY_FRAGMENTS][4] = {}, squares[kLaneRows] = {};
  for (int start = 0; start < width; start += LOADS * kStep) {
    uint4 loaded[LOADS][kLaneRows];
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      const int first = start + load * kStep + lane % 4 * kPack;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        loaded[load][r] = first < width ? load_once(rows[r] + first) : uint4{};
      }
    }
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      if (start + load * kStep >= width) break;
      const int first = start + load * kStep + lane % 4 * kPack;
      const auto shifts = *reinterpret_cast<const Pack<float, kPack>*>(search.shifts() + first);
      unsigned points[kLaneRows][kPack / 2];
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        const auto elements = bits_as<Pack<Element, kPack>>(loaded[load][r]);
#pragma unroll
        for (int i = 0; i < kPack; i += 2) {
          const float x = fmaf(as_float(elements.at[i]), scale, shifts.at[i]);
          const float y = fmaf(as_float(elements.at[i + 1]), scale, shifts.at[i + 1]);
          squares[r] = fmaf(y, y, fmaf(x, x, squares[r]));
          points[r][i / 2] = to_halves(x, y);
        }
      }
#pragma unroll
      for (int q = 0; q < QUERY_FRAGMENTS; ++q) {
        const auto right = *reinterpret_cast<const Pack<unsigned, kPack / 2>*>(
            directions + 8 * q * search.padded_width + first);
#pragma unroll
        for (int r = 0; r < kLaneRows; r += 2) {
#pragma unroll
          for (int i = 0; i < kPack / 2; i += 2) {
            const unsigned left[4] = {points[r][i], points[r + 1][i], points[r][i + 1],
                                      points[r + 1][i + 1]};
            multiply(sums[r / 2][q], left, right.at[i], right.at[i + 1]);
          }
        }
      }
    }
  }

  RowTerms terms[kLaneRows];
  float factors[kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const float square = sum_over<4>(squares[r]), norm = sqrtf(square);
    terms[r] = {square / 2, fmaf(search.relative, norm, search.absolute)};
    factors[r] = 1;
    if (search.metric == kRawCosine) {
      factors[r] = square > kLeastSquare ? 1 / norm : 0;
      terms[r].margin = fmaf(terms[r].margin, factors[r], search.summing);
    }
    if (!(norm <= float(search.longest)) || factors[r] == 0) {
      terms[r] = {0, infinity()}, factors[r] = 0;
    }
    if (row_of(r) >= search.rows || (search.where && !search.where[row_of(r)])) {
      terms[r].margin = not_a_number();
    }
  }
#pragma unroll
  for (int q = 0; q < 2 * QUERY_FRAGMENTS; ++q) {
    const int query = q / 2 * 8 + lane % 4 * 2 + q % 2;
    const Bounding bounding(search, query);
    const float threshold = search.thresholds[query];
    float best = -infinity();
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float product = factors[r] == 0 ? 0 : sums[r / 2][q / 2][r % 2 * 2 + q % 2];
      const float bound = fmaf(product, factors[r], bounding.offset(terms[r]));
      best = fmaxf(best, bound);
      if (!SAMPLING && bound >= threshold) {
        append(search, query, row_of(r), bounding.below(bound, terms[r]));
      }
    }
    if (SAMPLING) {
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) {
        best = fmaxf(best, from_lane_xor(best, distance));
      }
      if (lane < 4 && query < search.query_count) search.maxima[query * search.spans + span] = best;
    }
  }
}
