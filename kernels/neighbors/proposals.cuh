// What the three scans share. With SAMPLING a scan keeps the greatest lower bound of each span, and
// without it, it lists the rows whose upper bound reaches the query's threshold.
#pragma once
#include "neighbors/search.cuh"

// Turns the product of a direction and a point into the bound that the scan is after.
struct Bounding {
  float summing, weight;

  __device__ Bounding() {}
  __device__ Bounding(const Search& search, i64 query)
      : summing(search.summing), weight(search.query_terms[query].weight) {}

  // A sample errs on the low side, so that rounding does not lift a threshold above equal rows.
  __device__ float offset(RowTerms row) const {
    if (SAMPLING) {
      return fmaf(-weight * (1 + 2 * summing), row.half_square, -1.25f * fabsf(row.margin));
    }
    return fmaf(-weight * (1 - summing), row.half_square, row.margin);
  }

  __device__ Interval below(float upper, RowTerms row) const {
    const float error = fmaf(summing * weight, row.half_square, row.margin);
    return {fabsf(error) < infinity() ? upper - 2 * error : -infinity(), upper};
  }
};

// The count goes on past the capacity, which is how an overflow shows.
__device__ inline void put(const Search& search, i64 query, unsigned place, i64 row,
                           Interval interval) {
  if (place >= search.capacity) return;
  search.candidates[query * search.capacity + place] = row;
  search.slots[query * search.capacity + place].interval = interval;
}

__device__ inline void append(const Search& search, i64 query, i64 row, Interval interval) {
  put(search, query, atomicAdd(search.counts + query, 1u), row, interval);
}
