// Makes each query a direction in half precision, finds its terms, and starts its list.
#include "neighbors/placing.cuh"

constexpr double kShortestQuery = 0x1p-10;

KERNEL(place_queries) {
  const i64 query = (i64(blockIdx.x) * THREADS + threadIdx.x) / kTeam;
  const bool exists = query < search.query_count;
  const Vector vector(search.queries, search.query_pitch, query, exists ? search.width : 0);
  const int width = search.padded_width;
  unsigned short* const direction = search.directions + query * width;

  const bool by_distance = search.metric == kL2 || search.metric == kCosine;
  Placing placing;
  if (by_distance) placing = {1, search.centre(), search.scale()};
  if (search.metric == kCosine) placing.factor = unit_factor(place(vector, {}, width));
  const double norm = sqrt(place(vector, placing, width));
  const double stretch = 1 / (by_distance && norm < kShortestQuery ? kShortestQuery : norm);
  placing.scale *= stretch;
  place(vector, placing, width, direction);

  const double scale = search.scale();
  const double size = search.metric == kL2             ? 2 * norm
                      : search.metric == kInnerProduct ? 2 * search.reach()
                      : search.metric == kCosine       ? 8 * scale * scale * stretch
                                                       : 8;
  QueryTerms terms = {by_distance ? float(stretch) : 0, float(search.deciding * size)};
  const bool tame = placing.factor != 0 && stretch > 1 / kTame && stretch < kTame;
  if (!exists || !tame || !(terms.slack < infinity())) {
    terms = {0, infinity()};  // which makes every row a candidate
    erase(direction, width);
  }
  if (threadIdx.x % kTeam == 0) {
    search.query_terms[query] = terms;
    search.thresholds[query] = exists ? -infinity() : not_a_number();
    search.counts[query] = 0;
  }
  if (!exists) return;
#pragma unroll 2
  for (int first = threadIdx.x % kTeam * kPack; first < width; first += kTeam * kPack) {
    const auto elements = vector.pack<kPack>(first);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      search.wide_queries[query * width + first + i] = as_double(elements.at[i]);
    }
  }
}
