// Rounds scores to float32 as the CPU does: subnormal results stay, and NaN is the quiet one.
#include "neighbors/search.cuh"

KERNEL(narrow) {
  const i64 i = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (i >= search.columns) return;
  const double score = search.scores[i];
  search.narrowed[i] = score == score ? narrow_to_bits(score) : bits_as<unsigned>(not_a_number());
}
