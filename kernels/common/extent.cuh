// Which part of which row of the input makes a row of the result.
//
// The caller's starts, lengths and offsets may hold anything. They are clipped here, so that no
// other code needs to distrust them.
#pragma once
#include "common/warp.cuh"

// Positions in the row. With SHUFFLED they are places in the list of the groups' members.
struct Extent { Position start, n; };

__device__ inline i64 integer_at(const void* array, u64 bytes, u64 i) {
  return bytes == 8 ? static_cast<const i64*>(array)[i] : static_cast<const int*>(array)[i];
}

__device__ inline Position clipped(const KernelParams& params, i64 position) {
  return smaller<i64>(larger<i64>(position, 0), params.n);
}

__device__ inline Extent extent_of_segment(const KernelParams& params, u64 segment) {
  if constexpr (SHUFFLED) return params[params.groups_found][segment];
  const Position start = clipped(params, integer_at(params.segments, params.bound_bytes, segment));
  const Position end =
      clipped(params, integer_at(params.segments, params.bound_bytes, segment + 1));
  return {start, larger(start, end) - start};
}

__device__ inline Extent extent_of(const KernelParams& params, u64 number) {
  if constexpr (SEGMENTED) return extent_of_segment(params, number % params.segment_count);
  if constexpr (!RAGGED) return {0, Position(params.n)};
  const i64 start =
      params.starts_bytes ? integer_at(params.starts, params.starts_bytes, number) : 0;
  const Position first = clipped(params, start), room = params.n - first;
  if (!params.lengths_bytes) return {first, room};
  // The two terms differ in sign, so their sum cannot overflow.
  const i64 length = larger<i64>(integer_at(params.lengths, params.lengths_bytes, number), 0);
  return {first, smaller(clipped(params, length + smaller<i64>(start, 0)), room)};
}

// The offset of a row in an array of the input's shape.
__device__ inline i64 offset_of(const KernelParams& params, i64 number, i64 outer_stride,
                                i64 inner_stride) {
  // These spare 64-bit divisions in the usual cases.
  if (SEGMENTED) number = params.rows == params.segment_count ? 0 : number / params.segment_count;
  if (params.outer == 1) return number * inner_stride;
  const i64 inner = params.inner;
  return number / inner * outer_stride + number % inner * inner_stride;
}
