// Takes a vector into the frame. A team of eight lanes has a vector, and a lane eight elements in
// every 64. Whole warps must call these.
#pragma once
#include "neighbors/vectors.cuh"

constexpr int kTeam = 8, kPack = 8;

// The map x -> (x * factor - centre) * scale. Without a centre, that is the origin.
struct Placing {
  double factor = 1;
  const double* centre = nullptr;
  double scale = 1;
};

// Returns the squared length of the placed vector, which goes to `halves` if they are given.
__device__ inline double place(const Vector& vector, const Placing& placing, int padded_width,
                               unsigned short* halves = nullptr) {
  double square = 0;
#pragma unroll 2
  for (int first = threadIdx.x % kTeam * kPack; first < padded_width; first += kTeam * kPack) {
    const auto elements = vector.pack<kPack>(first);
    Pack<double, kPack> centre = {};
    if (placing.centre) centre = *reinterpret_cast<const decltype(centre)*>(placing.centre + first);
    float placed[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const double x =
          fma(as_double(elements.at[i]), placing.factor, -centre.at[i]) * placing.scale;
      square = fma(x, x, square);
      placed[i] = x;
    }
    if (halves) {
      *reinterpret_cast<uint4*>(halves + first) = {
          to_halves(placed[0], placed[1]), to_halves(placed[2], placed[3]),
          to_halves(placed[4], placed[5]), to_halves(placed[6], placed[7])};
    }
  }
  return sum_over<kTeam>(square);
}

__device__ inline void erase(unsigned short* halves, int padded_width) {
  for (int first = threadIdx.x % kTeam * kPack; first < padded_width; first += kTeam * kPack) {
    *reinterpret_cast<uint4*>(halves + first) = {};
  }
}

// What makes a unit vector of one with this squared length, or 0 if that is not safe.
__device__ inline double unit_factor(double square) {
  return square > 1 / (kTame * kTame) && square < kTame * kTame ? 1 / sqrt(square) : 0;
}
