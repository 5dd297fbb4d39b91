// Makes the half-precision copy of the base, and the terms of each row.
#include "neighbors/placing.cuh"

KERNEL(place_rows) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / kTeam;
  const bool exists = row < search.rows;
  const Vector vector(search.base, search.base_pitch, row, exists ? search.width : 0);
  unsigned short* const point = search.points + row * search.padded_width;
  // The loads below each wait for the one before, so all lines are asked for at once.
  constexpr int kLine = 128 / sizeof(Element);
  for (int i = threadIdx.x % kTeam * kLine; i < vector.width; i += kTeam * kLine) {
    prefetch(vector.elements + i);
  }

  Placing placing = {1, search.centre(), search.scale()};
  double stored_square = 0;
  if (search.metric == kCosine) {
    stored_square = place(vector, {}, search.padded_width);
    placing.factor = unit_factor(stored_square);
  }
  double square = place(vector, placing, search.padded_width, point);
  if (placing.factor == 0) {
    // A zero vector is at right angles to all, as if it had length 1 along an axis of its own.
    // Squares of float64 can also underflow to zero.
    const bool is_zero = stored_square == 0 && !kIsFloat64;
    square = is_zero ? square + placing.scale * placing.scale : stored_square + infinity();
  }

  const float norm = sqrtf(float(square));
  RowTerms terms = {search.metric == kInnerProduct ? 0 : float(square / 2),
                    fmaf(search.relative, norm, search.absolute)};
  if (!exists || !(norm <= float(search.longest))) {
    terms = {0, !exists ? not_a_number() : norm == norm ? infinity() : -infinity()};
    erase(point, search.padded_width);
  }
  if (threadIdx.x % kTeam == 0) search.row_terms[row] = terms;
}
